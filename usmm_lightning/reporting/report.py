"""The surrogate x victim table and what it was measured with."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from usmm_lightning.evaluation.checks import Check
from usmm_lightning.evaluation.gallery import Example
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import Outcomes, PredictionTable
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.utils.files import write_atomically
from usmm_lightning.utils.version import __version__

if TYPE_CHECKING:
    import pandas as pd

# Named, not imported: they import this module, and some need optional packages.
_WRITERS = {".json": "serialization.to_json", ".csv": "tables.to_csv", ".md": "tables.to_markdown"}
_WRITERS |= {".tex": "tables.to_latex", ".html": "html.to_html"}


def _import_function(name: str) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)


def get_writer(path: str | Path) -> Callable[[TransferReport], str]:
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise ValueError(f"Cannot infer the format of {path}. Its suffix must be one of {', '.join(_WRITERS)}.")
    writer: Callable[[TransferReport], str] = _import_function(_WRITERS[suffix])
    return writer


@dataclass(frozen=True)
class Cell:
    """One attack, made on one surrogate, against one victim."""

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
    return {"usmm-lightning": __version__} | {
        name: version(name) for name in ("torch", "lightning", "timm", "torchvision")
    }


@dataclass
class TransferReport:
    """Results by attack, surrogate and victim.

    Attributes:
        cells: The results.
        headlines: Each victim's worst case per image, at each budget.
        checks: Self-checks, each with ``name``, ``passed`` and ``message``.
        worst_case: The counts of each victim's transfer headline at the primary budget.
        predictions: The predicted class for every image and cell.
        attacks: Each attack's settings.
        models: Each model's weights and preprocessing.
        labelled: False if there were no labels, so that each model's clean prediction stood in.
        notes: What a reader must know to interpret the figures.
        examples: A few images for galleries. They are not saved in JSON, so publishing that leaks no data.
    """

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
        return list(dict.fromkeys(cell.victim for cell in self.cells))

    def rows(self) -> dict[tuple[str, str], list[Cell]]:
        """The cells of each (surrogate, attack), grouped by surrogate."""
        rows: dict[tuple[str, str], list[Cell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.surrogate, cell.attack), []).append(cell)
        return rows

    def transfer_mean(self, surrogate: str, attack: str, rate: str = "success_rate") -> float:
        """The mean over victims, leaving out white-box cells. NaN if all are."""
        return compute_transfer_mean(self.rows()[surrogate, attack], rate)

    def is_targeted(self, attack: str) -> bool:
        return bool(self.attacks.get(attack, {}).get("targeted"))

    def get_source_settings(self) -> list[dict[str, Any]]:
        """The attack settings of each row."""
        return [self.attacks.get(attack, {}) for _, attack in self.rows()]

    def get_class_name(self, index: int) -> str:
        names = self.class_names or []
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def get_predictions(self) -> PredictionTable:
        if self.predictions is None:
            raise ValueError("This report has no per-image results, as in format version 1. Run the evaluation again.")
        return self.predictions

    def get_outcomes(self, headline: Headline) -> Outcomes:
        """The worst case of each image behind ``headline``."""
        victim = self.victims.index(headline.victim)
        return self.get_predictions().select_worst_case(headline.sources, victim, self.get_source_settings())

    def to_frame(self, level: Literal["cell", "class", "image"] = "cell") -> pd.DataFrame:
        """A row for each cell, each (cell, class) or each (cell, image)."""
        if level not in ("cell", "class", "image"):
            raise ValueError(f"level must be 'cell', 'class' or 'image', got {level!r}.")
        return _import_function(f"frames.build_{level}_frame")(self)

    def __str__(self) -> str:
        return str(_import_function("tables.to_text")(self))

    def to_json(self) -> str:
        return get_writer("report.json")(self)

    def save(self, path: str | Path) -> None:
        """Write JSON, CSV, Markdown, LaTeX or HTML, according to the suffix."""
        write_atomically(Path(path), get_writer(path)(self).encode())

    @classmethod
    def load(cls, path: str | Path) -> TransferReport:
        """Read a report that was saved as JSON."""
        from usmm_lightning.reporting.serialization import NewerFormatError, from_json

        try:
            return from_json(Path(path).read_bytes())
        except NewerFormatError as error:
            raise ValueError(f"{path} {error}. Upgrade usmm-lightning.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a report saved as JSON ({error!r}).") from error
