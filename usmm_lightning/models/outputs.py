"""Turning a model's scores, which may be probabilities, into logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from usmm_lightning.utils.pixels import get_working_dtype
from usmm_lightning.utils.scores import extract_scores

_OUTPUT_ACTIVATIONS = {"softmax", "sigmoid", "special_expit"}
_BOUNDED_FUNCTIONS = _OUTPUT_ACTIVATIONS | {"sigmoid_", "tanh", "exp", "erf", "clamp", "clip", "hardsigmoid"}
_AFFINE_FUNCTIONS = {"linear", "conv2d", "matmul", "addmm", "einsum", "_linear_pointwise", "_convolution_pointwise"}


def _sum_to_one(scores: Tensor) -> Tensor:
    tolerance = max(1e-5, 2 * torch.finfo(scores.dtype).eps)
    return (scores.amin(1, keepdim=True) >= 0) & ((scores.sum(1, keepdim=True) - 1).abs() <= tolerance)


class _ActivationRecorder(TorchFunctionMode):
    """Records the last softmax or sigmoid, whose input keeps the gradient that a saturated output has lost."""

    last: tuple[Tensor, Tensor] | None = None
    ends_affine = False  # No bounded function follows the last affine layer.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _OUTPUT_ACTIVATIONS and args:
            self.last = args[0], result
        if name in _AFFINE_FUNCTIONS or name in _BOUNDED_FUNCTIONS:
            self.ends_affine = name in _AFFINE_FUNCTIONS
        return result


class OutputFormat(NamedTuple):
    class_count: int
    is_probability: bool


def probe_output_format(model: Callable[[Tensor], Any], x: Tensor, scores: Tensor) -> OutputFormat:
    """``scores`` is ``model(x)``."""
    if scores.shape[1] > 1:
        return OutputFormat(scores.shape[1], bool(_sum_to_one(scores).all()))
    if not ((scores >= 0) & (scores <= 1)).all():
        return OutputFormat(2, False)
    # A single logit can lie in [0, 1] by chance, but unlike a probability it comes from an affine layer.
    with _ActivationRecorder() as recorder, torch.no_grad():
        model(x.clone())
    return OutputFormat(2, not recorder.ends_affine)


def compute_preactivation_scores(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Logits of a model that returns probabilities."""
    with _ActivationRecorder() as recorder:
        scores = extract_scores(model(x), len(x))
    if (
        recorder.last
        and recorder.last[1].data_ptr() == scores.data_ptr()
        and recorder.last[1].numel() == scores.numel()
    ):
        return torch.reshape(recorder.last[0], scores.shape)
    tiny = torch.finfo(scores.dtype).tiny
    if scores.shape[1] == 1:
        log_odds = scores.clamp(min=tiny).log() - (1 - scores).clamp(min=tiny).log()
        return torch.where(((scores >= 0) & (scores <= 1) | scores.isnan()).all(), log_odds, scores)
    return torch.where(_sum_to_one(scores), scores.clamp(min=tiny).log(), scores)


def to_logits(scores: Tensor) -> Tensor:
    """At least float32, with a single-logit binary head written as two classes."""
    scores = scores.to(get_working_dtype(scores.dtype))
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores
