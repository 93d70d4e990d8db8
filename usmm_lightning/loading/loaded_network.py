"""A loaded network, and what its weights record about its input and classes."""

from dataclasses import dataclass
from typing import Any

from torch import nn

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class ResizeRecipe:
    """How an image file is resized for evaluation.

    ``mode`` is one of timm's crop modes, or "fit": the largest centre crop, resampled once, as ``usmm fit`` does.
    """

    size: Size
    mode: str = "fit"
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"

    @staticmethod
    def from_sides(size: Size, resized_side: int, mode: str, interpolation: str) -> "ResizeRecipe":
        """Resize to ``resized_side``, then centre-crop to ``size``."""
        # timm rounds size / crop_fraction down, so the fraction must not round up.
        return ResizeRecipe(size, mode, size[0] / (resized_side + 1e-6), interpolation)


@dataclass(frozen=True)
class LoadedNetwork:
    """``options`` are keyword arguments of ``Classifier``."""

    module: nn.Module
    options: dict[str, Any]
    resize: ResizeRecipe | None = None
    class_names: list[str] | None = None
    is_published: bool = False
