"""The paired change in robustness between two reports."""

from __future__ import annotations

__lazy_modules__ = ["pandas"]

from typing import Any

import pandas as pd

from usmm_lightning.evaluation.headline import Headline
from usmm_lightning.metrics.paired import compute_mcnemar_p_value, compute_paired_interval
from usmm_lightning.reporting.report import TransferReport


def _get_robustness_by_image(report: TransferReport, headline: Headline) -> dict[int, bool]:
    outcomes, ids = report.get_outcomes(headline), report.get_predictions().get_unique_ids()
    return dict(zip(ids[outcomes.valid].tolist(), outcomes.robust[outcomes.valid].tolist(), strict=True))


def _compare_headlines(before: dict[int, bool], after: dict[int, bool], victim: str) -> dict[str, Any]:
    pairs = [(was_robust, after[image_id]) for image_id, was_robust in before.items() if image_id in after]
    if not (n := len(pairs)):
        raise ValueError(
            f"The reports have no scored image in common for {victim}. Evaluate both on the same images and labels, "
            "with the same resizing and without random augmentation."
        )
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    low, high = compute_paired_interval(lost, gained, n)
    record = {"victim": victim, "difference": (gained - lost) / n, "low": low, "high": high}
    record |= {"p_value": compute_mcnemar_p_value(lost, gained), "n": n}
    return record | {"baseline": sum(pair[0] for pair in pairs) / n, "candidate": sum(pair[1] for pair in pairs) / n}


def compare_reports(baseline: TransferReport, candidate: TransferReport) -> pd.DataFrame:
    """The change in worst-case robust accuracy, paired over the images that both reports scored.

    Victims are matched by name; two reports of one victim each are matched whatever the names.

    Args:
        baseline: The report of the earlier model.
        candidate: The report of the later one.

    Returns:
        A row for each victim and budget in common: ``victim``, ``difference`` (candidate minus baseline), its 95%
        interval ``low`` and ``high``, the exact McNemar ``p_value``, ``n``, both accuracies, ``norm`` and ``eps``.

    Raises:
        ValueError: If the reports share no victim, budget, threat model or image, or lack per-image results.

    Example:
        >>> import torch
        >>> from usmm_lightning import compare_reports, transfer_report
        >>> batches = [(0.25 + 0.5 * torch.eye(3).view(3, 3, 1, 1), torch.arange(3))]
        >>> report = transfer_report(batches, surrogates=[torch.nn.Flatten()], attack="fgsm", progress=False)
        >>> compare_reports(report, report)[["difference", "p_value", "n"]]
           difference  p_value  n
        0         0.0      1.0  3
    """
    is_single = len(baseline.victims) == len(candidate.victims) == 1
    baseline.get_predictions(), candidate.get_predictions()

    def get_key(headline: Headline) -> tuple[object, ...]:
        return is_single or headline.victim, headline.threat_model, str(headline.budget)

    earlier, records = {get_key(headline): headline for headline in baseline.headlines}, []
    for headline in candidate.headlines:
        if match := earlier.get(get_key(headline)):
            before, after = _get_robustness_by_image(baseline, match), _get_robustness_by_image(candidate, headline)
            records.append(_compare_headlines(before, after, headline.victim) | headline.budget._asdict())
    if not records:
        first, second = (
            [f"{h.victim} ({h.threat_model}, {h.budget})" for h in r.headlines] for r in (baseline, candidate)
        )
        raise ValueError(
            f"The reports share no victim at one budget and threat model: {first} against {second}. "
            "Evaluate both with the same eps and victim names."
        )
    return pd.DataFrame(records)
