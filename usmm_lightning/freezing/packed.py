"""A oneDNN convolution whose weights are put in the kernel's layout once, not on every call."""

from typing import Any

import torch
from torch import Tensor


class PackedConvolution:
    """``geometry`` is padding, stride, dilation and groups.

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
