"""What the CPU's frozen layers share: packed weights, and an input gradient that needs no saved input."""

from typing import Any

import torch
from torch import Tensor, nn


def is_onednn_supported(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype in (torch.float32, torch.bfloat16)
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class FrozenLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._kernels: dict[str, Any] = {}  # packed on first use

    def clear_packed_weights(self) -> None:
        self._kernels.clear()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = _Apply.apply(x, self)
        return result

    def compute_output(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLayer) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer.compute_output(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.layer.compute_input_gradient(gradient, ctx.shape), None
