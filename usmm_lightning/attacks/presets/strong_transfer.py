"""Our own attack, for the most transfer per pass."""

from dataclasses import dataclass
from typing import NamedTuple

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.backward import BackwardModifier, ComposedModifier
from usmm_lightning.attacks.losses import AdaptiveLoss, Loss
from usmm_lightning.attacks.modifiers.activation import SoftReLU
from usmm_lightning.attacks.modifiers.attention import AttentionGradient
from usmm_lightning.transforms import ShiftRotate, Transform

ATTENTION_FACTOR = 0.5
TEMPERATURE = 1.5


class _Schedule(NamedTuple):
    steps: int
    momentum: float
    path_length: float  # the sum of all step sizes, in units of eps


UNTARGETED_SCHEDULE, TARGETED_SCHEDULE = _Schedule(10, 1.0, 2.0), _Schedule(33, 0.6, 6.0)


@dataclass(kw_only=True, eq=False)
class StrongTransfer(Attack):
    """Warped copies, and a derivative that depends less on the particular surrogate. 3 passes per step.

    Each member of an ensemble gets its own copies, and their normalised gradients are averaged.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        steps: The number of steps; 10 by default, or 33 if ``targeted``.
        momentum: The decay of the running sum of gradients; 1 by default, or 0.6 if ``targeted``.
        softness: The width of ReLU's smoothed derivative, relative to the spread of each layer's activations. With 0
            the gradient is the true one, also through attention weights, where it is otherwise halved.
        shift_chance: The probability that a copy is shifted along an axis; chosen by image size by default.
        degrees: The bound of each block's rotation; likewise.
        zoom: The bound of the natural logarithm of each block's scale; likewise.

    Examples:
        >>> import torch
        >>> from usmm_lightning import StrongTransfer
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> StrongTransfer(eps="8/255", steps=2)(model, x, y).shape
        torch.Size([2, 3, 8, 8])
    """

    steps: int | None = None  # type: ignore[assignment]
    momentum: float | None = None  # type: ignore[assignment]
    softness: float | None = None
    shift_chance: float | None = None
    degrees: float | None = None
    zoom: float | None = None

    def __post_init__(self) -> None:
        schedule = self._get_schedule()
        self.steps = schedule.steps if self.steps is None else self.steps
        self.momentum = schedule.momentum if self.momentum is None else self.momentum
        super().__post_init__()

    def _get_schedule(self) -> _Schedule:
        return TARGETED_SCHEDULE if self.targeted else UNTARGETED_SCHEDULE

    def build_transforms(self) -> list[Transform]:
        return [ShiftRotate(self.shift_chance, self.degrees, zoom=self.zoom, reflect=True)]

    def build_loss(self) -> Loss:
        return AdaptiveLoss(TEMPERATURE)

    def build_backward(self) -> BackwardModifier:
        if self.softness == 0:
            return BackwardModifier()
        return ComposedModifier(
            (SoftReLU(self.softness, required=False), AttentionGradient(ATTENTION_FACTOR, required=False))
        )

    def separates_members(self) -> bool:
        return True

    def get_default_step_size(self) -> float:
        return self._get_schedule().path_length * super().get_default_step_size()
