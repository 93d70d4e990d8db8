"""Training losses on pairs of clean and adversarial logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.utils.labels import IGNORE_INDEX
from usmm_lightning.utils.pixels import get_working_dtype

# The authors' offset, which bounds MART's margin term. It rounds away in half precision.
MART_OFFSET = 1e-4


def _compute_log_probabilities(logits: Tensor) -> Tensor:
    logits = logits.reshape(len(logits), -1)
    logits = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    result = logits.log_softmax(1, dtype=get_working_dtype(logits.dtype))
    # A masked class gets a negligible probability, since 0 * log(0) would be NaN.
    return result.masked_fill(result.isneginf(), math.log(torch.finfo(result.dtype).tiny) / 2)


def _convert_inputs(clean_logits: Tensor, adversarial_logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return both log-probabilities and the labels, with a single logit written as two classes."""
    if clean_logits.ndim not in (1, 2) or clean_logits.shape != adversarial_logits.shape:
        raise ValueError(
            "clean_logits and adversarial_logits must both be shaped (N, classes) or (N,), got "
            f"{tuple(clean_logits.shape)} and {tuple(adversarial_logits.shape)}."
        )
    if clean_logits.shape[1:].numel() == 1 and labels.numel() == len(clean_logits):
        labels = labels.flatten()
        is_soft = labels.is_floating_point() and bool(labels.frac().any())
        labels = torch.stack([1 - labels, labels], 1) if is_soft else labels.long()
    return _compute_log_probabilities(clean_logits), _compute_log_probabilities(adversarial_logits), labels


def _compute_divergence(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Return KL(clean || adversarial) for each row of log-probabilities."""
    return F.kl_div(adversarial, clean, reduction="none", log_target=True).sum(1)


def _average_labelled_rows(losses: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == 2:
        return losses.mean()
    is_labelled = labels != IGNORE_INDEX
    return torch.where(is_labelled, losses, 0).sum() / is_labelled.sum().clamp(min=1)


def trades_loss(clean_logits: Tensor, adversarial_logits: Tensor, labels: Tensor, beta: float = 6.0) -> Tensor:
    """TRADES (Zhang et al., 2019): clean cross-entropy plus ``beta`` times KL(clean || adversarial).

    Args:
        clean_logits: The output for the clean images, shaped (N, classes). It is not detached. A single logit is a
            binary head, and a logit of -inf masks its class.
        adversarial_logits: The output for their adversarial examples.
        labels: Class indices or class probabilities. Rows labelled -100 are ignored.
        beta: The weight of the divergence.

    Returns:
        The mean over the batch, in at least float32.

    Raises:
        ValueError: If the logits differ in shape.

    Examples:
        >>> import torch
        >>> from usmm_lightning import trades_loss
        >>> logits = torch.zeros(1, 2)
        >>> round(trades_loss(logits, logits, torch.tensor([0])).item(), 3)
        0.693
    """
    clean, adversarial, labels = _convert_inputs(clean_logits, adversarial_logits, labels)
    losses = F.cross_entropy(clean, labels, reduction="none") + beta * _compute_divergence(clean, adversarial)
    return _average_labelled_rows(losses, labels)


def mart_loss(clean_logits: Tensor, adversarial_logits: Tensor, labels: Tensor, beta: float = 6.0) -> Tensor:
    """MART (Wang et al., 2020): boosted adversarial cross-entropy, plus a divergence weighted by clean error.

    Args:
        clean_logits: The output for the clean images, shaped (N, classes). It is not detached. A single logit is a
            binary head, and a logit of -inf masks its class.
        adversarial_logits: The output for their adversarial examples.
        labels: Class indices. Rows labelled -100 are ignored.
        beta: The weight of the divergence.

    Returns:
        The mean over the batch, in at least float32.

    Raises:
        ValueError: If the logits differ in shape, or the labels are probabilities.

    Examples:
        >>> import torch
        >>> from usmm_lightning import mart_loss
        >>> logits = torch.zeros(1, 2)
        >>> round(mart_loss(logits, logits, torch.tensor([0])).item(), 3)
        1.386
    """
    clean, adversarial, labels = _convert_inputs(clean_logits, adversarial_logits, labels)
    if labels.shape != clean.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be {len(clean)} class indices, got {labels.dtype} shaped {tuple(labels.shape)}. "
            "MART is not defined for soft labels."
        )
    index = labels.masked_fill(labels == IGNORE_INDEX, 0)[:, None]
    max_other_probability = adversarial.exp().scatter(1, index, 0.0).amax(1)
    boosted_loss = -adversarial.gather(1, index)[:, 0] - (1 - max_other_probability + MART_OFFSET).log()
    clean_error = 1 - clean.gather(1, index)[:, 0].exp()
    return _average_labelled_rows(boosted_loss + beta * clean_error * _compute_divergence(clean, adversarial), labels)
