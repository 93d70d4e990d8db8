"""The private torch operators that freezing uses. A copy that one of them breaks fails its check, and is not used."""

from typing import Any

import torch
from torch import Tensor
from torch import _foreach_add as foreach_add
from torch import _foreach_mul as foreach_mul
from torch import _foreach_rsqrt as foreach_rsqrt
from torch import _foreach_sub as foreach_sub
from torch.cpu import _is_amx_tile_supported as has_amx
from torch.utils._pytree import tree_leaves

__all__ = ["foreach_add", "foreach_mul", "foreach_rsqrt", "foreach_sub", "has_amx", "tree_leaves"]

# The row count that a linear layer's weights are laid out for. Any row count works with that layout.
TYPICAL_ROW_COUNT = 1024


def is_onednn_supported(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype in (torch.float32, torch.bfloat16)
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def has_native_cpu_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedLinear:
    """A oneDNN linear layer whose weights are put in the kernel's layout once, not on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROW_COUNT), bias

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._weight, self._bias, "none", [], "")
        return result.detach()  # No longer a view, so the next layer may work on it in place.


class PackedConvolution:
    """A oneDNN convolution with packed weights. ``geometry`` is padding, stride, dilation and groups.

    oneDNN chooses the layout by the input's shape, and converting from another on each call can cost many times the
    convolution. So the weights are packed for each shape, and shapes with the same layout share them.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, *geometry: Any) -> None:
        self._weight, self.bias, self.geometry = weight, bias, geometry
        self._by_shape: dict[torch.Size, Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def _pack(self, shape: torch.Size) -> None:
        plain = self._weight.to_dense().contiguous(memory_format=torch.channels_last)
        packed = torch.ops.mkldnn._reorder_convolution_weight(plain, *self.geometry, shape)
        layout = bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).tolist())
        self._weight = self._by_shape[shape] = self._by_layout.setdefault(layout, packed)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape not in self._by_shape:
            self._pack(x.shape)
        x = x.contiguous(memory_format=torch.channels_last)
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(
            x, self._by_shape[x.shape], self.bias, *self.geometry, "none", [], ""
        )
        return result
