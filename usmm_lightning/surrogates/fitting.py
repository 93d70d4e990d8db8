"""The loop that fits one surrogate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from usmm_lightning.freezing.network import get_native_dtype
from usmm_lightning.models import Classifier
from usmm_lightning.models.defenses import apply_defense
from usmm_lightning.surrogates.adaptation import find_head
from usmm_lightning.surrogates.collection import MIN_IMAGES, resize_images
from usmm_lightning.surrogates.fitting_data import DEEP_DTYPE, FittingData, from_levels, to_levels

WARMUP_FRACTION = 0.15
MAX_SHIFT_FRACTION = 1 / 16
MAX_PROBE_IMAGES = 1024
# Small data sets get smaller batches, so that an epoch has at least this many steps.
MIN_EPOCH_STEPS, MIN_BATCH_SIZE = 16, 16


@dataclass(frozen=True)
class Schedule:
    """Optimisation settings.

    Args:
        sample_count: The number of training samples, counting repeats.
        max_epochs: Limits ``sample_count`` on a small data set.
        learning_rate: AdamW's peak learning rate.
        batch_size: The largest batch size.
        eps: If positive, the L-infinity budget of fast FGSM training (Wong et al., 2020).
        linear_probe: Whether the head is first fitted to the frozen features.
    """

    sample_count: int
    max_epochs: int
    learning_rate: float
    batch_size: int = 128
    eps: float = 0.0
    linear_probe: bool = False
    label_smoothing: float = 0.1

    def scale_length(self, sample_factor: float, epoch_factor: float) -> Self:
        sample_count, max_epochs = self.sample_count * sample_factor, self.max_epochs * epoch_factor
        return replace(self, sample_count=math.ceil(sample_count), max_epochs=math.ceil(max_epochs))


def _autocast(device: torch.device) -> torch.autocast:
    # Inside a caller's autocast context the cache is never cleared, so it would hold stale weights.
    return torch.autocast(device.type, torch.bfloat16, get_native_dtype(device) == torch.bfloat16, cache_enabled=False)


def _iterate_batches(image_count: int, batch_size: int) -> Iterator[Tensor]:
    for _ in count():
        yield from torch.randperm(image_count)[: image_count // batch_size * batch_size].split(batch_size)


def _shift_randomly(x: Tensor) -> Tensor:
    """The only augmentation. Mirroring would merge classes that differ by orientation."""
    height, width = x.shape[2:]
    pad_y, pad_x = int(height * MAX_SHIFT_FRACTION), int(width * MAX_SHIFT_FRACTION)
    windows = F.pad(x, (pad_x, pad_x, pad_y, pad_y), "reflect").unfold(2, height, 1).unfold(3, width, 1)
    offset_y, offset_x = (torch.randint(2 * pad + 1, (len(x),)) for pad in (pad_y, pad_x))
    return windows[torch.arange(len(x)), :, offset_y, offset_x]


def _to_model_input(x: Tensor, model: Classifier) -> Tensor:
    return resize_images(x, model.size or (x.shape[2], x.shape[3])).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def _fit_linear_probe(model: Classifier, data: FittingData, batch_size: int, device: torch.device) -> None:
    """Set the head by linear discriminant analysis, so that fine-tuning does not start from random gradients."""
    head, _ = find_head(model, from_levels(data.images[:2].to(device)))
    image_count = max(MAX_PROBE_IMAGES, 4 * data.class_count)  # The images alternate between classes.
    batches: list[Tensor] = []
    assert head is not None
    with head.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].flatten(1))), _autocast(device):
        for images in data.images[:image_count].split(batch_size):
            model(_to_model_input(from_levels(images.to(device)), model))
    features, labels = torch.cat(batches).cpu().double(), data.labels[:image_count]
    center = features.mean(0)
    features -= center
    means = features.new_zeros(data.class_count, features.shape[1]).index_add_(0, labels, features)
    means /= labels.bincount(minlength=data.class_count).clamp(min=1)[:, None]
    residuals = features - means[labels]
    covariance = residuals.T @ residuals / len(features)
    covariance.diagonal().add_(features.square().mean() + 1e-12)  # Shrinkage, as there are few images per feature.
    weight = torch.linalg.solve(covariance, means.T).T
    bias = -(weight * means).sum(1) / 2
    scale = 2 / (features @ weight.T + bias).std(1).mean().clamp(min=2)
    head.weight.copy_(scale * weight)
    head.bias.copy_(scale * (bias - weight @ center))


def _compute_loss(model: Classifier, x: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    with _autocast(x.device):
        return F.cross_entropy(model(x), labels, label_smoothing=label_smoothing)


def _perturb_with_fgsm(model: Classifier, x: Tensor, labels: Tensor, eps: float) -> Tensor:
    noise = torch.empty_like(x).uniform_(-eps, eps).requires_grad_()
    (gradient,) = torch.autograd.grad(_compute_loss(model, x + noise, labels), noise)
    return (x + (noise.detach() + 1.25 * eps * gradient.sign()).clamp_(-eps, eps)).clamp_(0, 1)


@torch.no_grad()
def _move_defense_to_data(model: Classifier, data: FittingData, device: torch.device) -> tuple[Classifier, FittingData]:
    """Return ``model`` without its defense, and the defended images. The defense runs once and is not trained."""
    if model.defense is None:
        return model, data
    batches = (from_levels(images.to(device)) for images in data.images.split(MIN_BATCH_SIZE))
    images = torch.cat([to_levels(apply_defense(model.defense, x), DEEP_DTYPE).cpu() for x in batches])
    model = model.replace_module(model.module)
    model.defense = None
    return model, replace(data, images=images)


def _train_layers(model: Classifier) -> None:
    """Set training mode on layers alone. Blocks stay in eval mode, in which they skip any auxiliary head."""
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d) or next(module.children(), None) is None


def _optimize_weights(
    model: Classifier, data: FittingData, schedule: Schedule, device: torch.device, progress: bool
) -> None:
    image_count = len(data.labels)
    batch_size = min(schedule.batch_size, image_count, max(MIN_BATCH_SIZE, image_count // MIN_EPOCH_STEPS))
    step_count = math.ceil(min(schedule.sample_count, schedule.max_epochs * max(image_count, MIN_IMAGES)) / batch_size)
    if schedule.linear_probe:
        _fit_linear_probe(model, data, batch_size, device)
    _train_layers(model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    batches = islice(_iterate_batches(image_count, batch_size), step_count)
    disable = None if progress else True
    for step, rows in enumerate(tqdm(batches, f"Fitting {model.name}", step_count, leave=False, disable=disable)):
        fraction = (step + 0.5) / step_count
        factor = min(fraction / WARMUP_FRACTION, (1 - fraction) / (1 - WARMUP_FRACTION))
        optimizer.param_groups[0]["lr"] = schedule.learning_rate * factor
        x = _to_model_input(_shift_randomly(from_levels(data.images[rows].to(device))), model)
        labels = data.labels[rows].to(device)
        if schedule.eps:
            x = _perturb_with_fgsm(model, x, labels, schedule.eps)
        _compute_loss(model, x, labels, schedule.label_smoothing).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def fit_model(model: Classifier, data: FittingData, schedule: Schedule, device: torch.device, progress: bool) -> None:
    """Train ``model`` in place, drawing from the global generators, and leave it on the CPU in eval mode."""
    model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    _optimize_weights(*_move_defense_to_data(model, data, device), schedule, device, progress)
    model.eval().to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
