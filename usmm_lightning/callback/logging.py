"""What goes to the Trainer's loggers: rates, and a grid of examples."""

from typing import Any

import torch
import torch.nn.functional as F
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.gallery import Example
from usmm_lightning.metrics.counts import RATES
from usmm_lightning.reporting import TransferReport
from usmm_lightning.surrogates.registry import LIVE
from usmm_lightning.utils.names import to_log_keys


def get_logged_values(prefix: str, report: TransferReport) -> dict[str, float]:
    table = report.get_predictions()
    values = {f"{prefix}_n": float(len(table)), f"{prefix}_is_conclusive": float(report.is_conclusive)}
    if LIVE in report.victims:
        settings = report.get_source_settings()
        sources = next(iter(group_by_budget(settings).values()))
        outcomes = table.select_worst_case(sources, report.victims.index(LIVE), settings)
        values[f"{prefix}_clean_acc"] = outcomes.count_clean().rate("clean_acc")
        values |= {f"{prefix}_{rate}": outcomes.count().rate(rate) for rate in RATES[1:]}
    rows = to_log_keys(f"{attack}_{surrogate}" for surrogate, attack in report.rows())
    names = (f"{prefix}_{row}_{victim}" for row in rows for victim in report.victims)
    for name, cell in zip(to_log_keys(names), report.cells, strict=True):
        values |= {f"{name}_{rate}": cell.counts.rate(rate) for rate in RATES[1:]}
    return values


def log_examples(loggers: list[Any], key: str, examples: list[Example], step: int) -> None:
    """Rows of clean image, perturbation and adversarial image, for the first attack and surrogate."""
    first = [e for e in examples if (e.attack, e.surrogate) == (examples[0].attack, examples[0].surrogate)]
    if not first or first[0].clean.shape[0] not in (1, 3):
        return
    triples = (torch.stack([e.clean, e.magnified(), e.adversarial]).float() for e in first)
    grid = make_grid(torch.cat([F.interpolate(triple, first[0].clean.shape[1:]) for triple in triples]), nrow=3)
    for logger in loggers:
        class_names = {kind.__name__ for kind in type(logger).__mro__}  # By name, to match both Lightning namespaces.
        if hasattr(logger, "log_image"):
            logger.log_image(key=key, images=[to_pil_image(grid)], step=step)
        elif hasattr(getattr(logger, "experiment", None), "add_image"):
            logger.experiment.add_image(key, grid, step)
        elif "MLFlowLogger" in class_names:
            logger.experiment.log_image(logger.run_id, to_pil_image(grid), key=key, step=step)
        elif "CometLogger" in class_names:
            logger.experiment.log_image(to_pil_image(grid), name=key, step=step)
