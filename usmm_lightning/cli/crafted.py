"""What ``usmm craft`` records beside its examples, for ``usmm score``."""

import json
from dataclasses import dataclass
from pathlib import Path

from usmm_lightning.cli import output
from usmm_lightning.evaluation.checks import Check
from usmm_lightning.evaluation.predictions import INVALID
from usmm_lightning.loading.loaded_network import ResizeRecipe
from usmm_lightning.reporting import TransferReport
from usmm_lightning.utils.files import write_atomically

INVALID_EXAMPLES = "invalid_examples.json"
# These need the surrogate, which `usmm score` does not have. It runs the other checks again on its own victims.
_SURROGATE_CHECKS = {"surrogate_accuracy"}


def _list_invalid_indices(report: TransferReport) -> list[int]:
    table = report.predictions
    return [] if table is None else table.indices[table.adversarial[0, 0] == INVALID].tolist()


def save_invalid_names(report: TransferReport, names: list[str], directory: Path) -> None:
    """``names`` holds the file name of each image in the loader's order."""
    invalid_names = [names[index] for index in _list_invalid_indices(report)]
    write_atomically(directory / INVALID_EXAMPLES, json.dumps(invalid_names, indent=1).encode())


@dataclass(frozen=True)
class CraftRecord:
    report: TransferReport
    resize: ResizeRecipe | None
    invalid_paths: set[Path]

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.report.checks if check.name in _SURROGATE_CHECKS and not check.passed]


def read_craft_record(directory: Path) -> CraftRecord | None:
    """Return None if another tool made the examples in ``directory``."""
    has_report = (directory / output.SETTINGS).is_file() and (directory / "report.json").is_file()
    has_names = (directory / INVALID_EXAMPLES).is_file()
    if not (has_report or has_names or (directory / output.PROGRESS).is_dir()):
        return None
    report = TransferReport.load(directory / "report.json") if has_report else None
    if report is None or (not has_names and _list_invalid_indices(report)):
        raise ValueError(
            f"{directory} is an incomplete output of `usmm craft`: without report.json, {output.SETTINGS} and "
            f"{INVALID_EXAMPLES}, its invalid examples are unknown. Run `usmm craft` again."
        )
    names = json.loads((directory / INVALID_EXAMPLES).read_bytes()) if has_names else []
    resize = output.read_settings(directory).get("resize")
    return CraftRecord(report, ResizeRecipe(**resize) if resize else None, {directory / name for name in names})
