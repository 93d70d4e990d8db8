"""``usmm compare``: the paired change in worst-case robust accuracy between two reports."""

from argparse import Namespace

from usmm_lightning.cli.gate import exit_unless_passed, find_threshold_failures
from usmm_lightning.reporting import TransferReport, compare_reports
from usmm_lightning.reporting.overview import format_checks

SIGNIFICANCE_LEVEL = 0.05


def run(arguments: Namespace) -> None:
    baseline, candidate = TransferReport.load(arguments.baseline), TransferReport.load(arguments.candidate)
    frame = compare_reports(baseline, candidate)
    if not frame.is_conclusive.all():
        print("The comparison is inconclusive.")
    print(frame.drop(columns="failed_checks").to_string(index=False, float_format="{:.4g}".format))
    for role, report in (("Baseline", baseline), ("Candidate", candidate)):
        print(f"{role}:", "\n  ".join(format_checks(report)))
    failures, reasons = [], []
    if arguments.fail_under is not None:
        failures += find_threshold_failures(candidate, arguments.fail_under)
    if arguments.fail_under is not None or arguments.max_drop is not None:
        reasons += [f"in the candidate, {reason}" for reason in candidate.find_inconclusive_reasons()]
    if arguments.max_drop is not None:
        reasons += [f"in the baseline, {reason}" for reason in baseline.find_inconclusive_reasons()]
        reasons += [f"no image of {victim} is valid in both reports" for victim in frame.victim[frame.n == 0]]
        if baseline.is_conclusive:  # Otherwise the drop may only come from a baseline that is too high.
            drops = frame[(frame.difference < -arguments.max_drop) & (frame.p_value < SIGNIFICANCE_LEVEL)]
            failures += [
                f"{row.victim} dropped by {-row.difference:.4g}, more than --max-drop {arguments.max_drop:g}"
                for row in drops.itertuples()
            ]
    exit_unless_passed(failures, reasons)
