"""Measuring an owner's preprocessing by running it, and verifying our reconstruction against it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from usmm_lightning.loading.loaded_network import ResizeRecipe, Size

_INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")
_PROBE_SIZE = (512, 640)
_BLOCK_SIDE = 8  # of the test pattern, in output pixels

type ToPixels = Callable[[Image.Image], Any]  # to an (H, W, C) array in [0, 1]


def _measure_resized_size(to_pixels: ToPixels, size: Size) -> Size:
    """The size of the probe before it is cropped, from the slope that a ramp has afterwards."""
    sides = []
    for axis, side in enumerate(size):
        positions = np.indices(_PROBE_SIZE)
        # Dithered along the other axis, over which it is averaged, because 8-bit steps would bias the slope.
        ramp = 255 * positions[axis] / _PROBE_SIZE[axis] + positions[1 - axis] / 37 % 1
        profile = to_pixels(Image.fromarray(ramp.astype(np.uint8))).mean((1 - axis, 2))
        inner = np.arange(side // 8, side - side // 8)
        sides.append(round(1 / max(np.polyfit(inner, profile[inner], 1)[0], 0.1 / side)))
    return sides[0], sides[1]


def _find_recipe(to_pixels: ToPixels, size: Size, channel_count: int) -> ResizeRecipe | None:
    """The closest recipe on a test pattern, unless it is further off than a shift by one pixel."""
    side, resized_width = _measure_resized_size(to_pixels, size)
    # Unlike the probe, it is portrait. After resizing, its crop offset depends on the direction of rounding.
    height = 4 * (max(side, resized_width) // 3) + size[0] % 4 + 3
    shape = (height // _BLOCK_SIDE + 2, side // _BLOCK_SIDE + 2, channel_count)
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8).squeeze()
    image = Image.fromarray(blocks).resize((2 * side, 2 * height), Image.Resampling.NEAREST)
    expected = to_pixels(image)
    if expected.shape != (*size, channel_count):
        return None

    def compute_error(recipe: ResizeRecipe) -> float:
        return float(np.abs(np.atleast_3d(np.asarray(recipe.create_transform()(image))) / 255 - expected).mean())

    crop_fraction = size[0] / (side + 1e-6)  # timm rounds size / crop_fraction down.
    geometries = product(("center", "squash"), (False, True))
    recipes = (ResizeRecipe(size, mode, crop_fraction, rounds_offset_down=down) for mode, down in geometries)
    best = min(recipes, key=compute_error)
    best = min((replace(best, interpolation=name) for name in _INTERPOLATIONS), key=compute_error)
    return best if compute_error(best) <= 0.75 * np.abs(expected[1:, 1:] - expected[:-1, :-1]).mean() else None


def measure_preprocessing(
    preprocess: Callable[[Image.Image], Tensor], name: str, channel_count: int = 3
) -> tuple[dict[str, Any], ResizeRecipe | None]:
    """Return the ``Classifier`` arguments and the resize that reproduce ``preprocess``, which returns (C, H, W).

    Raises:
        ValueError: If none does.
    """

    def run(image: Image.Image) -> Any:
        return preprocess(image.convert("L" if channel_count == 1 else "RGB")).permute(1, 2, 0).double().numpy()

    black, white = (run(Image.new("L", _PROBE_SIZE[::-1], level)) for level in (0, 255))
    size = black.shape[:2]
    black, white = (pixels[size[0] // 2, size[1] // 2] for pixels in (black, white))
    if (white > black).all():
        mean, std = (-black / (white - black)).round(6).tolist(), [float(f"{1 / v:.6g}") for v in white - black]
        if size == _PROBE_SIZE and run(Image.new("L", (40, 24))).shape[:2] == (24, 40):  # It does not resize.
            return {"mean": mean, "std": std}, None
        if recipe := _find_recipe(lambda image: run(image) * std + mean, size, channel_count):
            return {"mean": mean, "std": std, "size": size}, recipe
    raise ValueError(
        f"The preprocessing of {name} is not a resize, a centre crop to one size and a normalisation, so it cannot be "
        "reproduced. Apply it in a module of your own, and load that as FILE.py:CLASS."
    )
