"""Several models attacked as one."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from usmm_lightning.models.classifier import Classifier
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.pixels import Statistic


def _check_class_counts(counts: list[int]) -> None:
    if len(set(counts) - {0}) > 1:
        raise ValueError(f"An ensemble's members have {counts} classes. Align them with Classifier(classes=...).")


def _normalize_weights(weights: Sequence[float] | None, member_count: int) -> tuple[float, ...]:
    values = [1.0] * member_count if weights is None else [float(weight) for weight in weights]
    if len(values) != member_count or not all(0 <= value < math.inf for value in values) or not any(values):
        raise ValueError(
            f"weights must be {member_count} finite, non-negative numbers with a positive sum, got {weights}."
        )
    return tuple(value / sum(values) for value in values)


class Ensemble(Classifier):
    """Combines several models, each with its own preprocessing. Its output is the weighted mean of their logits.

    Args:
        *models: Names, modules or ``Classifier``s, or sequences of them.
        weights: One non-negative weight per member, scaled to sum to 1. Equal by default.
        reduction: What an attack averages. With ``"logits"`` it differentiates the loss of the mean logits. With
            ``"gradients"`` it differentiates each member's loss, and averages the gradients after dividing each by
            its mean absolute value.
        name: Its name in reports.

    Raises:
        ValueError: If there is no model, ``weights`` or ``reduction`` is invalid, or, on a call, the members have
            different numbers of classes.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> members = [nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)) for _ in range(2)]
        >>> ensemble = Ensemble(members, weights=[3, 1])
        >>> ensemble.weights, ensemble(torch.rand(4, 3, 8, 8)).shape
        ((0.75, 0.25), torch.Size([4, 10]))
    """

    def __init__(
        self,
        *models: str | nn.Module | Sequence[str | nn.Module],
        weights: Sequence[float] | None = None,
        reduction: Literal["logits", "gradients"] = "logits",
        name: str | None = None,
    ) -> None:
        if reduction not in ("logits", "gradients"):
            raise ValueError(f"reduction must be 'logits' or 'gradients', got {reduction!r}.")
        flat = list(chain.from_iterable([item] if isinstance(item, str | nn.Module) else item for item in models))
        members = [Classifier.wrap(model) for model in flat]
        if not members:
            raise ValueError("An Ensemble needs at least one model, got none.")
        sources = "+".join(member.source or member.name for member in members)
        super().__init__(nn.ModuleList(members), name=name or "+".join(m.name for m in members), source=sources)
        self.members, self.weights, self.reduction = members, _normalize_weights(weights, len(members)), reduction
        self._models = flat  # As given, since a bare module's preprocessing may be declared later.

    @property
    def class_count(self) -> int:
        # Read from the members, because an attack on their gradients never calls this module.
        counts = [member.class_count for member in self.members]
        _check_class_counts(counts)
        return max(counts)

    def _replace_members(self, members: Sequence[nn.Module]) -> "Ensemble":
        ensemble = Ensemble(members, reduction=self.reduction, name=self.name)
        ensemble.weights, ensemble.source = self.weights, self.source
        return ensemble

    def with_default_preprocessing(self, mean: Statistic | None, std: Statistic | None) -> "Ensemble":
        """Return an ensemble in which each member given as a bare module is wrapped as it would be alone."""
        members: list[Classifier] = []
        for model, member in zip(self._models, self.members, strict=True):
            if isinstance(model, Ensemble):
                members.append(model.with_default_preprocessing(mean, std))
            else:
                members.append(member if isinstance(model, str) else Classifier.wrap(model, mean, std))
        return self._replace_members(members)

    def frozen(self, dtype: torch.dtype | None = None) -> "Ensemble":
        return self._replace_members([member.frozen(dtype) for member in self.members]).eval()

    def compute_fingerprints(self) -> list[str]:
        return [fingerprint for member in self.members for fingerprint in member.compute_fingerprints()]

    def compute_identity(self) -> str | None:  # type: ignore[override]
        identities = [member.compute_identity() for member in self.members]
        return None if None in identities else compute_hash([], identities, self.weights, self.reduction)

    def forward(self, x: Tensor, allow_indices: bool = False) -> Tensor:
        logits = [member(x.clone()) for member in self.members]  # A member may write into its input.
        _check_class_counts([member_logits.shape[1] for member_logits in logits])
        return torch.stack([value * weight for value, weight in zip(logits, self.weights, strict=True)]).sum(0)


def list_networks(model: Classifier) -> list[Classifier]:
    """Return the members of ``model`` at any depth, or else ``model`` itself."""
    if not isinstance(model, Ensemble):
        return [model]
    return [network for member in model.members for network in list_networks(member)]
