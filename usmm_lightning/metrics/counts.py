"""The counts behind every rate, and their intervals."""

import math
from dataclasses import astuple, dataclass

RATES = ("clean_acc", "robust_acc", "success_rate", "flip_rate")
Z_95 = 1.959963984540054


def compute_wilson_interval(successes: int, n: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    if not n:
        return math.nan, math.nan
    centre, half_width = successes + Z_95**2 / 2, Z_95 * math.sqrt(successes * (n - successes) / n + Z_95**2 / 4)
    low, high = ((centre + side * half_width) / (n + Z_95**2) for side in (-1, 1))
    return low if successes else 0.0, high if successes < n else 1.0


@dataclass(frozen=True)
class Counts:
    """Of ``n`` images, how many were right when clean, right under attack, flipped, and sent to their target."""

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
        successes, n = self.get_fraction(name)
        return successes / n if n else math.nan

    def interval(self, name: str) -> tuple[float, float]:
        return compute_wilson_interval(*self.get_fraction(name))

    def is_at_chance(self, class_count: int) -> bool:
        """Whether guessing among ``class_count`` would explain the clean accuracy."""
        expected = self.n / class_count
        margin = min(2 * math.sqrt(expected * (1 - 1 / class_count)) + 1, 0.2 * self.n)
        return self.n >= 8 and self.clean_correct <= expected + margin
