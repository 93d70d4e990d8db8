"""``usmm compare``: the paired change in worst-case robust accuracy between two reports."""

from argparse import Namespace
from pathlib import Path

from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.reporting import TransferReport, compare_reports


def _load_report(path: Path) -> TransferReport:
    try:
        return TransferReport.load(path)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read {path} as a report ({error}). Pass the report.json of a run.") from error


def run(arguments: Namespace) -> None:
    baseline, candidate = _load_report(arguments.baseline), _load_report(arguments.candidate)
    print(compare_reports(baseline, candidate).to_string(index=False, float_format="{:.4g}".format))
    check_threshold(candidate, arguments.fail_under)
