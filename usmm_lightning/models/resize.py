"""Differentiable resizing, also where torch requires deterministic algorithms."""

import torch
import torch.nn.functional as F
from torch import Tensor


def apply_axis_matrices(pixels: Tensor, y_matrix: Tensor, x_matrix: Tensor) -> Tensor:
    # Unlike interpolation and reflection padding, a matrix product has a deterministic backward pass on CUDA.
    with torch.autocast(pixels.device.type, enabled=False):
        return y_matrix @ pixels @ x_matrix.mT


def resize_by_matrices(x: Tensor, size: tuple[int, int], antialias: bool) -> Tensor:
    """Equals bilinear ``interpolate``, as one matrix product per axis."""
    height_matrix, width_matrix = (
        F.interpolate(
            torch.eye(old, dtype=x.dtype, device=x.device)[None, None], (old, new), mode="bilinear", antialias=antialias
        )[0, 0]
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return apply_axis_matrices(x, height_matrix.T, width_matrix.T)


def resize(x: Tensor, size: tuple[int, int]) -> Tensor:
    antialias = x.shape[2] > size[0] or x.shape[3] > size[1]
    if x.is_cuda and x.requires_grad and torch.are_deterministic_algorithms_enabled():
        return resize_by_matrices(x, size, antialias)  # CUDA's own backward pass is not deterministic.
    return F.interpolate(x, size, mode="bilinear", antialias=antialias)
