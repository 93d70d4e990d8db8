"""Time and memory to save, load and render a report, as its images and cells grow."""

import tempfile
import time
import tracemalloc
from itertools import product
from pathlib import Path

import pandas as pd
import torch

from usmm_lightning import TransferReport, compare_reports
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.reporting.results import Cell

VICTIM_COUNT, CLASS_COUNT = 5, 1000


def create_report(image_count: int, cell_count: int) -> TransferReport:
    attacks = {f"attack{i}": {"method": str(i), "eps": 0.03} for i in range(cell_count // VICTIM_COUNT)}
    shapes = (), (), (VICTIM_COUNT,), (len(attacks), VICTIM_COUNT)
    columns = (torch.randint(CLASS_COUNT, (*shape, image_count)) for shape in shapes)
    table = PredictionTable(torch.randint(2**60, (image_count,)), torch.arange(image_count), *columns)
    report, sources = TransferReport([], attacks=attacks, predictions=table), list(range(len(attacks)))
    for (source, attack), victim in product(enumerate(attacks), range(VICTIM_COUNT)):
        counts = table.select_cell(source, victim).count()
        report.cells.append(Cell(attack, "surrogate", f"victim{victim}", False, False, counts))
    report.models.update({name: {"sha256": [name]} for name in ("surrogate", *report.victims)})
    for victim, name in enumerate(report.victims):
        counts = table.select_worst_case(sources, victim, list(attacks.values())).count()
        report.headlines.append(Headline(name, "transfer", "linf", 0.03, counts, sources))
    return report


def measure(image_count: int, cell_count: int, directory: Path) -> dict[str, float]:
    report, path = create_report(image_count, cell_count), directory / "report.json"
    operations = {
        "save": lambda: report.save(path),
        "load": lambda: TransferReport.load(path),
        "text": lambda: str(report),
        "html": lambda: report.save(directory / "report.html"),
        "frame": lambda: report.to_frame(level="image"),
        "compare": lambda: compare_reports(report, report),
    }
    row = {"images": image_count, "cells": cell_count}
    for name, operation in operations.items():
        start = time.perf_counter()
        operation()
        row[f"{name}, s"] = time.perf_counter() - start
    tracemalloc.start()
    for name in ("save", "load", "text", "html"):
        operations[name]()
    row |= {"peak MB": tracemalloc.get_traced_memory()[1] / 2**20, "file MB": path.stat().st_size / 2**20}
    tracemalloc.stop()
    return row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sizes = (10, 5), (12_500, 30), (50_000, 30), (100, 1000), (100, 4000)  # The first only imports the writers.
        rows = [measure(*size, Path(directory)) for size in sizes]
    print(pd.DataFrame(rows[1:]).round(2).to_markdown(index=False))
