"""Estimators that sample the gradient at random points around the iterate. Samples are not clipped."""

from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.estimators import EstimatorInputs, GradientEstimator
from usmm_lightning.attacks.kernel import normalize_gradient
from usmm_lightning.transforms import Draws, Rows
from usmm_lightning.utils.pixels import check_count, parse_fraction


class NeighborhoodState(NamedTuple):
    """``radius`` and ``offset`` are per value; ``offset`` is negative in a targeted attack, which descends."""

    radius: float
    offset: float
    history: Any


@dataclass(frozen=True)
class NeighborhoodEstimator(GradientEstimator):
    """The base of estimators that draw uniform noise around the iterate.

    Args:
        samples: The number of noise images per step.
        radius: The half-width of the noise, as a multiple of ``eps``.
    """

    samples: int = 20
    radius: float = 1.5

    def __post_init__(self) -> None:
        check_count("samples", self.samples)
        for name, value in vars(self).items():
            parse_fraction(value, name)

    def create_state(self, context: AttackContext, offset: float, history: Any) -> NeighborhoodState:
        """Return a state with lengths in the attack's norm converted to lengths per value."""
        offset = context.to_elementwise(-offset if context.targeted else offset)
        return NeighborhoodState(context.to_elementwise(self.radius * context.eps), offset, history)

    @override
    def draw(self, rows: Rows) -> Draws:
        return Draws({str(index): rows.noise() for index in range(self.samples)})

    def get_sample(self, inputs: EstimatorInputs, state: NeighborhoodState, index: int) -> Tensor:
        """Return the iterate plus the noise image at ``index``."""
        return inputs.x.add(inputs.draws[str(index)][:], alpha=state.radius)


@dataclass(frozen=True)
class VarianceTuningEstimator(NeighborhoodEstimator):
    """VMI-FGSM's gradient, corrected by the previous step's difference between its neighborhood's mean and itself.

    Args:
        samples: The number of noise images per step.
        radius: The half-width of the noise, as a multiple of ``eps``.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, VarianceTuningEstimator
        >>> MIFGSM(estimator=VarianceTuningEstimator(samples=4)).passes
        50
    """

    @property
    @override
    def kernel_calls(self) -> int:
        return self.samples + 1

    @override
    def initialize(self, context: AttackContext) -> NeighborhoodState:
        return self.create_state(context, 0.0, torch.zeros_like(context.x))

    @override
    def estimate(self, inputs: EstimatorInputs, state: NeighborhoodState) -> tuple[Tensor, NeighborhoodState]:
        gradient = inputs.compute_gradient(inputs.x)
        total = sum(inputs.compute_gradient(self.get_sample(inputs, state, index)) for index in range(self.samples))
        return gradient + state.history, state._replace(history=total / self.samples - gradient)


@dataclass(frozen=True)
class GradientNormPenaltyEstimator(NeighborhoodEstimator):
    """PGN's gradient: at each sample, an interpolation of its gradient and the gradient one step downhill.

    Args:
        samples: The number of noise images per step.
        radius: The half-width of the noise, as a multiple of ``eps``.
        balance: The weight of the second gradient.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, GradientNormPenaltyEstimator
        >>> MIFGSM(estimator=GradientNormPenaltyEstimator(samples=2)).passes
        40
    """

    radius: float = 3.0
    balance: float = 0.5

    @property
    @override
    def kernel_calls(self) -> int:
        return 2 * self.samples

    @override
    def initialize(self, context: AttackContext) -> NeighborhoodState:
        return self.create_state(context, context.step_size, ())

    @override
    def estimate(self, inputs: EstimatorInputs, state: NeighborhoodState) -> tuple[Tensor, NeighborhoodState]:
        total = torch.zeros_like(inputs.x)
        for index in range(self.samples):
            point = self.get_sample(inputs, state, index)
            first = inputs.compute_gradient(point)
            second = inputs.compute_gradient(point.sub(normalize_gradient(first), alpha=state.offset))
            total += first.lerp(second, self.balance)
        return total / self.samples, state


@dataclass(frozen=True)
class FlatnessEstimator(NeighborhoodEstimator):
    """MEF's gradient: the mean over samples, each of which is offset along its own history of gradients.

    Args:
        samples: The number of noise images per step.
        radius: The half-width of the noise, as a multiple of ``eps``.
        exploration: The scale of the offset, as a multiple of ``eps``.
        inner_decay: The weight with which a sample's history is subtracted from its normalised gradient.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, FlatnessEstimator
        >>> MIFGSM(estimator=FlatnessEstimator(samples=2)).passes
        20
    """

    radius: float = 2.0
    exploration: float = 0.15
    inner_decay: float = 0.9

    @property
    @override
    def kernel_calls(self) -> int:
        return self.samples

    @override
    def initialize(self, context: AttackContext) -> NeighborhoodState:
        history = context.x.new_zeros(self.samples, *context.x.shape)
        return self.create_state(context, self.exploration * context.eps, history)

    @override
    def estimate(self, inputs: EstimatorInputs, state: NeighborhoodState) -> tuple[Tensor, NeighborhoodState]:
        total, history = torch.zeros_like(inputs.x), []
        for index, previous in enumerate(state.history.unbind()):
            gradient = inputs.compute_gradient(self.get_sample(inputs, state, index).add(previous, alpha=state.offset))
            history.append(normalize_gradient(gradient).sub(previous, alpha=self.inner_decay))
            total += gradient
        return total / self.samples, state._replace(history=torch.stack(history))
