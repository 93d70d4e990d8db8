"""OPS's random chains of simple image operators."""

import math

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.resize_pad import draw_placement
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.sampling import get_positions, rotate, sample
from usmm_lightning.utils.pixels import check_count

# The 31 operators by number; 0 is the identity.
FLIP_Y, FLIP_X, SHIFT_Y, SHIFT_X = 1, 2, 3, 4
ROTATIONS = dict(enumerate((5, -5, 15, -15, 45, -45, 90, -90, 180), start=5))
FIRST_DIVISOR = 14  # divide by 2 to 8
FIRST_RESIZE = 21  # resize and pad at ratio 1.1 to 2.9
OPERATOR_COUNT = 31
MIN_LENGTH, MAX_LENGTH = 2, 4


class OperatorChain(Transform):
    """Applies 2 to 4 of OPS's flips, shifts, rotations, dimmings and resizes, composed into one sampling grid.

    Args:
        copies: The number of copies per image that an attack makes by default.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import OperatorChain
        >>> OperatorChain()(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, copies: int = 20) -> None:
        super().__init__()
        check_count("copies", copies)
        self.copies = copies

    def draw(self, rows: Rows) -> Draws:
        length = MIN_LENGTH + rows.integers(MAX_LENGTH - MIN_LENGTH + 1, 1)
        operator = rows.integers(OPERATOR_COUNT, MAX_LENGTH) * (get_positions(MAX_LENGTH, length) < length)
        return Draws(operator=operator, zoom=rows.uniform(MAX_LENGTH), placement=rows.uniform(2, MAX_LENGTH))

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        operator, sides = draws["operator"][..., None, None], x.shape[2:]
        zoom, placements = draws["zoom"][..., None, None], draws["placement"][..., None, None].unbind(1)
        angle = torch.zeros_like(zoom)
        for number, degrees in ROTATIONS.items():
            angle.masked_fill_(operator == number, math.radians(degrees))
        resized = operator >= FIRST_RESIZE
        divisor = torch.where((operator >= FIRST_DIVISOR) & ~resized, operator - FIRST_DIVISOR + 2, 1)

        # On each axis an operator reads from scale * position + offset, measured from the image's centre.
        axes = []
        for side, placement, flip, shift in zip(sides, placements, (FLIP_Y, FLIP_X), (SHIFT_Y, SHIFT_X), strict=True):
            canvas = (side * (11 + 2 * (operator - FIRST_RESIZE)) // 10).to(x.dtype)
            length, corner = draw_placement(side, canvas, zoom, placement)
            scale = torch.where(resized, canvas / length, 1 - 2 * (operator == flip))
            offset = torch.where(resized, ((canvas - length) / 2 - corner) * side / length, 0)
            axes.append((side, scale, offset, (placement * side).floor() * (operator == shift)))

        point = [
            get_positions(sides[0], x)[:, None] - (sides[0] - 1) / 2,
            get_positions(sides[1], x) - (sides[1] - 1) / 2,
        ]
        margin = x.new_ones(())
        for chain_index in reversed(range(MAX_LENGTH)):
            point = list(rotate(point[0], point[1], angle[:, chain_index].cos(), angle[:, chain_index].sin()))
            for axis, (side, scale, offset, roll) in enumerate(axes):
                moved = point[axis].mul_(scale[:, chain_index]).add_(offset[:, chain_index])
                margin = torch.minimum(margin, moved.abs().neg_().add_(side / 2))
                moved.sub_(roll[:, chain_index])
                point[axis] = moved.sub_((moved / side).add_(0.5).floor_(), alpha=side)
        source_y, source_x = (p.add_((side - 1) / 2).clamp_(0, side - 1) for p, side in zip(point, sides, strict=True))
        return sample(x, source_y, source_x) * (margin.sign_().clamp_(min=0) / divisor.prod(1))[:, None]
