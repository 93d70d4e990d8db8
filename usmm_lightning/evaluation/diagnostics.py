"""What an evaluation finds out besides predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from usmm_lightning.evaluation.victim import get_class_count
from usmm_lightning.models.properties import ModelProperties
from usmm_lightning.surrogates.label_check import LabelCheck

Controls = dict[tuple[str, str], Counter[str]]  # by (victim, norm)


@dataclass
class EvaluationDiagnostics:
    labelled: bool = True
    notes: list[str] = field(default_factory=list)
    properties: dict[str, ModelProperties] = field(default_factory=dict)  # by victim
    controls: Controls = field(default_factory=dict)
    white_box: dict[tuple[str, str], bool] = field(default_factory=dict)  # by (surrogate, victim)
    classes: set[int] = field(default_factory=set)  # of all images, scored or not
    max_changes: dict[str, float] = field(default_factory=dict)  # by attack, for those without a declared budget
    label_checks: dict[str, LabelCheck] = field(default_factory=dict)  # by surrogate

    @property
    def class_count(self) -> int | None:
        return get_class_count(self.properties.values())

    def add_notes(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def add_change(self, attack: str, change: float) -> None:
        self.max_changes[attack] = max(self.max_changes.get(attack, 0.0), change)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        merged = cls(all(part.labelled for part in parts))
        for part in parts:
            merged.add_notes(*part.notes)
            merged.classes |= part.classes
            merged.white_box = part.white_box | merged.white_box
            for key, counts in part.controls.items():
                merged.controls.setdefault(key, Counter()).update(counts)
            merged.properties = part.properties | merged.properties
            merged.label_checks = part.label_checks | merged.label_checks
            for attack, change in part.max_changes.items():
                merged.add_change(attack, change)
        return merged
