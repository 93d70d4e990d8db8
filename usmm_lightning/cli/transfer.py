"""``usmm transfer``: from a directory of images to the surrogate x victim table."""

from argparse import Namespace

from usmm_lightning.cli import output
from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.cli.job import Job


def run(arguments: Namespace) -> None:
    job = Job.prepare(arguments)
    with output.lock_directory(arguments.out, job.get_settings()):
        report = job.run()
        output.publish_report(report, arguments.out)
    check_threshold(report, arguments.fail_under)
