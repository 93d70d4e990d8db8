"""Losses that suppress the features which support the label."""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.losses import AdaptiveLoss, LogitLoss, Loss, LossInputs
from usmm_lightning.attacks.members import compute_search_logits
from usmm_lightning.models import Classifier
from usmm_lightning.models.features import capture_features, match_layer_names, trace_layers
from usmm_lightning.utils.labels import check_labels
from usmm_lightning.utils.pixels import check_count, compute_norms, parse_fraction

# The layers that the published attacks use on ResNet, Inception-v3 and VGG-16. Other networks have layers of the same
# names at other depths, so each is paired with a late layer that identifies the architecture.
PUBLISHED_LAYERS = {"layer2": "layer3", "Mixed_5b": "Mixed_7c", "features.15": "features.30"}
REFERENCE_VALUE_COUNT = 3 * 224 * 224


def select_middle_layer(model: Classifier, x: Tensor) -> str:
    """Return the published layer, or else the block that completes a third of the way through the network."""
    outputs = trace_layers(model, x)
    names = [name for name, output in outputs.items() if output.ndim > 2] or list(outputs)
    if not names:
        raise ValueError(f"{model.name} has no layer to read features from. Pass an nn.Module, not a function.")
    for published, late in PUBLISHED_LAYERS.items():
        if len(matches := match_layer_names(names, published)) == 1 and match_layer_names(names, late):
            return matches[0]
    # Blocks are the outermost numbered modules. A layer inside one would be bypassed by its skip connection.
    numbered = [name for name in names if name[-1].isdigit()]
    blocks = [name for name in numbered if not any(name.startswith(f"{other}.") for other in numbered)] or names
    return blocks[len(blocks) // 3]


def _check_rows(features: Tensor, row_count: int, layer: str) -> None:
    if len(features) != row_count:
        raise ValueError(f"layer {layer!r} must return {row_count} rows, got shape {tuple(features.shape)}.")


@dataclass(frozen=True)
class WeightedFeatureLoss(Loss):
    """-sum(w * F) for one layer's output F. Subclasses compute the weights w, once per image.

    Args:
        layer: The layer's name. By default it is the published one, or a block a third of the way through.
        samples: The number of gradients that w sums.
    """

    layer: str | None = None
    samples: int = 30

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    def compute_weights(self, context: AttackContext, layer: str) -> Tensor:
        """Return w, shaped like the layer's output for the batch."""
        raise NotImplementedError

    def compute_sample_gradient(self, context: AttackContext, points: Tensor, layer: str | None) -> Tensor:
        """Return the label logit's gradient at ``layer`` or, with None, the default loss's direction at the input."""
        gradients = []
        for chunk, labels in zip(*(v.split(context.chunk_size) for v in (points, context.labels)), strict=True):
            source = chunk.detach().requires_grad_()
            with capture_features(context.model, source, [layer] if layer else []) as features:
                logits = compute_search_logits(context.model, source.clone())
            check_labels(labels, logits.shape[1], context.model.name)
            inputs = LossInputs(logits, labels, labels)
            if layer:
                _check_rows(features[layer], len(source), layer)
            value = -LogitLoss().compute(inputs, None) if layer else AdaptiveLoss().factorize(inputs, None)[0]
            gradients.append(torch.autograd.grad(value.sum(), features[layer] if layer else source)[0])
        return torch.cat(gradients).to(points.dtype)

    @override
    def initialize(self, context: AttackContext) -> dict[str, Tensor]:
        layer = self.layer or select_middle_layer(context.model, context.x)
        weights = self.compute_weights(context, layer)
        # Unit norm keeps the backward pass within the range of half precision.
        return {layer: torch.nn.functional.normalize(weights.flatten(1), eps=torch.finfo(weights.dtype).tiny)}

    @override
    def get_layer_names(self, state: dict[str, Tensor]) -> tuple[str, ...]:
        return tuple(state)

    @override
    def compute(self, inputs: LossInputs, state: dict[str, Tensor]) -> Tensor:
        ((layer, weights),) = state.items()
        return -(weights[inputs.image] * inputs.features[layer].flatten(1)).sum(1)


@dataclass(frozen=True)
class FeatureImportanceLoss(WeightedFeatureLoss):
    """FIA's loss: w sums the label logit's feature gradients over randomly masked clean images.

    Args:
        layer: The layer's name. By default it is the published one, or a block a third of the way through.
        samples: The number of gradients that w sums.
        drop_probability: The probability that a mask zeroes a value.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, FeatureImportanceLoss
        >>> MIFGSM(loss=FeatureImportanceLoss("layer2", samples=5)).passes
        15
    """

    drop_probability: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.drop_probability < 1:
            raise ValueError(f"drop_probability must lie in [0, 1), got {self.drop_probability}.")

    @property
    @override
    def setup_passes(self) -> int:
        return self.samples

    @override
    def compute_weights(self, context: AttackContext, layer: str) -> Tensor:
        total = context.x.new_zeros(())
        for _ in range(self.samples):
            mask = context.random.draw_uniform(*context.x.shape) >= self.drop_probability
            total = total + self.compute_sample_gradient(context, context.x * mask, layer)
        return total


@dataclass(frozen=True)
class BlackBoxFeatureLoss(WeightedFeatureLoss):
    """BFA's loss: w sums the label logit's feature gradients at a sequence of adversarial offsets of the clean image.

    Args:
        layer: The layer's name. By default it is the published one, or a block a third of the way through.
        samples: The number of gradients that w sums.
        offset: The L2 length of an offset. By default it is 28 at 3 x 224 x 224, and as large per value at other sizes.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, BlackBoxFeatureLoss
        >>> MIFGSM(loss=BlackBoxFeatureLoss("layer2", samples=5)).passes
        20
    """

    offset: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_fraction(self.offset or 0, "offset")

    @property
    @override
    def setup_passes(self) -> int:
        return 2 * self.samples

    @override
    def compute_weights(self, context: AttackContext, layer: str) -> Tensor:
        x = points = context.x
        offset = 28 * (x[0].numel() / REFERENCE_VALUE_COUNT) ** 0.5 if self.offset is None else self.offset
        total = x.new_zeros(())
        for _ in range(self.samples):
            gradient = self.compute_sample_gradient(context, points, None)
            direction = gradient / compute_norms(gradient, 2).clamp(min=torch.finfo(x.dtype).tiny)
            points = x.add(direction, alpha=-offset if context.targeted else offset)
            total = total + self.compute_sample_gradient(context, points, layer)
        return total
