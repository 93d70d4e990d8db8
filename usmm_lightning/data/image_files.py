"""Decoding image files as a viewer displays them."""

import io
import mimetypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops, ImageCms, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from usmm_lightning.loading.loaded_network import ResizeRecipe, Size

MAX_PIXELS = 50_000_000
MAX_ATTACKED_SIDE = 2048
# Pillow identifies these, but they are not still images.
_NON_IMAGE_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG"}
# Listed although Pillow has no decoder, so that such a file is an error and not an omission.
_UNSUPPORTED_SUFFIXES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".hif", ".jxl", ".nef"}
_PROFILE_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


@cache
def get_image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    readable = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NON_IMAGE_FORMATS}
    return readable | _UNSUPPORTED_SUFFIXES


def is_image_file(path: Path) -> bool:
    """By suffix, or by content if the suffix has no known media type."""
    if path.suffix.lower() in get_image_suffixes():
        return True
    if media_type := mimetypes.guess_type(path)[0]:
        return media_type.startswith("image/")
    if not path.is_file():
        return False
    try:
        with Image.open(path) as image:
            return image.format not in _NON_IMAGE_FORMATS
    except (UnidentifiedImageError, ValueError):
        return False


@contextmanager
def _open_checked(path: Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Resize it first.") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}). Convert it to an 8-bit PNG or JPEG, or remove it."
        ) from error


def _get_max_level(image: Image.Image) -> int:
    """The value of white in an image with more than 8 bits per sample."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PPM", "PNG")):
        raise ValueError("its samples are floating-point, signed or 32-bit, so their range is unknown")
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    return int(2 ** (image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] if is_tiff else 16) - 1)  # type: ignore[attr-defined]


def _convert_to_srgb(image: Image.Image, profile_bytes: bytes) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    # Viewers ignore a profile of another colour space.
    if _PROFILE_MODES.get(profile.profile.xcolor_space.strip()) != mode:
        return image.convert("RGB")
    converted = ImageCms.profileToProfile(
        image.convert(mode), profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert converted is not None
    # The variants of sRGB differ from one another only by rounding, which must not change the file's pixels.
    original = image.convert("RGB")
    return converted if np.asarray(ImageChops.difference(converted, original)).max() > 1 else original


def open_image(path: Path, apply_profile: bool = True) -> Image.Image:
    """Upright 8-bit sRGB, composited on white. Without ``apply_profile``, an ICC profile stays in ``info``."""
    with _open_checked(path) as opened:
        image, profile = ImageOps.exif_transpose(opened), opened.info.get("icc_profile")
        if image.mode.startswith(("I", "F")):  # convert() would clip these values, not scale them.
            image = Image.fromarray((np.asarray(image) * (255 / _get_max_level(opened))).round().astype(np.uint8))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image.info.pop("transparency", None)
        image = _convert_to_srgb(image, profile) if profile and apply_profile else image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info["icc_profile"] = None if apply_profile else profile
    return image


def to_tensor(image: Image.Image, size: Size | None = None) -> Tensor:
    """Pixels in [0, 1], resized and centre-cropped to ``size``, (height, width), if that is given."""
    if size is not None and size != image.size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def apply_resize(image: Image.Image, recipe: ResizeRecipe | None) -> Tensor:
    """Pixels in [0, 1], at the image's own size if ``recipe`` is None."""
    if recipe is None or recipe.mode == "fit":
        return to_tensor(image, recipe.size if recipe else None)
    return to_tensor(recipe.create_transform()(image))


def load_images(paths: list[Path], size: Size) -> Tensor:
    return torch.stack([to_tensor(open_image(path), size) for path in paths])
