"""One attack step as a pure tensor function: estimate, accumulate, update, project."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usmm_lightning.attacks.estimators import EstimatorInputs, GradientEstimator
from usmm_lightning.attacks.kernel import Kernel, KernelState
from usmm_lightning.transforms import Draws
from usmm_lightning.utils.pixels import compute_norms

NEWTON_ITERATIONS = 5


def step_within_range(x: Tensor, direction: Tensor, length: float) -> Tensor:
    """Return clip(x + t * direction), with each image's t such that the clipped step has an L2 norm of ``length``."""
    unit = direction / compute_norms(direction, 2).clamp(min=torch.finfo(x.dtype).tiny)
    squares, limits = unit.square(), torch.where(unit > 0, 1 - x, x).square_()
    # The squared norm is concave and piecewise linear in t^2, so Newton's method approaches it from below.
    squared_t = x.new_full((len(x), 1, 1, 1), length**2)
    for _ in range(NEWTON_ITERATIONS):
        unclipped = squares * squared_t
        slope = torch.where(unclipped < limits, squares, 0).sum((1, 2, 3), keepdim=True)
        shortfall = length**2 - unclipped.clamp_(max=limits).sum((1, 2, 3), keepdim=True)
        squared_t = squared_t + shortfall.clamp(min=0) / slope.clamp(min=torch.finfo(x.dtype).eps)
    return x.addcmul(unit, squared_t.sqrt()).clamp_(0, 1)


class StepInputs(NamedTuple):
    """What a step reads. ``kernel_draws`` has an entry for each kernel call, and in it one for each member."""

    clean: Tensor
    labels: Tensor
    kernel_draws: list[list[Draws]]
    estimator_draws: Draws


class StepState(NamedTuple):
    """What a step replaces. ``valid_steps`` counts, for each image, the steps with a finite, non-zero gradient."""

    adversarial: Tensor
    velocity: Tensor
    valid_steps: Tensor
    estimator_state: Any
    kernel_state: KernelState


@dataclass(frozen=True)
class Step:
    """Draws nothing, modifies no argument and reads no tensor into Python, so it can be retried or compiled."""

    kernel: Kernel
    estimator: GradientEstimator
    eps: float
    step_size: float
    momentum: float
    norm: str
    targeted: bool

    def __call__(self, inputs: StepInputs, state: StepState, chunk_size: int) -> StepState:
        draws, kernel_state = iter(inputs.kernel_draws), state.kernel_state

        def compute_gradient(point: Tensor) -> Tensor:
            nonlocal kernel_state
            result, kernel_state = self.kernel.compute_gradient(
                point, inputs.labels, next(draws), kernel_state, chunk_size
            )
            return result

        gradient, estimator_state = self.estimator.estimate(
            EstimatorInputs(state.adversarial, state.velocity, inputs.estimator_draws, compute_gradient),
            state.estimator_state,
        )
        total = gradient.sum((1, 2, 3))
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        tiny, norms = torch.finfo(gradient.dtype).tiny, compute_norms(gradient, 1)
        valid_steps = state.valid_steps + (total.isfinite() & (norms.flatten() > 0))
        scale = gradient[0].numel() * (-1 if self.targeted else 1)
        velocity = (state.velocity * self.momentum).add_(gradient.div_(norms.clamp(min=tiny)), alpha=scale)
        del gradient  # Each tensor here is as large as the batch.
        if self.norm == "linf":
            point = velocity.sign().mul_(self.step_size).add_(state.adversarial)
        else:
            point = step_within_range(state.adversarial, velocity, self.step_size)
        return StepState(self.project(point, inputs.clean), velocity, valid_steps, estimator_state, kernel_state)

    def project(self, point: Tensor, clean: Tensor) -> Tensor:
        """Return the nearest point within ``eps`` of ``clean``, clipped to [0, 1]. Overwrites ``point``."""
        delta = point.sub_(clean)
        if self.norm == "linf":
            delta.clamp_(-self.eps, self.eps)
        else:
            delta *= (self.eps / compute_norms(delta, 2).clamp(min=torch.finfo(delta.dtype).tiny)).clamp_(max=1)
        return delta.add_(clean).clamp_(0, 1)
