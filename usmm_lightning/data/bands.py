"""Decoding the samples that Pillow would lose: more than 8 bits, or bands other than grey, RGB and alpha."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLESPERPIXEL

MAX_16_BIT_LEVEL = 2**16 - 1
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_PLANAR = 2  # TIFF's code for one band after another


def _get_tag(image: Image.Image, tag: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def get_bit_count(image: Any) -> int:
    """Return the bits per sample of an opened file that is not yet loaded. Its mode may have fewer."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PPM", "PNG")):
        raise ValueError("its samples are floating-point, signed or 32-bit, so their range is unknown")
    is_deep = image.mode.startswith("I") or (image.format == "PNG" and ";16" in image.tile[0].args)
    return int(_get_tag(image, BITSPERSAMPLE, [16 if is_deep else 8])[0])


def check_band_count(image: Image.Image) -> None:
    """Refuse a TIFF with further bands, such as near infrared, which Pillow silently drops."""
    if (band_count := _get_tag(image, SAMPLESPERPIXEL, 1)) > len(set(image.getbands()) - {"X"}):
        raise ValueError(f"it has {band_count} bands, and the models take grey or RGB images")


def _read_samples(path: Path, image: Image.Image) -> tuple[NDArray[Any], int]:
    """Return the samples, shaped (H, W, bands), and the EXIF orientation that is still to be applied."""
    if image.mode.startswith("I") and _get_tag(image, SAMPLESPERPIXEL, 1) == 1:
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image))), 1
    if image.format not in ("PNG", "TIFF") or image.mode in ("CMYK", "LAB"):
        raise ValueError(f"its {image.mode} samples cannot be read as separate bands")
    import imagecodecs  # Slow to import.

    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    samples = np.atleast_3d(decode(path.read_bytes()))
    if _get_tag(image, PLANAR_CONFIGURATION, 1) == _PLANAR:
        samples = np.moveaxis(samples, 0, -1)
    return samples, image.getexif().get(ExifTags.Base.Orientation, 1)


def _convert_to_srgb(colours: NDArray[Any], profile: bytes) -> NDArray[Any]:
    import imagecodecs

    colour_space, band_count = profile[16:20].strip().decode().lower(), colours.shape[2]
    if colour_space != ("gray" if band_count == 1 else "rgb"):  # Viewers ignore such a profile.
        return colours
    samples = np.ascontiguousarray(colours[..., 0] if band_count == 1 else colours).round().astype(np.uint16)
    options: dict[str, Any] = {"colorspace": colour_space, "outcolorspace": "rgb", "planar": False}
    converted = imagecodecs.cms_transform(samples, profile, imagecodecs.cms_profile("srgb"), **options)
    converted = converted[..., :band_count].astype(np.float32)
    # The variants of sRGB differ by less than an 8-bit level, which must not change the file's pixels.
    return converted if np.abs(converted - colours).max() > MAX_16_BIT_LEVEL / 255 else colours


def _convert_bands(levels: NDArray[Any], channel_count: int, profile: bytes | None) -> NDArray[Any]:
    """Return the grey or RGB levels that a viewer shows on white."""
    has_alpha = levels.shape[2] in (2, 4)
    colours = levels[..., :-1] if has_alpha else levels
    if profile:
        colours = _convert_to_srgb(colours, profile)
    if has_alpha:
        colours = MAX_16_BIT_LEVEL + (colours - MAX_16_BIT_LEVEL) * (levels[..., -1:] / MAX_16_BIT_LEVEL)
    return np.atleast_3d(colours @ LUMA_WEIGHTS) if colours.shape[2] > channel_count else colours


def decode_bands(path: Path, image: Image.Image, channel_count: int, profile: bytes | None) -> list[Image.Image]:
    """Return an upright plane for each band: of mode L at 8 bits, and otherwise of mode F, with 16-bit levels.

    For a ``channel_count`` of 1 or 3 the bands are grey or RGB. Any other must be the file's own number of bands.
    """
    bit_count = get_bit_count(image)
    samples, orientation = _read_samples(path, image)
    if bit_count > 8:
        samples = samples * np.float32(MAX_16_BIT_LEVEL / (2**bit_count - 1))
    if channel_count in (1, 3):
        samples = _convert_bands(samples, channel_count, profile).astype(np.float32)
    elif samples.shape[2] != channel_count:
        raise ValueError(f"it has {samples.shape[2]} band(s), and the models take {channel_count} channels")
    planes = [Image.fromarray(band) for band in np.moveaxis(samples, -1, 0)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return [ImageOps.exif_transpose(plane) for plane in planes]
