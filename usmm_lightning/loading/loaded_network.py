"""A loaded network, and what its weights record about its input and classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import nn

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class ResizeRecipe:
    """How an image file is resized for evaluation.

    ``mode`` is one of timm's crop modes, or "fit": the largest centre crop, resampled once, as ``usmm fit`` does.
    ``rounds_offset_down`` places the crop as Hugging Face does, and not at the nearest even offset as torchvision does.
    """

    size: Size
    mode: str = "fit"
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    rounds_offset_down: bool = False

    def create_transform(self, border: tuple[float, ...] = (0.485, 0.456, 0.406)) -> Callable[[Image], Image]:
        """Return the resize and the crop of one of timm's modes. ``border`` is the padding's colour, in [0, 1]."""
        from timm.data.transforms_factory import transforms_imagenet_eval  # Slow to import.

        resize, crop, *_ = transforms_imagenet_eval(
            self.size, self.crop_fraction, self.mode, interpolation=self.interpolation, mean=border, normalize=False
        ).transforms
        return lambda image: (self._crop_rounding_down if self.rounds_offset_down else crop)(resize(image))

    def _crop_rounding_down(self, image: Image) -> Image:
        top, left = int((image.height - self.size[0]) / 2), int((image.width - self.size[1]) / 2)
        return image.crop((left, top, left + self.size[1], top + self.size[0]))


@dataclass(frozen=True)
class LoadedNetwork:
    """``options`` are keyword arguments of ``Classifier``. With ``needs_head``, the head is a placeholder."""

    module: nn.Module
    options: dict[str, Any]
    resize: ResizeRecipe | None = None
    class_names: list[str] | None = None
    is_published: bool = False
    channel_count: int | None = None
    user_import: object = None
    needs_head: bool = False
