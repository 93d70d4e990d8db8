"""SIT's random operation on each block of an image."""

import math
from enum import IntEnum

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.sampling import Taps, apply_separable, compute_resize_taps, get_positions, resample
from usmm_lightning.utils.pixels import check_count

Operation = IntEnum("Operation", "SHIFT_Y SHIFT_X FLIP_Y FLIP_X ROTATE_180 SCALE NOISE SHRINK LOW_PASS DROP", start=0)
NOISE_RADIUS = 16 / 255
DROP_PROBABILITY = 0.1


class _Axis:
    """For each position on one axis of each row: its band, and that band's start and length."""

    def __init__(self, edges: Tensor, size: int) -> None:
        position = get_positions(size, edges)
        self.size, self.edges = size, edges
        self.band = (position[:, None] >= edges[:, None, 1:-1]).sum(-1)
        self.start, self.length = edges.gather(1, self.band), edges.diff().gather(1, self.band)
        self.offset = position - self.start

    def compute_source_indices(self, shift: Tensor, flip: Tensor) -> Tensor:
        """Return the source index of each position, for a shift and flip per (band, band of the other axis)."""
        band = self.band[..., None].expand(-1, -1, shift.shape[2])
        offset, length = self.offset[..., None], self.length[..., None]
        shifted = (offset - (shift.gather(1, band) * length).floor()) % length
        return (self.start[..., None] + torch.where(flip.gather(1, band), length - 1 - offset, shifted)).long()

    def compute_shrink_taps(self) -> Taps:
        reduced_length = (self.length * 4 // 5) + 1
        enlargement = compute_resize_taps(self.offset, self.length, reduced_length, self.start, self.size)
        return enlargement.compose(compute_resize_taps(self.offset, reduced_length, self.length, self.start, self.size))

    def compute_low_pass_matrix(self) -> Tensor:
        frequency, length = self.offset[..., None], self.length[..., None]
        weight = (torch.where(frequency == 0, 1, 2) / length).sqrt() * (frequency < length - length * 2 // 5)
        basis = ((self.offset[:, None] + 0.5) * (math.pi * frequency / length)).cos_().mul_(weight)
        basis *= self.band[..., None] == self.band[:, None]
        return basis.mT @ basis


class BlockOperations(Transform):
    """Cuts an image into ``blocks`` x ``blocks`` at random and gives each block one of SIT's ten operations.

    Args:
        blocks: The number of blocks along each axis.
        copies: The number of copies per image that an attack makes by default.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import BlockOperations
        >>> BlockOperations(blocks=2)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, blocks: int = 3, copies: int = 15) -> None:
        super().__init__()
        check_count("blocks", blocks)
        check_count("copies", copies)
        self.blocks, self.copies = blocks, copies

    def _draw_edges(self, rows: Rows, size: int) -> Tensor:
        # A sorted draw without replacement; on a side too short for it, the last bands are empty.
        cuts = rows.uniform(max(size, self.blocks) - 1).topk(self.blocks - 1).indices.sort().values + 1
        ends = torch.ones_like(rows.image)[:, None]
        return torch.cat([torch.zeros_like(ends), cuts.clamp(max=size), ends * size], 1).to(rows.x.dtype)

    def draw(self, rows: Rows) -> Draws:
        channels, height, width = rows.x.shape[1:]
        grid = (self.blocks, self.blocks)
        return Draws(
            y_edges=self._draw_edges(rows, height),
            x_edges=self._draw_edges(rows, width),
            operation=rows.integers(len(Operation), *grid),
            amount=rows.uniform(*grid),
            kept=rows.uniform(channels, *grid) >= DROP_PROBABILITY,
            noise=rows.noise(),
        )

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        height, width = x.shape[2:]
        y_axis, x_axis = _Axis(draws["y_edges"], height), _Axis(draws["x_edges"], width)
        amount = draws["amount"]
        is_selected = {operation: draws["operation"] == operation for operation in Operation}
        y_bands, x_bands = (
            (axis.band[..., None] == get_positions(self.blocks, axis.band)).to(x.dtype) for axis in (y_axis, x_axis)
        )

        def expand_to_pixels(per_block: Tensor) -> Tensor:
            blocks = per_block.to(x.dtype).view(len(x), -1, self.blocks, self.blocks)
            return apply_separable(blocks, y_bands, x_bands)

        flip_y, flip_x = (
            is_selected[op] | is_selected[Operation.ROTATE_180] for op in (Operation.FLIP_Y, Operation.FLIP_X)
        )
        row = y_axis.compute_source_indices(amount * is_selected[Operation.SHIFT_Y], flip_y)
        column = x_axis.compute_source_indices((amount * is_selected[Operation.SHIFT_X]).mT, flip_x.mT).mT
        index = (row * width).gather(2, x_axis.band[:, None].expand(-1, height, -1))
        index += column.gather(1, y_axis.band[..., None].expand(-1, -1, width))
        moved = x.flatten(2).gather(2, index.view(len(x), 1, -1).expand(-1, x.shape[1], -1)).view(x.shape)

        filtered = is_selected[Operation.SHRINK] | is_selected[Operation.LOW_PASS]
        gain = torch.where(is_selected[Operation.SCALE], amount, ~(filtered | is_selected[Operation.NOISE]))[:, None]
        gain = torch.where(
            is_selected[Operation.DROP][:, None], draws["kept"].to(x.dtype) / (1 - DROP_PROBABILITY), gain
        )
        copy = moved * expand_to_pixels(gain)
        for operation, result in (
            (Operation.NOISE, x.add(draws["noise"], alpha=NOISE_RADIUS).clamp(0, 1)),
            (Operation.SHRINK, resample(x, y_axis.compute_shrink_taps(), x_axis.compute_shrink_taps())),
            (
                Operation.LOW_PASS,
                apply_separable(x, y_axis.compute_low_pass_matrix(), x_axis.compute_low_pass_matrix()),
            ),
        ):
            copy.addcmul_(result, expand_to_pixels(is_selected[operation]))
        return copy
