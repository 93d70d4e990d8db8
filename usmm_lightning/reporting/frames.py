"""A report as a data frame, by cell, class or image."""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from torch import Tensor

from usmm_lightning.evaluation.predictions import INVALID, Outcomes
from usmm_lightning.metrics.counts import RATES, Counts
from usmm_lightning.reporting.results import Cell, Results
from usmm_lightning.utils.labels import NO_CLASS


def _get_names(cell: Cell) -> dict[str, Any]:
    return {key: getattr(cell, key) for key in ("attack", "surrogate", "victim", "white_box")}


def _create_record(report: Results, cell: Cell, counts: Counts, has_targets: bool) -> dict[str, Any]:
    record = _get_names(cell) | {"n": counts.n} | {rate: counts.rate(rate) for rate in RATES}
    record["success_low"], record["success_high"] = counts.interval("success_rate")
    record["seen_in_training"] = cell.seen_in_training
    if not report.labelled:
        record["clean_acc"] = math.nan
    if has_targets:
        record["target_rate"] = counts.rate("target_rate") if report.is_targeted(cell.attack) else math.nan
    return record


def _iterate_outcomes(report: Results) -> Iterator[tuple[Cell, Outcomes]]:
    table, victim_count = report.get_predictions(), len(report.victims)
    for index, cell in enumerate(report.cells):
        yield cell, table.select_cell(*divmod(index, victim_count))


def _to_column(values: Tensor, missing_value: int) -> Any:
    is_missing = (values == missing_value).numpy()
    return pd.arrays.IntegerArray(values.numpy().copy(), is_missing) if is_missing.any() else values.numpy()


def _build_cell_frame(report: Results) -> pd.DataFrame:
    has_targets = any(map(report.is_targeted, report.attacks))
    return pd.DataFrame([_create_record(report, cell, cell.counts, has_targets) for cell in report.cells])


def _build_class_frame(report: Results) -> pd.DataFrame:
    has_targets = any(map(report.is_targeted, report.attacks))
    return pd.DataFrame(
        {"label": label} | _create_record(report, cell, counts, has_targets)
        for cell, outcomes in _iterate_outcomes(report)
        for label, counts in outcomes.count_by_class().items()
    )


def _build_image_frame(report: Results) -> pd.DataFrame:
    table = report.get_predictions()
    images = {
        "image_id": pd.array([f"{value:015x}" for value in table.get_unique_ids().tolist()], dtype="str"),
        "index": pd.arrays.IntegerArray(table.indices.numpy().copy(), (table.indices == NO_CLASS).numpy()),
        "label": _to_column(table.labels, NO_CLASS),
    }
    frames = []
    for cell, outcomes in _iterate_outcomes(report):
        adversarial = _to_column(outcomes.adversarial, INVALID)
        predictions = {"clean_prediction": outcomes.clean.numpy(), "adversarial_prediction": adversarial}
        frames.append(pd.DataFrame(images | _get_names(cell) | predictions))
    return pd.concat(frames, ignore_index=True)


def build_frame(report: Results, level: str) -> pd.DataFrame:
    builders = {"cell": _build_cell_frame, "class": _build_class_frame, "image": _build_image_frame}
    if level not in builders:
        raise ValueError(f"level must be 'cell', 'class' or 'image', got {level!r}.")
    failed_checks = " ".join(check.name for check in report.failed_checks)
    return builders[level](report).assign(is_conclusive=report.is_conclusive, failed_checks=failed_checks)
