"""The figure that a report leads with."""

from dataclasses import dataclass

from usmm_lightning.evaluation.budgets import Budget
from usmm_lightning.metrics.counts import Counts


@dataclass(frozen=True)
class Headline:
    """One victim's worst case per image at one budget, over the clean image and every attack and surrogate.

    Attributes:
        threat_model: ``"transfer"``, which leaves white-box cells out, or ``"white-box"`` if there are no others.
        sources: The indices of the report's (surrogate, attack) rows that it covers.
        targeted: Whether all of those attacks are targeted, so that an untargeted one may fool more.
        mean_class_accuracy: The mean over classes of the worst-case accuracy; None without labels.
    """

    victim: str
    threat_model: str
    norm: str
    eps: float
    counts: Counts
    sources: list[int]
    targeted: bool = False
    mean_class_accuracy: float | None = None

    @property
    def budget(self) -> Budget:
        return Budget(self.norm, self.eps)

    @property
    def clean_accuracy(self) -> float:
        return self.counts.rate("clean_acc")

    @property
    def robust_accuracy(self) -> float:
        return self.counts.rate("robust_acc")

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of ``robust_accuracy``."""
        return self.counts.interval("robust_acc")
