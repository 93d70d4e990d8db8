"""The paired change in robustness between two reports."""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

import math
from typing import Any

import pandas as pd

from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.metrics.paired import compute_mcnemar_p_value, compute_paired_interval
from usmm_lightning.reporting.comparability import check_comparable
from usmm_lightning.reporting.report import TransferReport


def _get_robustness_by_image(report: TransferReport, headline: Headline) -> dict[int, bool]:
    outcomes, ids = report.get_outcomes(headline), report.get_predictions().get_unique_ids()
    return dict(zip(ids[outcomes.valid].tolist(), outcomes.robust[outcomes.valid].tolist(), strict=True))


def _compute_change(before: dict[int, bool], after: dict[int, bool]) -> dict[str, float]:
    pairs = [(was_robust, after[image_id]) for image_id, was_robust in before.items() if image_id in after]
    if not (n := len(pairs)):
        return dict.fromkeys(("difference", "low", "high", "p_value", "n", "baseline", "candidate"), math.nan) | {
            "n": 0
        }
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    low, high = compute_paired_interval(lost, gained, n)
    record = {"difference": (gained - lost) / n, "low": low, "high": high}
    record |= {"p_value": compute_mcnemar_p_value(lost, gained), "n": n}
    return record | {"baseline": sum(pair[0] for pair in pairs) / n, "candidate": sum(pair[1] for pair in pairs) / n}


def _match_headlines(baseline: TransferReport, candidate: TransferReport) -> list[tuple[Headline, Headline]]:
    is_single = len(baseline.victims) == len(candidate.victims) == 1
    pairs = [(a, b) for b in candidate.headlines for a in baseline.headlines if is_single or a.victim == b.victim]
    if not pairs:
        raise ValueError(
            f"The reports share no victim: {baseline.victims} against {candidate.victims}. Use the same victim names."
        )
    # If no budget matches, check_comparable names that difference among any others.
    return [(a, b) for a, b in pairs if str(a.budget) == str(b.budget)] or pairs


def compare_reports(baseline: TransferReport, candidate: TransferReport) -> pd.DataFrame:
    """Compute the change in worst-case robust accuracy, paired by image.

    Victims are matched by name; two reports of one victim each are matched whatever the names.

    Args:
        baseline: The report of the earlier model.
        candidate: The report of the later one.

    Returns:
        A row for each victim and budget in common: ``victim``, ``difference`` (candidate minus baseline), its 95%
        interval ``low`` and ``high``, the exact McNemar ``p_value``, ``n``, both accuracies, ``norm`` and ``eps``.
        ``is_conclusive`` is True if both reports are and ``n`` is positive; ``failed_checks`` names those of either.

    Raises:
        ValueError: If the reports differ in their attacks, surrogates, budget or images, share no victim, or lack
            per-image results.

    Examples:
        >>> import torch
        >>> from usmm_lightning import compare_reports, transfer_report
        >>> batches = [(0.25 + 0.5 * torch.eye(3).view(3, 3, 1, 1), torch.arange(3))]
        >>> report = transfer_report(batches, surrogates=[torch.nn.Flatten()], attack="fgsm", progress=False)
        >>> compare_reports(report, report)[["difference", "p_value", "n"]]
           difference  p_value  n
        0         0.0      1.0  3
    """
    records: list[dict[str, Any]] = []
    for before, after in _match_headlines(baseline, candidate):
        check_comparable(baseline, before, candidate, after)
        change = _compute_change(_get_robustness_by_image(baseline, before), _get_robustness_by_image(candidate, after))
        is_conclusive = baseline.is_conclusive and candidate.is_conclusive and change["n"] > 0
        records.append({"victim": after.victim, **change, **after.budget._asdict(), "is_conclusive": is_conclusive})
    names = dict.fromkeys(check.name for check in baseline.failed_checks + candidate.failed_checks)
    return pd.DataFrame(records).assign(failed_checks=" ".join(names))
