"""Comparing two outcomes on the same images. Only the discordant pairs carry information."""

import math

from scipy import stats

Z_95 = 1.959963984540054


def compute_mcnemar_p_value(first_only: int, second_only: int) -> float:
    """The exact two-sided McNemar test."""
    n = first_only + second_only
    return float(stats.binomtest(first_only, n).pvalue) if n else 1.0


def compute_paired_interval(first_only: int, second_only: int, n: int) -> tuple[float, float]:
    """A 95% interval of (second_only - first_only) / n: Wald's, after adding one pair to each discordant count."""
    first, second = (first_only + 1) / (n + 2), (second_only + 1) / (n + 2)
    half_width = Z_95 * math.sqrt((first + second - (second - first) ** 2) / (n + 2))
    return max(-1.0, second - first - half_width), min(1.0, second - first + half_width)
