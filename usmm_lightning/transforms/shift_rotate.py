"""The warp behind ``StrongTransfer``."""

import math

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.sampling import get_positions, rotate, sample
from usmm_lightning.utils.pixels import check_count

SHIFT_RANGE = 0.2, 0.8
MAX_ZOOM = 2
# The large defaults distort a small image so much that the attack transfers less.
MAX_SMALL_SIDE = 64
SMALL_DEFAULTS, LARGE_DEFAULTS = (0.0, 8.0, 0.1), (0.5, 24.0, 0.25)  # shift_chance, degrees, zoom


def is_small_image(x: Tensor) -> bool:
    """Return whether the batch ``x`` gets the defaults that were chosen on 32 x 32 images."""
    return min(x.shape[2:]) <= MAX_SMALL_SIDE


class ShiftRotate(Transform):
    """Shifts each axis cyclically, rotates and scales each resulting block, and mirrors half of the copies.

    A setting of None selects a default by image size.

    Args:
        shift_chance: The probability that an axis is shifted.
        degrees: The bound of each block's rotation about the image's centre.
        copies: The number of copies per image that an attack makes by default.
        zoom: The bound of the natural logarithm of each block's scale.
        reflect: Whether positions outside the image are filled by reflection. Otherwise they are black.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import ShiftRotate
        >>> ShiftRotate(degrees=15)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(
        self,
        shift_chance: float | None = None,
        degrees: float | None = None,
        copies: int = 3,
        zoom: float | None = 0.0,
        reflect: bool = False,
    ) -> None:
        super().__init__()
        check_count("copies", copies)
        for name, value, limit in (("shift_chance", shift_chance, 1), ("zoom", zoom, MAX_ZOOM)):
            if value is not None and not 0 <= value <= limit:
                raise ValueError(f"{name} must lie in [0, {limit}], got {value}.")
        self.shift_chance, self.degrees, self.copies = shift_chance, degrees, copies
        self.zoom, self.reflect = zoom, reflect

    def draw(self, rows: Rows) -> Draws:
        defaults = SMALL_DEFAULTS if is_small_image(rows.x) else LARGE_DEFAULTS
        settings = zip((self.shift_chance, self.degrees, self.zoom), defaults, strict=True)
        probability, degrees, zoom = (default if value is None else value for value, default in settings)
        return Draws(
            shift=rows.uniform(2, low=SHIFT_RANGE[0], high=SHIFT_RANGE[1]) * (rows.uniform(2) < probability),
            angle=rows.uniform(2, 2, low=-math.radians(degrees), high=math.radians(degrees)),
            mirror=rows.uniform(1) < 0.5,
            scale=rows.uniform(2, 2, low=-zoom, high=zoom).exp(),
        )

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        height, width = x.shape[2:]
        offsets, wrapped = [], []
        for side, shift in zip((height, width), draws["shift"].unbind(1), strict=True):
            position = get_positions(side, x) + (shift[:, None] * side).floor()
            wrapped.append(position >= side)
            offsets.append(position % side - (side - 1) / 2)
        per_block = torch.stack([draws["angle"].cos(), draws["angle"].sin()]) / draws["scale"]
        per_line = torch.where(wrapped[0][..., None], per_block[:, :, 1:], per_block[:, :, :1])
        cos, sin = torch.where(wrapped[1][:, None], per_line[..., 1:], per_line[..., :1])
        source_x = torch.where(draws["mirror"], -offsets[1], offsets[1])
        source_y, source_x = rotate(offsets[0][..., None], source_x[:, None], cos, sin)
        return sample(x, source_y.add_((height - 1) / 2), source_x.add_((width - 1) / 2), self.reflect)
