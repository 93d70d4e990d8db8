"""A smooth derivative for max pooling."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs, intercept_functions, map_gradient
from usmm_lightning.utils.pixels import parse_fraction

Size = int | Sequence[int]


def _to_pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


@dataclass(frozen=True)
class SoftMaxPool(BackwardModifier):
    """Distributes each max-pooling window's gradient by softmax(sharpness * x), as BPA does.

    Args:
        sharpness: The inverse temperature; 0 distributes the gradient evenly.
        required: Whether a surrogate without 2D max pooling is an error.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, SoftMaxPool
        >>> MIFGSM(backward=SoftMaxPool(sharpness=5)).passes
        10
    """

    sharpness: float = 10.0
    required: bool = True

    def __post_init__(self) -> None:
        parse_fraction(self.sharpness, "sharpness")

    def _handle_pooling(
        self,
        _function: Any,
        x: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor:
        output = F.max_pool2d(x, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)  # type: ignore[arg-type]
        geometry = map(_to_pair, (kernel_size, stride or kernel_size, padding, dilation))
        margins: list[int] = []
        offsets = []
        for side, count, size, step, margin, gap in zip(x.shape[-2:], output.shape[-2:], *geometry, strict=True):
            span = (count - 1) * step + 1
            margins = [margin, max(0, span + (size - 1) * gap - side - margin), *margins]
            offsets.append([slice(index * gap, index * gap + span, step) for index in range(size)])
        scores, windows = F.pad(x.detach() * self.sharpness, margins, value=-torch.inf), list(product(*offsets))
        peak = F.max_pool2d(scores, kernel_size, stride or kernel_size, 0, dilation)  # type: ignore[arg-type]
        weights = [(scores[..., rows, columns] - peak).exp_() for rows, columns in windows]

        def distribute(gradient: Tensor) -> Tensor:
            total, share = torch.zeros_like(scores), gradient / sum(weights)
            for (rows, columns), weight in zip(windows, weights, strict=True):
                total[..., rows, columns].addcmul_(share, weight)
            return total.narrow(-2, margins[2], x.shape[-2]).narrow(-1, margins[0], x.shape[-1])

        return map_gradient(x, distribute, output)

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        handlers = dict.fromkeys((F.max_pool2d, torch.max_pool2d), self._handle_pooling)
        return intercept_functions(handlers, "max pooling" if self.required else None)
