"""Smooth derivatives for ReLU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs, intercept_functions
from usmm_lightning.models.features import find_layer, get_layers
from usmm_lightning.transforms.shift_rotate import is_small_image
from usmm_lightning.utils.pixels import parse_fraction

SMALL_IMAGE_SOFTNESS, LARGE_IMAGE_SOFTNESS = 0.8, 0.5
_IS_IN_PLACE = {F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}


class _ReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, compute_slope: Callable[[Tensor], Tensor], in_place: bool) -> Tensor:
        ctx.slope = compute_slope(x)
        # Activation checkpointing reruns a plain ReLU and swaps its output for whatever is saved here.
        ctx.save_for_backward(x.new_empty(()).expand_as(x))
        if not in_place:
            return x.relu()
        ctx.mark_dirty(x)
        return x.relu_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient * ctx.slope, None, None


def _replace_relu_slope(
    compute_slope: Callable[[Tensor], Tensor], required: str | None, is_active: Callable[[], bool] = lambda: True
) -> AbstractContextManager[None]:
    def handle_relu(function: Any, x: Tensor, inplace: bool = False) -> Any:
        if x.ndim < 2 or not is_active():
            return NotImplemented
        return _ReLUFunction.apply(x, compute_slope, inplace or _IS_IN_PLACE[function])

    return intercept_functions(dict.fromkeys(_IS_IN_PLACE, handle_relu), required)


def _compute_mean(x: Tensor, first_dim: int) -> Tensor:
    """Return the mean over ``first_dim`` and all later dimensions, shaped to broadcast over ``x``."""
    # Only float16's sum can overflow, and widening the others would cost more than the convolution.
    total = x.sum(tuple(range(first_dim, x.ndim)), True, dtype=torch.float32 if x.dtype == torch.float16 else None)
    return (total / x.shape[first_dim:].numel()).to(x.dtype)


def _compute_sigmoid_slope(softness: float, x: Tensor) -> Tensor:
    # Without spatial positions, the deviation is from the mean over channels.
    deviation = (x - _compute_mean(x, 2 if x.shape[2:].numel() > 1 else 1)).abs_()
    width = (_compute_mean(deviation, 1) * softness).clamp_(min=torch.finfo(x.dtype).tiny)
    return torch.div(x, width, out=deviation).sigmoid_()


@dataclass(frozen=True)
class SoftReLU(BackwardModifier):
    """Gives every ReLU the derivative sigmoid(x / (softness * spread)).

    The spread is the mean absolute deviation of a row's ``x`` from its channels' spatial means. Unlike mean |x|, it
    ignores the large negative offsets of sparse networks, so one ``softness`` suits differently trained surrogates.

    Args:
        softness: The relative width of the sigmoid; 0 is the true derivative. By default it is 0.5, or 0.8 for
            small images, whose feature maps have few positions and so less spread.
        required: Whether a surrogate without a ReLU is an error.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, SoftReLU
        >>> MIFGSM(backward=SoftReLU(softness=0.3)).passes
        10
    """

    softness: float | None = None
    required: bool = True

    def __post_init__(self) -> None:
        parse_fraction(self.softness or 0, "softness")

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        if self.softness == 0:
            return nullcontext()
        softness = self.softness or (SMALL_IMAGE_SOFTNESS if is_small_image(inputs.x) else LARGE_IMAGE_SOFTNESS)
        return _replace_relu_slope(partial(_compute_sigmoid_slope, softness), "ReLU" if self.required else None)


def _compute_silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


@dataclass(frozen=True)
class SiLUDerivative(BackwardModifier):
    """Gives ReLUs the derivative of SiLU, as BPA does.

    Args:
        start_layer: The layer from whose start onward ReLUs are changed; None changes all of them.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, SiLUDerivative
        >>> MIFGSM(backward=SiLUDerivative("layer3.1")).passes
        10
    """

    start_layer: str | None = None

    @override
    @contextmanager
    def apply(self, inputs: ModifierInputs) -> Iterator[None]:
        if self.start_layer is None:
            with _replace_relu_slope(_compute_silu_slope, "ReLU"):
                yield
            return
        calls: list[None] = []
        layer = find_layer(get_layers(inputs.model, inputs.x), self.start_layer)
        with (
            layer.register_forward_pre_hook(lambda *_: calls.append(None)),
            _replace_relu_slope(
                _compute_silu_slope, f"ReLU after the start of {self.start_layer}", lambda: bool(calls)
            ),
        ):
            yield
