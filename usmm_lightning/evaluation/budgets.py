"""Grouping attacks by the budget that they respect."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.utils.pixels import compute_norms

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-6


class Budget(NamedTuple):
    norm: str
    eps: float

    def __str__(self) -> str:
        return f"Linf {255 * self.eps:.4g}/255" if self.norm == "linf" else f"L2 {self.eps:.4g}"

    def allows(self, size: float) -> bool:
        return size <= self.eps * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE

    def measure(self, delta: Tensor) -> float:
        """The largest norm of any image's perturbation."""
        return float(compute_norms(delta, torch.inf if self.norm == "linf" else 2).max())


def get_declared_budget(settings: Mapping[str, Any]) -> Budget | None:
    info = AttackInfo.from_settings(settings)
    return None if info.eps is None else Budget(info.norm, info.eps)


def assign_budgets(settings: Sequence[Mapping[str, Any]]) -> list[Budget]:
    """Each attack's budget. An attack that declares none joins the smallest that its measured change fits."""
    declared = [get_declared_budget(item) for item in settings]
    candidates = sorted(budget for budget in declared if budget and budget.norm == "linf")
    changes = [item.get("max_change", 0.0) for item in settings]
    # Undeclared attacks that fit no declared budget share one.
    candidates.append(Budget("linf", max(changes, default=0.0)))
    return [b or next(c for c in candidates if c.allows(change)) for b, change in zip(declared, changes, strict=True)]


def group_by_budget(settings: Sequence[Mapping[str, Any]]) -> dict[Budget, list[int]]:
    """The attacks' indices. The first key is the primary budget: the largest in the first attack's norm."""
    budgets = assign_budgets(settings)
    groups: dict[Budget, list[int]] = {
        b: [] for b in sorted(budgets, key=lambda b: (b.norm != budgets[0].norm, -b.eps))
    }
    for index, budget in enumerate(budgets):
        groups[budget].append(index)
    return groups
