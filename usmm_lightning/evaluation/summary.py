"""What an evaluation finds out besides predictions."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from usmm_lightning.surrogates.label_check import LabelCheck


@dataclass
class Summary:
    class_count: int = 0
    labelled: bool = True
    notes: list[str] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by (victim, quantity)
    max_changes: dict[str, float] = field(default_factory=dict)  # by attack, for those without a declared budget
    label_checks: dict[str, LabelCheck] = field(default_factory=dict)  # by surrogate

    def add_notes(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def add_change(self, attack: str, change: float) -> None:
        self.max_changes[attack] = max(self.max_changes.get(attack, 0.0), change)

    @classmethod
    def merge(cls, summaries: list[Self]) -> Self:
        merged = cls(max(s.class_count for s in summaries), all(s.labelled for s in summaries))
        for summary in summaries:
            merged.add_notes(*summary.notes)
            merged.counts.update(summary.counts)
            merged.label_checks = summary.label_checks | merged.label_checks
            for attack, change in summary.max_changes.items():
                merged.add_change(attack, change)
        return merged
