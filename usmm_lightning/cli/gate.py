"""``--fail-under``: an exit status for CI."""

import sys

from usmm_lightning.reporting import TransferReport

BELOW_THRESHOLD_STATUS = 3


def check_threshold(report: TransferReport, threshold: float | None) -> None:
    """Exit if a victim's worst-case robust accuracy is below ``threshold`` or undefined."""
    if threshold is None:
        return
    failures = [
        f"{headline.victim} has a robust accuracy of {headline.robust_accuracy:.4g}"
        for headline in report.headlines
        if not headline.robust_accuracy >= threshold  # True for NaN.
    ]
    if failures or not report.headlines:
        print(f"usmm: --fail-under {threshold:g} failed: {'; '.join(failures) or 'no result'}.", file=sys.stderr)
        sys.exit(BELOW_THRESHOLD_STATUS)
