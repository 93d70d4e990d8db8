"""Choosing the size at which a command attacks its images."""

import math
from collections import Counter
from dataclasses import replace
from statistics import median

from usmm_lightning.data.listing import Record
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size
from usmm_lightning.models.loaded_model import LoadedModel

MAX_NATIVE_SIDE = 512


def get_reference_resize(models: list[LoadedModel]) -> ResizeRecipe | None:
    """That of the model with the largest input, so that no model receives upsampled images."""
    recipes = [model.resize for model in models if model.resize]
    return max(recipes, key=lambda recipe: math.prod(recipe.size), default=None)


def get_common_size(sizes: list[Size]) -> Size | None:
    """The size of more than half of the images, if there is one."""
    size, count = Counter(sizes).most_common(1)[0]
    return size if count > len(sizes) / 2 else None


def choose_resize(
    records: list[Record],
    sizes: list[Size],
    side: int | None,
    victims: list[LoadedModel],
    surrogates: list[LoadedModel],
) -> ResizeRecipe:
    """The victims' own evaluation resize, at ``side`` if that is given.

    Images that are already no larger than its result keep their size, because the budget refers to their pixels.
    """
    reference, common_size = get_reference_resize(victims), get_common_size(sizes)
    if side:
        reference = replace(reference, size=(side, side)) if reference else ResizeRecipe((side, side))
    if reference:
        is_prepared = common_size and common_size[0] <= reference.size[0] and common_size[1] <= reference.size[1]
        if common_size and is_prepared and reference.mode != "fit":
            return ResizeRecipe(reference.size if side else common_size)
        return reference
    if common_size and max(common_size) <= MAX_NATIVE_SIDE:
        return ResizeRecipe(common_size)
    surrogate_size = next((model.resize.size for model in surrogates if model.resize), None)
    if surrogate_size and min(surrogate_size) <= median(map(min, sizes)):
        return ResizeRecipe(surrogate_size)
    index = next((index for index, size in enumerate(sizes) if size != sizes[0]), 0)
    raise ValueError(
        f"The images have no common size of up to {MAX_NATIVE_SIDE} pixels a side ({records[index].path} is "
        f"{sizes[index][1]} x {sizes[index][0]}), and no victim records its input size. Pass --size."
    )
