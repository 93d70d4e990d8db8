"""Objectives that an attack maximises, or minimises if it is targeted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.graph import has_cosine_head
from usmm_lightning.models.chunks import compute_logits
from usmm_lightning.utils.pixels import parse_fraction

MIN_MARGIN = 1e-3  # Tied logits would otherwise be divided by zero.
BOUNDED_RANGE = 2.0  # Of cosines, and of the outputs of tanh.
MAX_LOGIT_GAP = 50.0  # Between the largest and the third largest logit of a trained network, on a clean image.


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

    Examples:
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
    """Plain cross-entropy, with a gradient that does not vanish when the softmax saturates.

    Args:
        temperature: The divisor of the logits.

    Examples:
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

    def _compute_factors(self, logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """Return the share of each other class in the gradient, and the gradient's weight."""
        logits = self._scale_logits(logits.detach())
        other_logits = logits.scatter(1, label, -math.inf)
        log_weight = F.logsigmoid(other_logits.logsumexp(1) - logits.gather(1, label)[:, 0])
        # Denormal entries would slow the backward pass many times over on a CPU.
        shares = F.threshold(other_logits.softmax(1), 1e-20, 0.0)
        return shares, log_weight.clamp(min=math.log(torch.finfo(logits.dtype).tiny) / 2).exp()

    @override
    def factorize(self, inputs: LossInputs, state: Any) -> tuple[Tensor, Tensor]:
        # softmax - onehot is a direction of order one times 1 - p(label). Only the direction is backpropagated, so
        # nothing underflows in low precision, and the weight has a lower bound.
        label = inputs.labels[:, None]
        shares, weight = self._compute_factors(inputs.logits, label)
        return (self._scale_logits(inputs.logits) * shares.scatter_(1, label, -1.0)).sum(1), weight


def _has_unusual_scale(scores: Tensor) -> Tensor:
    """Return, for each row, whether its scores are cosines, or too small or too large for a trained network."""
    if has_cosine_head(scores):  # At a scale of 10 or 30, only the graph distinguishes them from logits.
        return torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    scores, class_count = scores.detach(), scores.shape[1]
    largest = scores.topk(min(3, class_count)).values
    is_sharp = largest[:, 0] - largest[:, -1] > MAX_LOGIT_GAP
    if class_count <= 2:  # A flat softmax has no other classes to confuse.
        return is_sharp
    # Within a range of log(classes - 1), no class can reach a probability of one half.
    score_range = largest[:, 0] - scores.nan_to_num(neginf=math.inf).amin(1)
    return is_sharp | (score_range <= max(BOUNDED_RANGE, math.log(class_count - 1)))


@dataclass(frozen=True)
class AdaptiveLoss(CrossEntropyLoss):
    """The default loss: cross-entropy on logits of ordinary scale, and the margin on any other scores.

    On cosines or on small scores, cross-entropy moves an image towards all other classes alike, not the nearest. On
    huge scores, one copy outweighs all others. Such a row gets the largest other score minus the label's (Carlini and
    Wagner, 2017), whose direction does not depend on the scale.

    Args:
        temperature: The divisor of the logits in cross-entropy.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, AdaptiveLoss
        >>> MIFGSM(loss=AdaptiveLoss(temperature=2)).passes
        10
    """

    @override
    def _compute_factors(self, logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        shares, weight = super()._compute_factors(logits, label)
        is_unusual = _has_unusual_scale(logits)
        nearest = logits.detach().scatter(1, label, -math.inf).argmax(1, keepdim=True)
        margin_shares = torch.zeros_like(shares).scatter_(1, nearest, 1.0)
        return torch.where(is_unusual[:, None], margin_shares, shares), weight.masked_fill_(is_unusual, 1.0)

    @override
    def compute(self, inputs: LossInputs, state: Any) -> Tensor:
        is_unusual = _has_unusual_scale(inputs.logits)
        return torch.where(is_unusual, self.factorize(inputs, state)[0], super().compute(inputs, state))


@dataclass(frozen=True)
class MarginLoss(CrossEntropyLoss):
    """Cross-entropy of the logits divided by the detached margin between the largest two (Weng et al., 2023).

    Args:
        temperature: A further divisor of the logits.

    Examples:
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

    Examples:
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

    Examples:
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
    "adaptive": AdaptiveLoss,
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
