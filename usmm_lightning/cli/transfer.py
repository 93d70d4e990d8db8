"""``usmm transfer``: from a directory of images to the surrogate x victim table."""

from argparse import Namespace

from usmm_lightning.cli import output
from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.cli.transfer_run import TransferRun


def run(arguments: Namespace) -> None:
    transfer_run = TransferRun.prepare(arguments)
    with output.lock_directory(arguments.out, transfer_run.get_settings()):
        report = transfer_run.run()
        output.publish_report(report, arguments.out)
    check_threshold(report, arguments.fail_under)
