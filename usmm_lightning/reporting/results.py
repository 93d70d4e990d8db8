"""The data of a report. Every format reads it, and it imports none of them."""

import math
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from usmm_lightning.evaluation.checks import Check
from usmm_lightning.evaluation.gallery import Example
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import Outcomes, PredictionTable
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.utils.version import __version__


@dataclass(frozen=True)
class Cell:
    """The result of one attack, made on one surrogate, against one victim."""

    attack: str
    surrogate: str
    victim: str
    white_box: bool
    seen_in_training: bool
    counts: Counts


def compute_transfer_mean(cells: list[Cell], rate: str) -> float:
    rates = [cell.counts.rate(rate) for cell in cells if not cell.white_box]
    return sum(rates) / len(rates) if rates else math.nan


def _get_versions() -> dict[str, str]:
    libraries = "torch", "lightning", "timm", "torchvision"
    return {"usmm-lightning": __version__} | {name: version(name) for name in libraries}


@dataclass
class Results:
    """The fields of ``TransferReport``, which documents them, and the queries on them."""

    __pydantic_config__ = {"arbitrary_types_allowed": True}  # noqa: RUF012 (for the tensors)

    cells: list[Cell]
    worst_case: dict[str, Counts] = field(default_factory=dict)
    attacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    seed: int | None = None
    labelled: bool = True
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=_get_versions)
    examples: list[Example] = field(default_factory=list, compare=False, repr=False)
    class_names: list[str] | None = field(default=None, compare=False, repr=False)
    headlines: list[Headline] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    predictions: PredictionTable | None = field(default=None, repr=False)

    @property
    def victims(self) -> list[str]:
        """The victims' names, in the order of the table's columns."""
        return list(dict.fromkeys(cell.victim for cell in self.cells))

    @property
    def failed_checks(self) -> list[Check]:
        """The checks that did not pass, whether or not they are critical."""
        return [check for check in self.checks if not check.passed]

    @property
    def is_conclusive(self) -> bool:
        """False if a critical check failed, a headline is undefined, or the report has no checks, as in version 1."""
        return not self.find_inconclusive_reasons()

    def find_inconclusive_reasons(self) -> list[str]:
        reasons = [f"{check.name} failed" for check in self.failed_checks if check.is_critical]
        if not self.headlines or not all(headline.counts.n for headline in self.headlines):
            reasons.append("a headline is undefined")
        if not self.checks:
            reasons.append("no checks were run")
        return reasons

    def rows(self) -> dict[tuple[str, str], list[Cell]]:
        """Return the cells of each (surrogate, attack), in the order of the table."""
        rows: dict[tuple[str, str], list[Cell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.surrogate, cell.attack), []).append(cell)
        return rows

    def transfer_mean(self, surrogate: str, attack: str, rate: str = "success_rate") -> float:
        """Average one rate over the victims, without the white-box cells.

        Args:
            surrogate: The surrogate's name.
            attack: The attack's name.
            rate: A name that ``Counts.rate`` accepts.

        Returns:
            The mean, or NaN if every cell is white-box.

        Raises:
            KeyError: If ``attack`` was not run on ``surrogate``.
        """
        return compute_transfer_mean(self.rows()[surrogate, attack], rate)

    def is_targeted(self, attack: str) -> bool:
        return bool(self.attacks.get(attack, {}).get("targeted"))

    def get_source_settings(self) -> list[dict[str, Any]]:
        """Return the attack settings of each (surrogate, attack)."""
        return [self.attacks.get(attack, {}) for _, attack in self.rows()]

    def get_class_name(self, index: int) -> str:
        names = self.class_names or []
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def get_predictions(self) -> PredictionTable:
        if self.predictions is None:
            raise ValueError("This report has no per-image results, as in format version 1. Run the evaluation again.")
        return self.predictions

    def get_outcomes(self, headline: Headline) -> Outcomes:
        """Return the worst case of each image behind ``headline``."""
        victim = self.victims.index(headline.victim)
        return self.get_predictions().select_worst_case(headline.sources, victim, self.get_source_settings())

    def count_clean(self, victim: str) -> Counts:
        """Count over every clean image, including those that a cell leaves out for an invalid example."""
        if self.predictions is None:
            return max((cell.counts for cell in self.cells if cell.victim == victim), key=lambda counts: counts.n)
        return self.predictions.select_cell(0, self.victims.index(victim)).count_clean()
