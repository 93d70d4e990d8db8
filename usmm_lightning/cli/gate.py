"""``--fail-under`` and ``--max-drop``: an exit status for CI."""

import sys

from usmm_lightning.reporting import TransferReport

FAILED_STATUS, INCONCLUSIVE_STATUS = 3, 4


def find_threshold_failures(report: TransferReport, threshold: float) -> list[str]:
    return [
        f"{headline.victim} has a robust accuracy of {headline.robust_accuracy:.4g} at {headline.budget}, "
        f"below --fail-under {threshold:g}"
        for headline in report.headlines
        if headline.robust_accuracy < threshold
    ]


def exit_unless_passed(failures: list[str], inconclusive_reasons: list[str]) -> None:
    """A failure takes precedence: a measured accuracy is an upper bound, which a sound audit could only lower."""
    if failures:
        print(f"usmm: the gate failed: {'; '.join(failures)}.", file=sys.stderr)
        sys.exit(FAILED_STATUS)
    if inconclusive_reasons:
        print(f"usmm: the gate is inconclusive: {'; '.join(inconclusive_reasons)}.", file=sys.stderr)
        sys.exit(INCONCLUSIVE_STATUS)


def check_threshold(report: TransferReport, threshold: float | None) -> None:
    """Exit if a victim's worst-case robust accuracy is below ``threshold``, or the report is inconclusive."""
    if threshold is not None:
        exit_unless_passed(find_threshold_failures(report, threshold), report.find_inconclusive_reasons())
