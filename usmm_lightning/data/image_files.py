"""Decoding image files as a viewer displays them."""

import io
import mimetypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from usmm_lightning.data.bands import MAX_16_BIT_LEVEL, check_band_count, decode_bands, get_bit_count
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size

MAX_PIXELS = 50_000_000
MAX_ATTACKED_SIDE = 2048
# Pillow identifies these, but they are not still images.
_NON_IMAGE_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG"}
# Listed although Pillow has no decoder, so that such a file is an error and not an omission.
_UNSUPPORTED_SUFFIXES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".hif", ".jxl", ".nef"}
_PROFILE_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
# The first frame is the whole picture: the others are a camera's previews and depth maps, or an editor's layers.
_COMPOSITE_FORMATS = {"MPO", "PSD"}
_SUBFILE_TYPE_TAG, _REDUCED_RESOLUTION_FLAG = 254, 1
_BORDER_GREY = 0.449  # the mean of timm's padding colour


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
    except (OSError, RuntimeError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}). Convert it to a PNG or JPEG, or remove it."
        ) from error


def _check_frames(image: Image.Image) -> None:
    """Refuse a file whose further frames hold data. A TIFF may mark pages as thumbnails of the first."""
    if not getattr(image, "is_animated", False) or image.format in _COMPOSITE_FORMATS:
        return
    flags = [getattr(frame, "tag_v2", {}).get(_SUBFILE_TYPE_TAG, 0) for frame in ImageSequence.Iterator(image)]
    if not all(flag & _REDUCED_RESOLUTION_FLAG for flag in flags[1:]):
        raise ValueError(f"it has {len(flags)} pages or frames, and only the first would be read")
    image.seek(0)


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


def _decode_8_bit(opened: Image.Image, profile: bytes | None) -> Image.Image:
    image = ImageOps.exif_transpose(opened)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image.info.pop("transparency", None)
    image = _convert_to_srgb(image, profile) if profile else image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def to_tensor(image: Image.Image, size: Size | None = None) -> Tensor:
    """Return pixels in [0, 1], resized and centre-cropped to ``size``, (height, width), if that is given."""
    if size is not None and size != image.size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    levels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
    return round_levels(levels, image)


def get_max_level(image: Image.Image) -> int:
    return MAX_16_BIT_LEVEL if image.mode == "F" else 255


def round_levels(levels: Tensor, image: Image.Image) -> Tensor:
    """Return resampled ``levels`` of ``image`` as pixels in [0, 1] that a file of its depth can hold."""
    max_level = get_max_level(image)
    return (levels.round().clamp_(0, max_level) if levels.is_floating_point() else levels) / max_level


def apply_resize(image: Image.Image, recipe: ResizeRecipe | None) -> Tensor:
    """Return pixels in [0, 1], at the image's own size if ``recipe`` is None."""
    if recipe is None or recipe.mode == "fit":
        return to_tensor(image, recipe.size if recipe else None)
    if image.mode == "RGB":
        return to_tensor(recipe.create_transform()(image))
    return to_tensor(recipe.create_transform((_BORDER_GREY * get_max_level(image) / 255,))(image))


@dataclass(frozen=True)
class DecodedImage:
    """An upright sRGB image, composited on white.

    Attributes:
        planes: One 8-bit image, or else one image per band, because Pillow has no mode for deep colour.
        is_grey: Whether the file has one channel, whatever ``channel_count`` is.
    """

    planes: list[Image.Image]
    channel_count: int
    is_grey: bool
    has_profile: bool

    @property
    def size(self) -> Size:
        return self.planes[0].height, self.planes[0].width

    @property
    def bit_depth(self) -> int:
        return get_max_level(self.planes[0]).bit_length()

    def to_tensor(self, resize: Callable[[Image.Image], Tensor] = to_tensor) -> Tensor:
        """Return pixels in [0, 1], shaped (``channel_count``, H, W). ``resize`` converts each plane."""
        return torch.cat([resize(plane) for plane in self.planes]).expand(self.channel_count, -1, -1).contiguous()


def decode_image(path: Path, channel_count: int = 3, apply_profile: bool = True) -> DecodedImage:
    """Decode ``path`` at its full precision, for a model that takes ``channel_count`` channels."""
    with _open_checked(path) as opened:
        _check_frames(opened)
        has_profile = bool(opened.info.get("icc_profile"))
        profile = opened.info["icc_profile"] if has_profile and apply_profile else None
        if channel_count in (1, 3):
            check_band_count(opened)
        if get_bit_count(opened) > 8 or channel_count not in (1, 3):
            planes = decode_bands(path, opened, channel_count, profile)
            return DecodedImage(planes, channel_count, len(planes) == 1, has_profile)
        image = _decode_8_bit(opened, profile)
        has_grey_palette = opened.mode == "P" and not np.ptp(np.asarray(image), 2).any()
        is_grey = has_grey_palette or Image.getmodebase(opened.mode) == "L"
    return DecodedImage([image.convert("L") if channel_count == 1 else image], channel_count, is_grey, has_profile)


def read_size(path: Path) -> Size:
    """Return the stored (height, width) without decoding the pixels."""
    with _open_checked(path) as image:
        return image.height, image.width


def read_image(path: Path, channel_count: int = 3, recipe: ResizeRecipe | None = None) -> Tensor:
    """Return pixels in [0, 1], shaped (``channel_count``, H, W), resized by ``recipe`` if that is given."""
    return decode_image(path, channel_count).to_tensor(lambda plane: apply_resize(plane, recipe))


def load_images(paths: list[Path], size: Size, channel_count: int = 3) -> Tensor:
    return torch.stack([read_image(path, channel_count, ResizeRecipe(size)) for path in paths])


def encode_png(pixels: Tensor, bit_depth: int) -> bytes:
    """Encode (C, H, W) pixels in [0, 1] with 8 or 16 bits per sample."""
    levels = (pixels * (2**bit_depth - 1)).round().permute(1, 2, 0).squeeze(2).cpu().numpy()
    if bit_depth > 8:
        import imagecodecs  # Pillow cannot write 16-bit colour.

        return bytes(imagecodecs.png_encode(np.ascontiguousarray(levels, np.uint16), level=1))
    Image.fromarray(levels.astype(np.uint8)).save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()
