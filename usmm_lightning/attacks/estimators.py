"""One step's gradient, from one or more kernel calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.transforms import Draws, Rows


class EstimatorInputs(NamedTuple):
    """What an estimator knows about one step.

    Attributes:
        x: The iterate.
        velocity: The running sum of normalised gradients.
        draws: The result of the estimator's ``draw``.
        compute_gradient: Maps a point to the mean gradient over its copies, with new draws on each call.
    """

    x: Tensor
    velocity: Tensor
    draws: Draws
    compute_gradient: Callable[[Tensor], Tensor]


class GradientEstimator:
    """The gradient at the iterate. Subclasses hold settings only; per-call values belong in the state.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, GradientEstimator
        >>> class TwoPointEstimator(GradientEstimator):
        ...     kernel_calls = 2
        ...
        ...     def estimate(self, inputs, state):
        ...         return inputs.compute_gradient(inputs.x) + inputs.compute_gradient(inputs.x / 2), state
        >>> MIFGSM(estimator=TwoPointEstimator()).passes
        20
    """

    @property
    def kernel_calls(self) -> int:
        """The number of times that ``estimate`` calls ``compute_gradient``."""
        return 1

    def initialize(self, context: AttackContext) -> Any:
        """Return the initial state."""

    def draw(self, rows: Rows) -> Draws:
        """Return one step's random parameters. ``rows`` has one row per image."""
        return Draws()

    def estimate(self, inputs: EstimatorInputs, state: Any) -> tuple[Tensor, Any]:
        """Return the gradient and the next state, without modifying the arguments."""
        return inputs.compute_gradient(inputs.x), state


@dataclass(frozen=True)
class NesterovEstimator(GradientEstimator):
    """The gradient at the point that the momentum leads to.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, NesterovEstimator
        >>> MIFGSM(estimator=NesterovEstimator()).passes
        10
    """

    @override
    def initialize(self, context: AttackContext) -> float:
        return context.to_elementwise(context.step_size) * context.momentum

    @override
    def estimate(self, inputs: EstimatorInputs, state: float) -> tuple[Tensor, float]:
        return inputs.compute_gradient(inputs.x.add(inputs.velocity, alpha=state)), state


@dataclass(frozen=True)
class SmoothingEstimator(GradientEstimator):
    """The gradient, convolved with a Gaussian of ``kernel_size`` samples over 3 sigma.

    Args:
        kernel_size: The side of the kernel, which must be odd and at least 3.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, SmoothingEstimator
        >>> MIFGSM(estimator=SmoothingEstimator(kernel_size=5)).passes
        10
    """

    kernel_size: int = 7

    def __post_init__(self) -> None:
        if self.kernel_size < 3 or self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd and at least 3, got {self.kernel_size}.")

    @override
    def estimate(self, inputs: EstimatorInputs, state: None) -> tuple[Tensor, None]:
        x = inputs.x
        planes = inputs.compute_gradient(x).flatten(0, 1)  # One image of many channels is faster on a CPU.
        gaussian = (-torch.linspace(-3, 3, self.kernel_size, dtype=x.dtype, device=x.device).square() / 2).softmax(0)
        with torch.autocast(x.device.type, enabled=False):
            kernel = gaussian.outer(gaussian).repeat(len(planes), 1, 1, 1)
            return F.conv2d(planes, kernel, padding=self.kernel_size // 2, groups=len(planes)).view(x.shape), state
