"""What the parts of an attack know about one call."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from usmm_lightning.models import Classifier
from usmm_lightning.transforms.partners import PartnerPool
from usmm_lightning.transforms.random_source import RandomSource


@dataclass(frozen=True)
class AttackContext:
    """Passed to each part's ``initialize``.

    Attributes:
        model: The surrogate, or one member of an ensemble whose members are attacked separately.
        x: The clean pixels.
        labels: The labels, or the targets of a targeted attack.
        eps: The budget, in ``norm``.
        step_size: The length of a step, in ``norm``.
        momentum: The decay of the running sum of normalised gradients.
        norm: The attack's norm.
        targeted: Whether ``labels`` are classes to reach.
        chunk_size: The most rows per model call.
        random: The source of all draws.
        pool: The partners of the mixing transforms, if the attack has any.
        partner_images: The call's partners, at the size of ``x``, if it has any and a backward modifier needs them.
    """

    model: Classifier
    x: Tensor
    labels: Tensor
    eps: float
    step_size: float
    momentum: float
    norm: Literal["linf", "l2"]
    targeted: bool
    chunk_size: int
    random: RandomSource
    pool: PartnerPool | None
    partner_images: Tensor | None = None

    def to_elementwise(self, length: float) -> float:
        """Return the per-value magnitude of a sign vector whose ``norm`` is ``length``."""
        return length if self.norm == "linf" else length / float(self.x[0].numel() ** 0.5)
