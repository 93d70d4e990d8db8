"""Adapting a pretrained classifier to other classes, image sizes and channel counts."""

import copy
import math
import statistics
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.models import Classifier
from usmm_lightning.models.outputs import to_logits
from usmm_lightning.utils.scores import extract_scores

# ImageNet networks downsample by 32, so smaller inputs leave their last stage a single position.
MIN_SIDE = 64


class ChannelAdapter(nn.Module):
    """Maps any number of channels to normalised RGB, by a convex combination for each output channel."""

    def __init__(self, channel_count: int, mean: Tensor | None, std: Tensor | None) -> None:
        super().__init__()
        index = torch.arange(max(3, channel_count))
        weight = torch.zeros(3, channel_count).index_put_((index % 3, index % channel_count), torch.tensor(1.0))
        scale = torch.ones(1) if std is None else 1 / std.flatten().float()
        self.projection = nn.Conv2d(channel_count, 3, 1)
        self.projection.weight.data = (weight / weight.sum(1, keepdim=True) * scale[:, None])[..., None, None]
        self.projection.bias = nn.Parameter(torch.zeros(3) - (0 if mean is None else mean.flatten().float() * scale))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.projection(x)
        return output


class AppendedHead(nn.Module):
    """A linear head on the outputs of a network whose own head cannot be replaced."""

    def __init__(self, network: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.network, self.head = network, head

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(to_logits(extract_scores(self.network(x), len(x))).to(self.head.weight.dtype))
        return logits


def find_head(model: Classifier, x: Tensor) -> tuple[nn.Linear | None, int]:
    """Return the last linear layer that runs, if it produces the outputs, and the number of outputs."""
    calls: list[Any] = []
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(lambda layer, _: calls.append(layer)) for layer in layers]
    try:
        with torch.no_grad():
            output_count = model(x).shape[1]
    finally:
        for hook in hooks:
            hook.remove()
    return calls[-1] if calls and calls[-1].out_features == output_count else None, output_count


def _get_input_channel_count(network: nn.Module, default: int) -> int:
    return next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), default)


def _resize_input(network: Any, native_size: tuple[int, int] | None, side: float) -> tuple[int, int] | None:
    """Return the input size for images of ``side`` pixels, and configure ``network`` for it."""
    if native_size is None or side >= min(native_size):
        return native_size
    side = max(MIN_SIDE, 32 * round(side / 32))
    size = (min(native_size[0], side), min(native_size[1], side))
    if getattr(network, "pretrained_cfg", {}).get("fixed_input_size"):
        if not hasattr(network, "set_input_size"):
            return native_size
        network.set_input_size(img_size=size)
    return size


def _adapt_input(pretrained: Classifier, x: Tensor, side: float) -> Classifier:
    network = copy.deepcopy(pretrained.network).float().cpu().eval()
    model = pretrained.replace_module(network)
    model.size, model.defense = _resize_input(network, model.size, side), copy.deepcopy(model.defense)
    model.classes, model.fit_to_classes, model.needs_head = None, False, False
    if x.shape[1] != 3 and _get_input_channel_count(network, x.shape[1]) == 3:
        model.module = nn.Sequential(ChannelAdapter(x.shape[1], model.mean, model.std), network)
        model.mean, model.std, model.channel_count = None, None, x.shape[1]
    return model.cpu().eval()


def _replace_head(model: Classifier, head: nn.Linear, x: Tensor, class_count: int) -> bool:
    """Replace ``head`` and return True, unless ``model`` then fails to produce ``class_count`` outputs."""
    name = next(name for name, layer in model.named_modules() if layer is head)
    model.set_submodule(name, nn.Linear(head.in_features, class_count))
    with suppress(RuntimeError):  # The network may combine several heads, as a distilled DeiT does.
        if find_head(model, x)[1] == class_count:
            return True
    model.set_submodule(name, head)
    return False


def adapt_classifier(pretrained: Classifier, x: Tensor, class_count: int, keeps_size: bool = False) -> Classifier:
    """Return a copy of ``pretrained`` for images like ``x``, with an untrained head of ``class_count`` outputs."""
    if not list(pretrained.network.parameters()):
        raise ValueError(f"{pretrained.name} has no parameters to fine-tune. Pass the nn.Module, not a function.")
    try:
        model = _adapt_input(pretrained, x, math.inf if keeps_size else statistics.geometric_mean(x.shape[2:]))
        head, output_count = find_head(model, x)
    except (RuntimeError, AssertionError, ValueError):  # The network accepts only its own input size.
        model = _adapt_input(pretrained, x, math.inf)
        head, output_count = find_head(model, x)
    if head is None or not _replace_head(model, head, x, class_count):
        model.module = AppendedHead(model.module, nn.Linear(output_count, class_count))
    return model.replace_module(model.module.requires_grad_()).eval()
