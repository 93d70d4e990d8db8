"""DIM's random resize and pad."""

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.sampling import compute_resize_taps, get_positions, resample


def draw_placement(side: int, canvas: Tensor, zoom: Tensor, placement: Tensor) -> tuple[Tensor, Tensor]:
    """From two uniform draws, a length in [side, canvas) and an offset at which it fits the canvas."""
    length = side + (zoom * (canvas - side)).floor()
    return length, (placement * (canvas - length + 1)).floor()


class ResizePad(Transform):
    """With probability ``probability``: enlarge, place on a black canvas ``ratio`` times the size, and shrink back.

    Args:
        ratio: The side of the canvas, as a multiple of the image's.
        probability: The probability that a copy is transformed.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import ResizePad
        >>> ResizePad(ratio=1.5)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, ratio: float = 1.1, probability: float = 0.7) -> None:
        super().__init__()
        if ratio < 1 or not 0 <= probability <= 1:
            raise ValueError(f"ratio must be at least 1 and probability in [0, 1], got {ratio} and {probability}.")
        self.ratio, self.probability = ratio, probability

    def draw(self, rows: Rows) -> Draws:
        zoom, draws = rows.uniform(1), Draws(applied=rows.uniform(1, 1, 1) < self.probability)
        for axis, side in zip(("y", "x"), rows.x.shape[2:], strict=True):
            canvas = torch.full_like(zoom, int(side * self.ratio))
            draws[f"{axis}_length"], draws[f"{axis}_offset"] = draw_placement(side, canvas, zoom, rows.uniform(1))
        return draws

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        taps, applied = [], draws["applied"][..., 0, 0]
        for axis, side in zip(("y", "x"), x.shape[2:], strict=True):
            size = int(side * self.ratio)
            # A row that is left alone is resized to its own size, twice.
            canvas, length = (torch.where(applied, value, side) for value in (size, draws[f"{axis}_length"]))
            placement = compute_resize_taps(
                get_positions(size, x) - draws[f"{axis}_offset"] * applied, side, length, 0, side
            )
            taps.append(placement.compose(compute_resize_taps(get_positions(side, x), canvas, side, 0, size)))
        return resample(x, *taps)
