"""Reports with chosen results."""

import torch

from usmm_lightning import FGSM, TransferReport
from usmm_lightning.evaluation.checks import Check
from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.evaluation.predictions import INVALID, PredictionTable
from usmm_lightning.reporting.results import Cell


def create_report(robust_count=60, failed_check=None, is_valid=True):
    """100 images that are correct when clean, of which the first ``robust_count`` stay correct."""
    ids, labels = torch.arange(100), torch.zeros(100, dtype=torch.long)
    adversarial = (ids >= robust_count).long() if is_valid else torch.full((100,), INVALID)
    table = PredictionTable(ids, ids, labels, labels - 1, labels[None], adversarial[None, None])
    counts = table.select_cell(0, 0).count()
    return TransferReport(
        [Cell("fgsm", "surrogate", "mine", False, False, counts)],
        attacks={"fgsm": FGSM().settings()},
        models={name: {"sha256": [name]} for name in ("surrogate", "mine")},
        headlines=[Headline("mine", "transfer", "linf", 16 / 255, counts, [0])],
        checks=[
            Check(name, name != failed_check, f"The {name[:5]} remedy.") for name in ("beats_noise", "sample_size")
        ],
        predictions=table,
    )
