"""The images that surrogates are fitted on, stored as integers."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from usmm_lightning.utils.hashing import compute_hash

# 16-bit levels are stored with an offset, because most operators do not support uint16.
SHALLOW_DTYPE, DEEP_DTYPE = torch.uint8, torch.int16
# Data that spans at most this part of [0, 1], as 14-bit samples in 16-bit files do, is normalised by its own range.
MAX_NARROW_SPAN = 0.25


def to_levels(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantise pixels in [0, 1] to the whole range of the integer ``dtype``."""
    info = torch.iinfo(dtype)
    return x.mul(info.max - info.min).round_().add_(info.min).clamp_(info.min, info.max).to(dtype).contiguous()


def from_levels(levels: Tensor) -> Tensor:
    info = torch.iinfo(levels.dtype)
    return levels.float().sub_(info.min).div_(info.max - info.min)


@dataclass(frozen=True)
class FittingData:
    """Images of one size, shaped (N, C, H, W) and quantised by ``to_levels``, and their class indices."""

    images: Tensor
    labels: Tensor
    class_count: int

    @cached_property
    def content_hash(self) -> str:
        return compute_hash([self.images, self.labels], self.class_count)

    @cached_property
    def _bounds(self) -> list[float]:
        return from_levels(torch.stack(self.images.aminmax())).tolist()

    def scale_statistics[T: (float, Tensor)](self, mean: T, std: T) -> tuple[T, T]:
        """Adapt a normalisation for photographs to narrow data, whose contrast half precision would otherwise erase."""
        low, high = self._bounds
        return (low + (high - low) * mean, (high - low) * std) if 0 < high - low <= MAX_NARROW_SPAN else (mean, std)
