"""BSR's block shuffle and rotation."""

import math

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.sampling import get_positions, rotate, sample
from usmm_lightning.utils.pixels import check_count


def _draw_segments(rows: Rows, side: Tensor, *shape: int) -> Tensor:
    """Cut ``side`` into segments in proportion to U(1, 2) and shuffle them: (start, length) in their new order."""
    weights = rows.uniform(*shape, low=1, high=2)
    ends = (weights.cumsum(-1) / weights.sum(-1, keepdim=True) * side).round()
    lengths = ends.diff(dim=-1, prepend=torch.zeros_like(ends[..., :1]))
    order = rows.uniform(*shape).argsort(-1)
    return torch.stack([(ends - lengths).gather(-1, order), lengths.gather(-1, order)], -1)


def _locate_segments(segments: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each output position: its segment, that segment's start and length, and the position within it."""
    starts, lengths = segments.unbind(-1)
    ends, position = lengths.cumsum(-1), get_positions(size, segments)
    segment = (position[:, None] >= ends[..., None, :-1]).sum(-1)
    return (
        segment,
        starts.gather(-1, segment),
        lengths.gather(-1, segment),
        position - (ends - lengths).gather(-1, segment),
    )


class BlockShuffle(Transform):
    """Shuffles strips along a random axis, rotates each about its centre, then cuts and shuffles each strip.

    Args:
        blocks: The number of strips, and of blocks in each strip.
        degrees: The bound of each strip's rotation.
        copies: The number of copies per image that an attack makes by default.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import BlockShuffle
        >>> BlockShuffle(blocks=2)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, blocks: int = 3, degrees: float = 24.0, copies: int = 20) -> None:
        super().__init__()
        check_count("blocks", blocks)
        check_count("copies", copies)
        self.blocks, self.degrees, self.copies = blocks, degrees, copies

    def draw(self, rows: Rows) -> Draws:
        height, width = rows.x.shape[2:]
        horizontal, limit = rows.uniform(1, 1) < 0.5, math.radians(self.degrees)
        return Draws(
            horizontal=horizontal,
            strips=_draw_segments(rows, torch.where(horizontal[:, 0], height, width), self.blocks),
            blocks=_draw_segments(rows, torch.where(horizontal, width, height), self.blocks, self.blocks),
            angle=rows.uniform(self.blocks, low=-limit, high=limit),
        )

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        height, width = x.shape[2:]
        size, horizontal = max(height, width), draws["horizontal"]
        # Work as if every strip were horizontal, and transpose the rows whose strips are not.
        strip, start, thickness, normal_offset = (v[..., None] for v in _locate_segments(draws["strips"], size))
        _, block_start, _, block_offset = _locate_segments(draws["blocks"], size)
        center = (draws["blocks"][:, :1, :, 1].sum(-1, keepdim=True) - 1) / 2
        axial_offset = (block_start + block_offset - center).gather(1, strip.expand(-1, -1, size))
        angle, half = draws["angle"][..., None].gather(1, strip), (thickness - 1) / 2
        normal_offset, axial_offset = rotate(normal_offset - half, axial_offset, angle.cos(), angle.sin())
        coverage = (half + 1 - normal_offset.abs()).clamp_(0, 1)
        normal_offset, axial_offset = normal_offset.clamp_(-half, half).add_(start + half), axial_offset.add_(center)
        source_y, source_x, coverage = (
            torch.where(horizontal, a, b.mT)[:, :height, :width]
            for a, b in ((normal_offset, axial_offset), (axial_offset, normal_offset), (coverage, coverage))
        )
        return sample(x, source_y, source_x) * coverage[:, None]
