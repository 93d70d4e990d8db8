"""Mixing of clean images' features into the forward pass."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.models.features import capture_features, get_layers, hook_layers, trace_layers
from usmm_lightning.transforms import Draws, Rows
from usmm_lightning.utils.pixels import check_count

MIN_DOWNSAMPLING = 4


class _CleanFeatures(NamedTuple):
    """Each tensor is shaped (images, *the layer's output for one image), since some layers split an image up."""

    convolutional: dict[str, Tensor]
    linear: dict[str, Tensor]


@dataclass(frozen=True)
class CleanFeatureMixup(BackwardModifier):
    """Mixes layer outputs with those of clean images, as CFM does. It changes the output.

    It applies to every linear layer, and to every convolution whose output is at most a quarter of the input's width.

    Args:
        probability: The probability that a layer is mixed, for each row and step.
        max_ratio: The upper bound of the clean features' weight, which is uniform for each channel.
        pool_size: The maximum number of partner images whose features are stored.

    Example:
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
    def initialize(self, context: AttackContext) -> _CleanFeatures:
        model, pool = context.model, context.x if context.partner_images is None else context.partner_images
        layers, outputs = get_layers(model, pool), trace_layers(model, pool)
        max_width = (model.size or pool.shape[2:])[1] / MIN_DOWNSAMPLING
        # Frozen layers have other types, but the same attributes.
        linear = [name for name in outputs if hasattr(layers[name], "out_features")]
        convolutional = [
            name
            for name, output in outputs.items()
            if all(hasattr(layers[name], attribute) for attribute in ("out_channels", "weight"))
            and output.ndim == 4
            and output.shape[3] <= max_width
        ]
        if not linear + convolutional:
            raise ValueError(f"{model.name} has no linear or convolutional layer whose features can be mixed.")
        stored, image_count = [], min(self.pool_size, len(pool))
        for index in range(image_count):
            image = pool[index * len(pool) // image_count, None].detach().requires_grad_().clone()
            with capture_features(model, image, linear + convolutional) as features:
                model(image)
            stored.append({name: value.detach() for name, value in features.items()})
        return _CleanFeatures(
            *({name: torch.stack([row[name] for row in stored]) for name in names} for names in (convolutional, linear))
        )

    @override
    def draw(self, rows: Rows, state: _CleanFeatures) -> Draws:
        tables = state.convolutional | state.linear
        channel_counts = [table.shape[2 if name in state.convolutional else -1] for name, table in tables.items()]
        is_mixed = rows.uniform(len(tables)) < self.probability
        partner = rows.integers(len(next(iter(tables.values()))), len(tables))
        ratios = rows.uniform(sum(channel_counts), high=self.max_ratio).split(channel_counts, 1)
        return Draws(
            {
                name: Draws(ratio=ratios[index] * is_mixed[:, index, None], partner=partner[:, index])
                for index, name in enumerate(tables)
            }
        )

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        tables = inputs.state.convolutional | inputs.state.linear

        def mix(name: str, output: Tensor) -> Tensor:
            clean = tables[name].index_select(0, inputs.draws[name]["partner"])
            shape = [len(clean), *[1] * output.ndim]
            shape[2 if name in inputs.state.convolutional else -1] = -1
            ratio = inputs.draws[name]["ratio"].to(output.dtype).view(shape)
            return torch.unflatten(output, 0, clean.shape[:2]).lerp(clean, ratio).flatten(0, 1)

        return hook_layers(inputs.model, inputs.x, {name: partial(mix, name) for name in tables})
