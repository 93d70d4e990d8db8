"""The one kernel: the mean loss gradient over an image's copies, a chunk of rows at a time."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.losses import Loss, LossInputs
from usmm_lightning.attacks.members import Member, compute_search_logits
from usmm_lightning.models import Classifier
from usmm_lightning.models.chunks import iterate_chunks
from usmm_lightning.models.features import capture_features
from usmm_lightning.transforms import Draws, Rows, Transform
from usmm_lightning.utils.pixels import compute_norms


class MemberState(NamedTuple):
    """The parts' states for one member. Only ``memory``, the backward modifier's values for every row, changes."""

    loss: Any
    backward: Any
    memory: dict[str, Tensor]


KernelState = tuple[MemberState, ...]


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Divide each image's gradient by its mean absolute value. A zero gradient stays zero."""
    return gradient / compute_norms(gradient, 1).clamp(min=torch.finfo(gradient.dtype).tiny) * gradient[0].numel()


@dataclass(frozen=True)
class Kernel:
    """A row is one (image, copy) pair. Memory follows ``chunk_size``, not the number of rows."""

    members: tuple[Member, ...]
    transform: Transform
    loss: Loss
    backward: BackwardModifier
    copies: int

    def initialize(self, context: AttackContext) -> KernelState:
        return tuple(self._initialize_member(replace(context, model=member.model)) for member in self.members)

    def _initialize_member(self, context: AttackContext) -> MemberState:
        row_count, initial = len(context.x) * self.copies, self.backward.initialize_memory(context)
        memory = {name: value.expand(row_count, *value.shape).clone() for name, value in initial.items()}
        return MemberState(self.loss.initialize(context), self.backward.initialize(context), memory)

    def draw(self, rows: Rows, state: KernelState) -> list[Draws]:
        """Return each member's random parameters for one call of ``compute_gradient``."""
        return [
            Draws(transform=self.transform.draw(rows), backward=self.backward.draw(rows, member.backward))
            for member in state
        ]

    def compute_gradient(
        self, x: Tensor, labels: Tensor, draws: list[Draws], state: KernelState, chunk_size: int
    ) -> tuple[Tensor, KernelState]:
        """Return the gradient at ``x`` and the next state, without modifying the arguments."""
        results = [
            self._compute_member_gradient(member.model, x, labels, member_draws, member_state, chunk_size)
            for member, member_draws, member_state in zip(self.members, draws, state, strict=True)
        ]
        gradient = results[0][0]
        if len(results) > 1:
            gradient = torch.zeros_like(x)
            for member, (member_gradient, _) in zip(self.members, results, strict=True):
                gradient.add_(normalize_gradient(member_gradient), alpha=member.weight)
        return gradient, tuple(member_state for _, member_state in results)

    def _compute_member_gradient(
        self, model: Classifier, x: Tensor, labels: Tensor, draws: Draws, state: MemberState, chunk_size: int
    ) -> tuple[Tensor, MemberState]:
        row_images = torch.arange(len(x) * self.copies, device=x.device) // self.copies
        total, chunk_memories = torch.zeros_like(x), []
        for images, rows in iterate_chunks(len(x), self.copies, chunk_size):
            chunk_state = state._replace(memory={name: values[rows] for name, values in state.memory.items()})
            gradient = self._compute_row_gradients(model, x, labels, row_images[rows], draws.take(rows), chunk_state)
            total[images] += gradient.unflatten(0, (images.stop - images.start, -1)).sum(1)
            chunk_memories.append(chunk_state.memory)  # The modifier has replaced its entries.
        memory = {name: torch.cat([chunk[name] for chunk in chunk_memories]) for name in state.memory}
        return total, state._replace(memory=memory)

    def _compute_row_gradients(
        self, model: Classifier, x: Tensor, labels: Tensor, image: Tensor, draws: Draws, state: MemberState
    ) -> Tensor:
        source = x.index_select(0, image).requires_grad_()
        copy = self.transform.transform(source, draws["transform"])
        copy = copy.clone() if copy is source else copy  # A model may write into its input.
        with (
            self.backward.apply(ModifierInputs(model, copy, draws["backward"], state.backward, state.memory)),
            capture_features(model, copy, self.loss.get_layer_names(state.loss)) as features,
        ):
            logits = compute_search_logits(model, copy)
        # Attack rejects out-of-range labels after the first step; until then they must not cause a device assertion.
        row_labels = labels[image].clamp_(0, logits.shape[1] - 1)
        value, weight = self.loss.factorize(LossInputs(logits, row_labels, image, features), state.loss)
        gradient = torch.autograd.grad(value.sum(), source, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None:
            raise RuntimeError(
                "The loss has no gradient with respect to the model's input, so the model cannot be attacked. Remove "
                "detach() or no_grad() from its forward, or score it as a victim of examples made on a surrogate."
            )
        return gradient * (weight / self.copies).to(x.dtype).view(-1, 1, 1, 1)
