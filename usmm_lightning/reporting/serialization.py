"""The report's JSON format, and the migration from its earlier version."""

import json
from dataclasses import asdict, replace
from typing import Any

import torch

from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.checks import Check
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.reporting.report import Cell, TransferReport

FORMAT_VERSION = 2


class NewerFormatError(ValueError):
    pass


def to_json(report: TransferReport) -> str:
    stored = {key: value for key, value in vars(report).items() if key not in ("examples", "predictions")}
    text = json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=1, ensure_ascii=False, default=asdict)
    columns: dict[str, Any] | None = None
    if report.predictions is not None:
        columns = {name: column.tolist() for name, column in vars(report.predictions).items()}
        columns["image_ids"] = [f"{value:015x}" for value in columns["image_ids"]]  # JavaScript would round integers.
    # On one line: indented, every prediction would take a line of its own.
    return f'{text.removesuffix("\n}")},\n "predictions": {json.dumps(columns, separators=(",", ":"))}\n}}\n'


def _derive_headlines(report: TransferReport) -> list[Headline]:
    """Version 1 stored one worst case, pooled over budgets and without the clean image; ``flipped`` restores that."""
    budgets = group_by_budget(report.get_source_settings())
    headlines = []
    for victim in report.victims:
        own_cells = [cell.counts for cell in report.cells if cell.victim == victim]
        counts = report.worst_case.get(victim, own_cells[0] if len(own_cells) == 1 else Counts())
        counts = replace(counts, robust_correct=counts.clean_correct - counts.flipped, on_target=0)
        threat_model = "transfer" if victim in report.worst_case else "white-box"
        headlines.append(Headline(victim, threat_model, *next(iter(budgets)), counts, []))
    return headlines


def from_json(content: bytes) -> TransferReport:
    stored = json.loads(content)
    if (version := stored.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise NewerFormatError(f"has format version {version}; this release reads up to {FORMAT_VERSION}")
    stored["cells"] = [Cell(**cell | {"counts": Counts(**cell["counts"])}) for cell in stored["cells"]]
    stored["worst_case"] = {victim: Counts(**counts) for victim, counts in stored["worst_case"].items()}
    if version == 1:
        report = TransferReport(**stored)
        return replace(report, headlines=_derive_headlines(report))
    stored["headlines"] = [Headline(**item | {"counts": Counts(**item["counts"])}) for item in stored["headlines"]]
    stored["checks"] = [Check(**check) for check in stored["checks"]]
    if columns := stored["predictions"]:
        columns["image_ids"] = [int(value, 16) for value in columns["image_ids"]]
        stored["predictions"] = PredictionTable(**{k: torch.tensor(v, dtype=torch.long) for k, v in columns.items()})
    return TransferReport(**stored)
