"""torchmetrics classes for accuracy under attack."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from usmm_lightning.metrics.counts import Counts
from usmm_lightning.utils.labels import IGNORE_INDEX, NO_CLASS, predict_from_logits, to_classes

# A single floating-point column is a logit, unless every value seen lies in [0, 1]. Both cases are counted.
BINARY_THRESHOLDS = 0.0, 0.5


def _is_binary_score(prediction: Tensor) -> bool:
    return prediction.is_floating_point() and prediction.shape[1:] in ((), (1,))


def _to_predictions(prediction: Tensor, image_count: int, threshold: float) -> Tensor:
    if _is_binary_score(prediction):
        return to_classes((prediction > threshold).long().masked_fill_(prediction.isnan(), NO_CLASS), image_count)
    is_logits = prediction.ndim == 2 and prediction.shape[1] > 1
    return to_classes(predict_from_logits(prediction.detach().float()) if is_logits else prediction, image_count)


def classify_outcomes(clean: Tensor, adversarial: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """A row of flags for each field of ``Counts``. ``adversarial`` is shaped (attacks, images)."""
    has_class = labels != NO_CLASS
    correct, robust = (clean == labels) & has_class, (adversarial == labels).all(0) & has_class
    on_target = torch.zeros_like(correct) if targets is None else (adversarial == targets).any(0)
    outcomes = torch.stack([torch.ones_like(correct), correct, robust, correct & ~robust, on_target])
    return outcomes & (labels != IGNORE_INDEX)


class _Rate(Metric):
    """One ratio of summed ``Counts``. The rates share ``update``, so they work together in a ``MetricCollection``."""

    is_differentiable = False
    full_state_update = False
    rate: str
    counts: Tensor
    logit_count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, len(fields(Counts)), dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("logit_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(
        self, clean: Tensor, adversarial: Tensor | Sequence[Tensor], labels: Tensor, targets: Tensor | None = None
    ) -> None:
        """Count a batch.

        Args:
            clean: Logits, probabilities or predicted classes on the clean images.
            adversarial: The same under attack. With a list, an image must withstand every entry.
            labels: The true classes; -100 is ignored.
            targets: The classes that a targeted attack aimed for.
        """
        n, predictions = len(labels), [clean, *([adversarial] if isinstance(adversarial, Tensor) else adversarial)]
        labels, targets = to_classes(labels, n), None if targets is None else to_classes(targets, n)
        counts = []
        for threshold in BINARY_THRESHOLDS:
            classes = torch.stack([_to_predictions(prediction, n, threshold) for prediction in predictions])
            counts.append(classify_outcomes(classes[0], classes[1:], labels, targets).sum(1))
        # Not in place: the state may have been reset in inference mode.
        self.counts = self.counts + torch.stack(counts)
        self.logit_count = self.logit_count + sum(((p < 0) | (p > 1)).sum() for p in predictions if _is_binary_score(p))

    def compute(self) -> Tensor:
        counts = Counts(*self.counts[0 if self.logit_count else 1].tolist())
        return torch.tensor(counts.rate(self.rate), device=self.counts.device)


class CleanAccuracy(_Rate):
    """The share of clean images classified correctly.

    ``update(clean, adversarial, labels)`` takes logits, probabilities or class indices, and ``compute()`` returns a
    scalar tensor.

    Args:
        **kwargs: The options of ``torchmetrics.Metric``.

    Examples:
        >>> import torch
        >>> from usmm_lightning import CleanAccuracy
        >>> clean, adversarial, labels = torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0]])
        >>> CleanAccuracy()(clean, adversarial, labels)
        tensor(0.7500)
    """

    rate, higher_is_better = "clean_acc", True


class RobustAccuracy(_Rate):
    """The share of images classified correctly under attack.

    ``update(clean, adversarial, labels)`` takes logits, probabilities or class indices, and ``compute()`` returns a
    scalar tensor.

    Args:
        **kwargs: The options of ``torchmetrics.Metric``.

    Examples:
        >>> import torch
        >>> from usmm_lightning import RobustAccuracy
        >>> clean, adversarial, labels = torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0]])
        >>> RobustAccuracy()(clean, adversarial, labels)
        tensor(0.2500)
    """

    rate, higher_is_better = "robust_acc", True


class SuccessRate(_Rate):
    """The share of images misclassified under attack, whether or not they were right when clean.

    ``update(clean, adversarial, labels)`` takes logits, probabilities or class indices, and ``compute()`` returns a
    scalar tensor.

    Args:
        **kwargs: The options of ``torchmetrics.Metric``.

    Examples:
        >>> import torch
        >>> from usmm_lightning import SuccessRate
        >>> clean, adversarial, labels = torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0]])
        >>> SuccessRate()(clean, adversarial, labels)
        tensor(0.7500)
    """

    rate, higher_is_better = "success_rate", False


class FlipRate(_Rate):
    """Among images right when clean, the share made wrong. NaN if none was right.

    ``update(clean, adversarial, labels)`` takes logits, probabilities or class indices, and ``compute()`` returns a
    scalar tensor.

    Args:
        **kwargs: The options of ``torchmetrics.Metric``.

    Examples:
        >>> import torch
        >>> from usmm_lightning import FlipRate
        >>> clean, adversarial, labels = torch.tensor([[0, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0]])
        >>> FlipRate()(clean, adversarial, labels)
        tensor(0.6667)
    """

    rate, higher_is_better = "flip_rate", False
