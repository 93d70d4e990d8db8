"""Rates under attack."""

from usmm_lightning.metrics.counts import Counts
from usmm_lightning.metrics.rates import CleanAccuracy, FlipRate, RobustAccuracy, SuccessRate

__all__ = ["CleanAccuracy", "Counts", "FlipRate", "RobustAccuracy", "SuccessRate"]
