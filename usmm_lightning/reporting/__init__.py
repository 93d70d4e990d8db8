"""The report, its file formats, and comparison."""

from usmm_lightning.reporting.comparison import compare_reports
from usmm_lightning.reporting.report import TransferReport

__all__ = ["TransferReport", "compare_reports"]
