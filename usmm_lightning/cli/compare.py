"""``usmm compare``: the paired change in worst-case robust accuracy between two reports."""

from argparse import Namespace

from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.reporting import TransferReport, compare_reports


def run(arguments: Namespace) -> None:
    baseline, candidate = TransferReport.load(arguments.baseline), TransferReport.load(arguments.candidate)
    print(compare_reports(baseline, candidate).to_string(index=False, float_format="{:.4g}".format))
    check_threshold(candidate, arguments.fail_under)
