"""Pairing saved examples with their clean images, and reproducing the preprocessing between the two."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from usmm_lightning.data.image_files import (
    apply_resize,
    decode_image,
    get_max_level,
    read_image,
    round_levels,
    to_tensor,
)
from usmm_lightning.data.listing import Listing, NameIndex, Record, list_image_names
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size

Resizer = Callable[[Image.Image, Size], Tensor]

# Above this change to a pixel, a resized clean image is misaligned with its example, not perturbed.
MAX_ALIGNED_CHANGE = 64 / 255
_SAMPLE_COUNT = 8
_INTERPOLATIONS = ("bicubic", "bilinear", "lanczos", "box", "hamming", "nearest")


@dataclass(frozen=True)
class Pair:
    clean: Record
    example: Record


def match_examples(listing: Listing, directory: Path) -> list[Pair]:
    records = {record.name: record for record in listing.records}
    index = NameIndex(listing.directory, list(records))
    pairs: dict[str, Pair] = {}
    for name in list_image_names(directory):
        clean = records[index.find(name, str(directory))]
        if clean.name in pairs:
            raise ValueError(
                f"{name} and {pairs[clean.name].example.name} are both examples of {clean.name}. Remove one."
            )
        pairs[clean.name] = Pair(clean, replace(clean, path=directory / name, name=name))
    return list(pairs.values())


def resize_by_recipe(recipe: ResizeRecipe, image: Image.Image, size: Size) -> Tensor:
    return apply_resize(image, replace(recipe, size=size))


def _resize_without_antialiasing(mode: str, image: Image.Image, size: Size) -> Tensor:
    """As OpenCV and ``F.interpolate`` do."""
    pixels: Tensor = F.interpolate(to_tensor(image)[None], size, mode=mode)[0]
    return round_levels(pixels * get_max_level(image), image)


def _list_resizers(victim_recipes: list[ResizeRecipe]) -> list[Resizer]:
    geometries = [("squash", 1.0), ("center", 1.0), ("center", 0.875), ("squash", 0.875)]
    recipes = [ResizeRecipe((1, 1), *geometry, name) for geometry in geometries for name in _INTERPOLATIONS]
    resizers: list[Resizer] = [partial(resize_by_recipe, recipe) for recipe in (*victim_recipes, *recipes)]
    return [
        to_tensor,
        *resizers,
        *(partial(_resize_without_antialiasing, mode) for mode in ("bilinear", "bicubic", "nearest")),
    ]


def _load_closest(pair: Pair, resize: Resizer | None, channel_count: int) -> tuple[Tensor, Tensor]:
    """The clean pixels, and their difference from the example. Other tools usually ignore ICC profiles."""
    example = read_image(pair.example.path, channel_count)
    size = example.shape[1], example.shape[2]
    images = [decode_image(pair.clean.path, channel_count)]
    if images[0].has_profile:
        images.append(decode_image(pair.clean.path, channel_count, apply_profile=False))
    candidates = [image.to_tensor(lambda plane: (resize or to_tensor)(plane, size)) for image in images]
    clean = min(candidates, key=lambda pixels: float((pixels - example).square().sum()))
    return clean, example - clean


def infer_resizer(resized_pairs: list[Pair], victim_recipes: list[ResizeRecipe], channel_count: int) -> Resizer:
    """The standard resize that brings the clean images closest to their examples."""
    sample = resized_pairs[:: max(1, len(resized_pairs) // _SAMPLE_COUNT)]
    resizer = min(
        _list_resizers(victim_recipes),
        key=lambda resizer: sum(
            float(_load_closest(pair, resizer, channel_count)[1].square().mean()) for pair in sample
        ),
    )
    for pair in resized_pairs:
        if _load_closest(pair, resizer, channel_count)[1].abs().max() > MAX_ALIGNED_CHANGE:
            raise ValueError(
                f"{pair.example.path} has another size than {pair.clean.path}, and no standard resize aligns them. "
                "Pass as --data the clean images as they were attacked."
            )
    return resizer


def load_clean_image(pair: Pair, resize: Resizer | None, channel_count: int) -> Tensor:
    return _load_closest(pair, resize, channel_count)[0]
