"""The one attack loop: draw, then step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.step import Step, StepInputs, StepState
from usmm_lightning.models.chunks import retry_on_oom
from usmm_lightning.transforms import Rows
from usmm_lightning.utils.labels import check_labels


def run_steps(
    step: Step,
    context: AttackContext,
    draw_start: Callable[[AttackContext], Tensor],
    step_count: int,
    progress: Callable[[int], object] | None,
) -> StepState:
    x, labels, pool, random = context.x, context.labels, context.pool, context.random
    kernel, estimator, chunk_size = step.kernel, step.estimator, context.chunk_size
    copies, period, zeros = kernel.copies, kernel.transform.copies, torch.zeros_like(labels)
    first_copy = random.draw_copy_offsets(period) if copies % period else zeros
    start, image_rows = step.project(draw_start(context).clone(), x), Rows.create(x, 1, zeros, 1, pool, random)
    state = StepState(start, torch.zeros_like(x), zeros, estimator.initialize(context), kernel.initialize(context))
    del start  # It is as large as the batch.
    for index in range(step_count):
        rows = Rows.create(x, copies, first_copy + index * copies, period, pool, random)
        kernel_draws = [kernel.draw(rows, state.kernel_state) for _ in range(estimator.kernel_calls)]
        inputs = StepInputs(x, labels, kernel_draws, estimator.draw(image_rows))
        state, chunk_size = retry_on_oom(partial(step, inputs, state), chunk_size)
        if not index:  # The first forward pass has revealed the number of classes.
            check_labels(labels, context.model.class_count, context.model.name)
        if progress:
            progress(len(rows) * estimator.kernel_calls)
    return state
