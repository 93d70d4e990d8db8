"""Objectives that an attack maximises, or minimises if it is targeted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.models.chunks import compute_logits
from usmm_lightning.utils.pixels import parse_fraction

MIN_MARGIN = 1e-3  # Tied logits would otherwise be divided by zero.


class LossInputs(NamedTuple):
    """One chunk of rows.

    Attributes:
        logits: The surrogate's output, shaped (rows, classes).
        labels: Each row's label, or its target in a targeted attack.
        image: Each row's index into the batch.
        features: The outputs of the layers that the loss named.
    """

    logits: Tensor
    labels: Tensor
    image: Tensor
    features: Mapping[str, Tensor] = {}


class Loss:
    """A value for each row, which grows as the row moves away from its label.

    Subclasses hold settings only and override ``compute``; per-call tensors belong in the state.

    Example:
        >>> from usmm_lightning.attacks import MIFGSM, Loss
        >>> class EntropyLoss(Loss):
        ...     def compute(self, inputs, state):
        ...         return -(inputs.logits.softmax(1) * inputs.logits.log_softmax(1)).sum(1)
        >>> MIFGSM(loss=EntropyLoss()).passes
        10
    """

    @property
    def needs_random_start(self) -> bool:
        """Whether the gradient is zero at the clean image."""
        return False

    @property
    def setup_passes(self) -> int:
        """The forward and backward passes per image that ``initialize`` makes."""
        return 0

    def initialize(self, context: AttackContext) -> Any:
        """Return the state for one call."""

    def get_layer_names(self, state: Any) -> tuple[str, ...]:
        """Return the layers whose outputs ``compute`` reads from ``inputs.features``."""
        return ()

    def compute(self, inputs: LossInputs, state: Any) -> Tensor:
        """Return the loss, shaped (rows,)."""
        raise NotImplementedError

    def factorize(self, inputs: LossInputs, state: Any) -> tuple[Tensor, Tensor]:
        """Return a value to backpropagate and a weight for each row. The loss gradient is their product."""
        value = self.compute(inputs, state)
        if not isinstance(value, Tensor) or value.shape != inputs.labels.shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"loss must return one value per row, shaped ({len(inputs.labels)},), got {found}. "
                "Use reduction='none'."
            )
        return value, torch.ones_like(value)


@dataclass(frozen=True)
class CrossEntropyLoss(Loss):
    """Cross-entropy, with a gradient that does not vanish when the softmax saturates.

    Args:
        temperature: The divisor of the logits.

    Example:
        >>> from usmm_lightning.attacks import MIFGSM, CrossEntropyLoss
        >>> MIFGSM(loss=CrossEntropyLoss(temperature=2)).passes
        10
    """

    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not parse_fraction(self.temperature, "temperature"):
            raise ValueError(f"temperature must be positive, got {self.temperature}.")

    def _scale_logits(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature

    @override
    def compute(self, inputs: LossInputs, state: Any) -> Tensor:
        return F.cross_entropy(self._scale_logits(inputs.logits), inputs.labels, reduction="none")

    @override
    def factorize(self, inputs: LossInputs, state: Any) -> tuple[Tensor, Tensor]:
        # softmax - onehot is a direction of order one times 1 - p(label). Only the direction is backpropagated, so
        # nothing underflows in low precision, and the weight has a lower bound.
        scaled_logits, label = self._scale_logits(inputs.logits), inputs.labels[:, None]
        logits = scaled_logits.detach()
        other_logits = logits.scatter(1, label, -math.inf)
        log_weight = F.logsigmoid(other_logits.logsumexp(1) - logits.gather(1, label)[:, 0])
        # Denormal entries would slow the backward pass many times over on a CPU.
        direction = F.threshold(other_logits.softmax(1), 1e-20, 0.0).scatter_(1, label, -1.0)
        weight = log_weight.clamp(min=math.log(torch.finfo(logits.dtype).tiny) / 2).exp()
        return (scaled_logits * direction).sum(1), weight


@dataclass(frozen=True)
class MarginLoss(CrossEntropyLoss):
    """Cross-entropy of the logits divided by the detached margin between the largest two (Weng et al., 2023).

    Args:
        temperature: A further divisor of the logits.

    Example:
        >>> from usmm_lightning.attacks import MIFGSM, MarginLoss
        >>> MIFGSM(loss=MarginLoss()).passes
        10
    """

    @override
    def _scale_logits(self, logits: Tensor) -> Tensor:
        largest = logits.detach().topk(2).values
        return logits / ((largest[:, :1] - largest[:, 1:]).clamp(min=MIN_MARGIN) * self.temperature)


@dataclass(frozen=True)
class LogitLoss(Loss):
    """The label's logit, negated (Zhao et al., 2021). Its gradient does not shrink as the attack succeeds.

    Example:
        >>> from usmm_lightning.attacks import MIFGSM, LogitLoss
        >>> MIFGSM(loss=LogitLoss()).passes
        10
    """

    @override
    def compute(self, inputs: LossInputs, state: Any) -> Tensor:
        logits = inputs.logits
        # A single-logit head's first class is a constant, so two classes use the difference of their logits.
        logits = logits - logits.flip(1) if logits.shape[1] == 2 else logits
        return -logits.gather(1, inputs.labels[:, None])[:, 0]


@dataclass(frozen=True)
class KLLoss(Loss):
    """KL(p(clean) || p(x)), the objective of TRADES's attack (Zhang et al., 2019). It ignores the labels.

    Example:
        >>> from usmm_lightning.attacks import MIFGSM, KLLoss
        >>> MIFGSM(loss=KLLoss()).passes
        10
    """

    @property
    @override
    def needs_random_start(self) -> bool:
        return True

    @override
    def initialize(self, context: AttackContext) -> Tensor:
        if context.targeted:
            raise ValueError("loss='kl' ignores the target classes, so it requires targeted=False.")
        return compute_logits(context.model, context.x, context.chunk_size).softmax(1)

    @override
    def compute(self, inputs: LossInputs, state: Tensor) -> Tensor:
        return F.kl_div(inputs.logits.log_softmax(1), state[inputs.image], reduction="none").sum(1)


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """Adapts a ``(logits, labels)`` function."""

    function: Callable[[Tensor, Tensor], Tensor]

    @override
    def compute(self, inputs: LossInputs, state: Any) -> Tensor:
        return self.function(inputs.logits, inputs.labels)


LOSSES: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropyLoss,
    "logit": LogitLoss,
    "margin": MarginLoss,
    "kl": KLLoss,
}


def parse_loss(loss: str | Loss | Callable[[Tensor, Tensor], Tensor]) -> Loss:
    """Return the ``Loss`` for a name, a function or a ``Loss``."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]()
    if callable(loss) and not isinstance(loss, type):
        return FunctionLoss(loss)
    raise ValueError(
        f"loss must be {', '.join(map(repr, LOSSES))}, a Loss instance or a (logits, labels) function, got {loss!r}."
    )
