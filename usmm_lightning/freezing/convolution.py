"""A CPU convolution with packed weights, whose input gradient also runs as a forward convolution."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usmm_lightning.freezing.compat import PackedConvolution, is_onednn_supported
from usmm_lightning.freezing.layer import FrozenLayer, Kernel
from usmm_lightning.freezing.winograd import WinogradConvolution, is_winograd_faster

# oneDNN's own input gradient is several times slower than its forward pass when it writes so few channels.
MAX_PHASE_CHANNELS = 4


def _select_kernel(weight: Tensor, bias: Tensor | None, x: Tensor, *geometry: Any) -> Kernel:
    if geometry == ((1, 1), (1, 1), (1, 1), 1) and is_winograd_faster(weight, x):
        return WinogradConvolution(weight, bias)
    return PackedConvolution(weight, bias, *geometry)


def _dilate(x: Tensor, stride: tuple[int, ...], size: Sequence[int]) -> Tensor:
    """``x``'s pixels ``stride`` apart, with zeros between them."""
    dilated = torch.empty((*x.shape[:2], *size), dtype=x.dtype, memory_format=torch.channels_last).zero_()
    dilated[:, :, :: stride[0], :: stride[1]] = x
    return dilated


class FrozenConv(FrozenLayer):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self.in_channels, self.out_channels, self.groups = conv.in_channels, conv.out_channels, conv.groups
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.padding = tuple(map(int, conv.padding))
        reach = (d * (k - 1) for k, d in zip(conv.kernel_size, conv.dilation, strict=True))
        self._back_padding = tuple(r - p for r, p in zip(reach, self.padding, strict=True))

    @staticmethod
    def supports(conv: nn.Conv2d) -> bool:
        return is_onednn_supported(conv.weight) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)

    def _create_forward_kernel(self, x: Tensor) -> Kernel:
        return _select_kernel(self.weight, self.bias, x, self.padding, self.stride, self.dilation, self.groups)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if min(self._back_padding) >= 0:
            if self.stride == (1, 1):
                return self._compute_unstrided_gradient(gradient)
            if self.kernel_size == (1, 1):
                return _dilate(self._compute_unstrided_gradient(gradient), self.stride, shape[2:])
            if self.groups > 1 and gradient.dtype == torch.bfloat16:  # oneDNN's own takes 10 to 30 times as long.
                sides = zip(shape[2:], self.padding, self._back_padding, strict=True)
                size = [side + padding - back for side, padding, back in sides]
                return self._compute_unstrided_gradient(_dilate(gradient, self.stride, size))
        if self.in_channels <= MAX_PHASE_CHANNELS and (self.groups, self.dilation) == (1, (1, 1)):
            return self._compute_phase_gradient(gradient, shape)
        like_input = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last)
        arguments = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        result: Tensor = torch.ops.aten.convolution_backward(
            gradient, like_input, self.weight, None, *arguments, (True, False, False)
        )[0]
        return result

    def _compute_unstrided_gradient(self, gradient: Tensor) -> Tensor:
        if "backward" not in self._kernels:
            weight = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
            geometry = self._back_padding, (1, 1), self.dilation, self.groups
            self._kernels["backward"] = _select_kernel(weight, None, gradient, *geometry)
        return self._kernels["backward"](gradient)

    def _compute_phase_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Each offset within the stride is an ordinary convolution of the gradient; compute all, then interleave."""
        (stride_y, stride_x), (height, width) = self.stride, self.kernel_size
        if "backward" not in self._kernels:
            weight = F.pad(self.weight, (0, -width % stride_x, 0, -height % stride_y))
            weight = weight.unflatten(3, (-1, stride_x)).unflatten(2, (-1, stride_y))
            weight = weight.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
            full = (weight.shape[2] - 1, weight.shape[3] - 1)
            self._kernels["backward"] = PackedConvolution(weight, None, full, (1, 1), (1, 1), 1)
        phases = self._kernels["backward"](gradient).unflatten(1, (stride_y, stride_x, -1))
        padded = phases.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)
        top, left = self.padding
        return F.pad(padded, (-left, shape[3] + left - padded.shape[3], -top, shape[2] + top - padded.shape[2]))
