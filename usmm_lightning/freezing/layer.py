"""What the CPU's frozen layers share: packed weights, and an input gradient that needs no saved input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type Kernel = Callable[[Tensor], Tensor]


class FrozenLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._kernels: dict[str, Kernel] = {}  # packed on first use

    def clear_packed_weights(self) -> None:
        self._kernels.clear()

    def forward(self, x: Tensor) -> Tensor:
        if "forward" not in self._kernels:
            self._kernels["forward"] = self._create_forward_kernel(x)
        result: Tensor = _FrozenFunction.apply(x, self)
        return result

    def _create_forward_kernel(self, x: Tensor) -> Kernel:
        raise NotImplementedError

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class _FrozenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLayer) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer._kernels["forward"](x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.layer.compute_input_gradient(gradient, ctx.shape), None
