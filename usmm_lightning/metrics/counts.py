"""The counts behind every rate, and their intervals."""

import math
from dataclasses import astuple, dataclass
from functools import lru_cache

from scipy import stats

RATES = ("clean_acc", "robust_acc", "success_rate", "flip_rate")


@lru_cache(maxsize=4096)  # A call takes a millisecond, and every format shows the same intervals.
def compute_wilson_interval(successes: int, n: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    if not n:
        return math.nan, math.nan
    low, high = stats.binomtest(successes, n).proportion_ci(method="wilson")
    return float(low), float(high)


@dataclass(frozen=True)
class Counts:
    """The integer counts that every rate is a ratio of. Adding two pools their images.

    Args:
        n: The number of images.
        clean_correct: The images that were classified correctly when clean.
        robust_correct: The images that were classified correctly under attack.
        flipped: The images that were correct when clean and wrong under attack.
        on_target: The images that a targeted attack sent to their target class.

    Examples:
        >>> from usmm_lightning import Counts
        >>> counts = Counts(n=10, clean_correct=8, robust_correct=4, flipped=4)
        >>> counts.rate("flip_rate")
        0.5
        >>> [round(bound, 2) for bound in counts.interval("robust_acc")]
        [0.17, 0.69]
    """

    n: int = 0
    clean_correct: int = 0
    robust_correct: int = 0
    flipped: int = 0
    on_target: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def get_fraction(self, rate: str) -> tuple[int, int]:
        return {
            "clean_acc": (self.clean_correct, self.n),
            "robust_acc": (self.robust_correct, self.n),
            "success_rate": (self.n - self.robust_correct, self.n),
            "flip_rate": (self.flipped, self.clean_correct),
            "target_rate": (self.on_target, self.n),
        }[rate]

    def rate(self, name: str) -> float:
        """Compute a rate.

        Args:
            name: ``"clean_acc"``, ``"robust_acc"``, ``"success_rate"``, ``"flip_rate"`` or ``"target_rate"``.

        Returns:
            The rate, or NaN if its denominator is 0.

        Raises:
            KeyError: If ``name`` is unknown.
        """
        successes, n = self.get_fraction(name)
        return successes / n if n else math.nan

    def interval(self, name: str) -> tuple[float, float]:
        """Compute a rate's 95% Wilson score interval.

        Args:
            name: As for ``rate``.

        Returns:
            The lower and the upper bound, or two NaNs if the denominator is 0.
        """
        return compute_wilson_interval(*self.get_fraction(name))

    def is_at_chance(self, class_count: int) -> bool:
        """Whether guessing among ``class_count`` would explain the clean accuracy."""
        expected = self.n / class_count
        margin = min(2 * math.sqrt(expected * (1 - 1 / class_count)) + 1, 0.2 * self.n)
        return self.n >= 8 and self.clean_correct <= expected + margin
