"""Mixing of clean images' features into the forward pass."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.models import Classifier
from usmm_lightning.models.features import capture_features, get_layers, hook_layers, trace_layers
from usmm_lightning.transforms import Draws, Rows
from usmm_lightning.utils.pixels import check_count

MIN_DOWNSAMPLING = 4


class _CleanFeatures(NamedTuple):
    """One layer's stored outputs.

    Attributes:
        table: Shaped (images, *one image's output), since some layers split an image up. ``row_dim`` is moved first.
        row_dim: The dimension of the layer's output that grows with the batch; 1 in a sequence-first transformer.
        channel_dim: The dimension of ``table`` that holds the channels.
    """

    table: Tensor
    row_dim: int
    channel_dim: int


def is_linear_layer(layer: nn.Module) -> bool:
    """Frozen layers have other types, but the same attributes."""
    return hasattr(layer, "out_features") and hasattr(layer, "weight")


def _capture_outputs(model: Classifier, images: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
    images = images.detach().requires_grad_().clone()
    with capture_features(model, images, names) as features:
        model(images)
    return {name: value.detach() for name, value in features.items()}


@dataclass(frozen=True)
class CleanFeatureMixup(BackwardModifier):
    """Mixes layer outputs with those of clean images, as CFM does. It changes the output.

    It applies to every linear layer, and to every convolution whose output is at most a quarter of the input's width.

    Args:
        probability: The probability that a layer is mixed, for each row and step.
        max_ratio: The upper bound of the clean features' weight, which is uniform for each channel.
        pool_size: The maximum number of partner images whose features are stored.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, CleanFeatureMixup
        >>> MIFGSM(backward=CleanFeatureMixup(probability=0.2)).passes
        10
    """

    probability: float = 0.1
    max_ratio: float = 0.75
    pool_size: int = 16

    def __post_init__(self) -> None:
        check_count("pool_size", self.pool_size)
        for name, value in (("probability", self.probability), ("max_ratio", self.max_ratio)):
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must lie in [0, 1], got {value}.")

    @property
    @override
    def needs_partners(self) -> bool:
        return True

    @override
    def initialize(self, context: AttackContext) -> dict[str, _CleanFeatures]:
        model, pool = context.model, context.x if context.partner_images is None else context.partner_images
        layers, outputs = get_layers(model, pool), trace_layers(model, pool)
        max_width = (model.size or pool.shape[2:])[1] / MIN_DOWNSAMPLING
        linear = [name for name in outputs if is_linear_layer(layers[name])]
        convolutional = [
            name
            for name, output in outputs.items()
            if all(hasattr(layers[name], attribute) for attribute in ("out_channels", "weight"))
            and output.ndim == 4
            and output.shape[3] <= max_width
        ]
        pair_outputs = _capture_outputs(model, pool[:1].expand(2, -1, -1, -1), convolutional + linear)
        row_dims = {  # A layer that computes a position bias has none.
            name: dim
            for name in convolutional + linear
            for dim, size in enumerate(outputs[name].shape)
            if pair_outputs[name].shape[dim] == 2 * size
        }
        if not row_dims:
            raise ValueError(f"{model.name} has no linear or convolutional layer whose features can be mixed.")
        image_count = min(self.pool_size, len(pool))
        stored = [
            _capture_outputs(model, pool[i * len(pool) // image_count, None], row_dims) for i in range(image_count)
        ]
        return {
            name: _CleanFeatures(
                torch.stack([image[name].movedim(dim, 0) for image in stored]), dim, 2 if name in convolutional else -1
            )
            for name, dim in row_dims.items()
        }

    @override
    def draw(self, rows: Rows, state: dict[str, _CleanFeatures]) -> Draws:
        channel_counts = [layer.table.shape[layer.channel_dim] for layer in state.values()]
        is_mixed = rows.uniform(len(state)) < self.probability
        partner = rows.integers(len(next(iter(state.values())).table), len(state))
        ratios = rows.uniform(sum(channel_counts), high=self.max_ratio).split(channel_counts, 1)
        return Draws(
            {
                name: Draws(ratio=ratios[index] * is_mixed[:, index, None], partner=partner[:, index])
                for index, name in enumerate(state)
            }
        )

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        def mix(name: str, output: Tensor) -> Tensor:
            table, row_dim, channel_dim = inputs.state[name]
            clean: Tensor = table.index_select(0, inputs.draws[name]["partner"])
            shape = [len(clean), *[1] * output.ndim]
            shape[channel_dim] = -1
            ratio = inputs.draws[name]["ratio"].to(output.dtype).view(shape)
            by_row = torch.unflatten(output.movedim(row_dim, 0), 0, clean.shape[:2])
            mixed = by_row.lerp(clean, ratio).flatten(0, 1).movedim(0, row_dim)
            return mixed.contiguous() if row_dim else mixed  # The next layer may call view().

        return hook_layers(inputs.model, inputs.x, {name: partial(mix, name) for name in inputs.state})
