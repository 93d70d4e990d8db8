"""Batched resampling with parameters per row. Positions are in pixels, with pixel i's centre at i."""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def get_positions(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device, dtype=like.dtype)


def _reflect_positions(positions: Tensor, size: int) -> Tensor:
    return (size - 0.5 - ((positions + 0.5) % (2 * size) - size).abs()).clamp_(0, size - 1)


def _sample_by_gather(x: Tensor, source_y: Tensor, source_x: Tensor, reflect: bool = False) -> Tensor:
    height, width = x.shape[2:]
    if reflect:
        source_y, source_x = _reflect_positions(source_y, height), _reflect_positions(source_x, width)
    source_y, source_x = torch.broadcast_tensors(source_y, source_x)
    top, left, planes = source_y.floor(), source_x.floor(), x.flatten(2)
    result = x.new_zeros(())
    for row, column in product((top, top + 1), (left, left + 1)):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (1 - (source_y - row).abs()) * (1 - (source_x - column).abs()) * is_inside
        index = row.long().clamp_(0, height - 1) * width + column.long().clamp_(0, width - 1)
        values = planes.gather(2, index.flatten(1)[:, None].expand(-1, x.shape[1], -1))
        result = result + values.unflatten(2, index.shape[1:]) * weight[:, None]
    return result


def sample(x: Tensor, source_y: Tensor, source_x: Tensor, reflect: bool = False) -> Tensor:
    """Read ``x`` bilinearly at positions shaped (rows, H, W). Outside it is black, or with ``reflect`` its mirror."""
    # grid_sample's backward pass is not deterministic on CUDA, and only recent versions of torch have it for MPS.
    if x.is_mps or (x.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return _sample_by_gather(x, source_y, source_x, reflect)
    height, width = x.shape[2:]
    grid = torch.stack(
        [source_x.add(0.5 - width / 2).mul_(2 / width), source_y.add(0.5 - height / 2).mul_(2 / height)], 1
    )
    return F.grid_sample(
        x, grid.permute(0, 2, 3, 1), padding_mode="reflection" if reflect else "zeros", align_corners=False
    )


def rotate(source_y: Tensor, source_x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the source coordinates of an anticlockwise rotation, for offsets from its centre."""
    return (source_y * cos).addcmul(source_x, sin), (source_y * -sin).addcmul(source_x, cos)


class Taps(NamedTuple):
    """For each row and output position on one axis, the few positions that it reads and their weights."""

    source: Tensor
    weight: Tensor

    def compose(self, second: "Taps") -> "Taps":
        read = torch.arange(len(self.source), device=self.source.device)[:, None, None], second.source
        return Taps(self.source[read].flatten(2), (self.weight[read] * second.weight[..., None]).flatten(2))


def compute_resize_taps(offset: Tensor, old: Tensor | int, new: Tensor | int, start: Tensor | int, size: int) -> Taps:
    """Bilinearly resizes spans of length ``old`` to length ``new``, on an axis of ``size`` positions.

    Each output lies at ``offset`` in its new span, and its old span begins at ``start``. Outputs that lie outside
    their span are black.
    """
    source = ((offset + 0.5) * old / new - 0.5).clamp(min=0)
    source = torch.where(source > old - 1, old - 1, source) + start
    weight = torch.stack([1 - source.frac(), source.frac()], -1) * ((offset >= 0) & (offset < new))[..., None]
    return Taps(torch.stack([source, source + 1], -1).long().clamp_(0, size - 1), weight)


def resample(x: Tensor, source_y: Taps, source_x: Taps) -> Tensor:
    """Apply each row's taps to its two axes. ``embedding_bag`` is torch's fast kernel for such sums of lines."""
    rows, channels = x.shape[:2]
    planes = torch.arange(rows * channels, device=x.device).view(rows, channels, 1, 1)
    for taps in (source_x, source_y):
        lines = x.mT
        source = planes * lines.shape[2] + taps.source[:, None]
        weight = taps.weight[:, None].expand_as(source).flatten(0, 2)
        x = F.embedding_bag(source.flatten(0, 2), lines.flatten(0, 2), mode="sum", per_sample_weights=weight)
        x = x.view(*source.shape[:3], -1)
    return x


def apply_separable(x: Tensor, source_y: Tensor, source_x: Tensor) -> Tensor:
    """Apply one matrix per row to each image axis."""
    rows, channels, height, width = x.shape
    x = torch.bmm(x.reshape(rows, channels * height, width), source_x.mT)
    return source_y[:, None] @ x.view(rows, channels, height, -1)
