"""How an attack combines the members of an ensemble."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from usmm_lightning.attacks.graph import bypass_squashing
from usmm_lightning.models import Classifier, Ensemble
from usmm_lightning.utils.pixels import compute_norms

# The input gradients of ImageNet classifiers differ by a factor of about 10 between a ResNet and a transformer.
MAX_GRADIENT_RATIO = 20


class Member(NamedTuple):
    """A model and its share of an ensemble."""

    model: Classifier
    weight: float


def list_members(model: Classifier, separate_all: bool = False) -> tuple[Member, ...]:
    """Return the models to differentiate. ``separate_all`` also splits ensembles that average logits."""
    if not isinstance(model, Ensemble) or not (separate_all or model.reduction == "gradients"):
        return (Member(model, 1.0),)
    return tuple(
        Member(member.model, member.weight * weight)
        for child, weight in zip(model.members, model.weights, strict=True)
        if weight
        for member in list_members(child, separate_all)
    )


class _BalancedCopies(torch.autograd.Function):
    """A copy of the rows for each member. A gradient that is negligible beside the largest is scaled up to it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: tuple[float, ...]) -> tuple[Tensor, ...]:
        ctx.weights = weights
        return tuple(x.clone() for _ in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        norms = torch.stack(
            [compute_norms(g, 1) / (weight or 1) for g, weight in zip(gradients, ctx.weights, strict=True)]
        )
        ratios = (norms.amax(0) / norms).nan_to_num(1.0, 1.0)
        total = torch.zeros_like(gradients[0])
        for gradient, factor in zip(gradients, torch.where(ratios > MAX_GRADIENT_RATIO, ratios, 1), strict=True):
            total.addcmul_(gradient, factor)
        return total, None


def compute_search_logits(model: Classifier, x: Tensor) -> Tensor:
    """Return ``model(x)``, with a gradient that no member loses to the scale or the squashing of its scores."""
    if type(model) is not Ensemble:
        return bypass_squashing(model(x))
    parts = zip(model.members, _BalancedCopies.apply(x, model.weights), model.weights, strict=True)
    logits = [compute_search_logits(member, copy) * weight for member, copy, weight in parts]
    _ = model.class_count  # It raises if the members' counts differ.
    return torch.stack(logits).sum(0)
