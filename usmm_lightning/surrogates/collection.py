"""A bounded sample of a loader's distinct labelled images, in a canonical order."""

import hashlib
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from tqdm.auto import tqdm

from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loaders import create_repeatable_loader
from usmm_lightning.data.reservoir import Reservoir
from usmm_lightning.models.resize import resize
from usmm_lightning.surrogates.fitting_data import DEEP_DTYPE, SHALLOW_DTYPE, FittingData, from_levels, to_levels
from usmm_lightning.utils.pixels import check_count
from usmm_lightning.utils.randomness import seed_global_generators

MIN_IMAGES = 32
MAX_IMAGES = 20_000
MAX_SIDE = 224
MAX_PIXELS = 4_000 * MAX_SIDE**2
# A stream may be sorted by class, so it is read up to this many times beyond what is kept.
STREAM_SCAN_FACTOR = 10
# A stream without a length is taken to repeat after this many duplicates in a row, plus this many per distinct image.
MIN_REPEAT_COUNT, REPEATS_PER_IMAGE = 1024, 4


def resize_images(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x if x.shape[2:] == size else resize(x, size)


def scale_size(size: tuple[int, ...], max_side: int) -> tuple[int, int]:
    """Return ``size`` reduced to an area of at most ``max_side`` squared, with the same aspect ratio."""
    scale = min(1.0, max_side / statistics.geometric_mean(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _reject_unlabelled(x: Tensor) -> NoReturn:
    raise ValueError(
        "Surrogates are fitted on labelled images, but the loader's batches have no labels. Use a loader of "
        "(images, labels), or name the labels with label_key=."
    )


def _quantize_batch(images: ImageBatch) -> ImageBatch:
    """Reduce the images to ``MAX_SIDE``, store them in 8 bits if they have no more, and hash each one as its id."""
    scaled = images.x * 255
    is_shallow = scaled.sub_(scaled.round()).abs_().amax((1, 2, 3)) < 0.5 / 257  # Half of a 16-bit level.
    x = resize_images(images.x, scale_size(images.x.shape[2:], MAX_SIDE))
    levels = shallow = to_levels(x, SHALLOW_DTYPE)
    if not is_shallow.all():
        levels = to_levels(torch.where(is_shallow.view(-1, 1, 1, 1), from_levels(shallow), x), DEEP_DTYPE)
    digests = (hashlib.sha256((shallow if flag else levels)[row].numpy()) for row, flag in enumerate(is_shallow))
    ids = torch.tensor([int(digest.hexdigest()[:15], 16) for digest in digests], dtype=torch.long)
    return ImageBatch(levels, images.classes.clone(), labelled=True, ids=ids)


def _iterate_batches(loader: Iterable[Any], adapter: BatchAdapter) -> Iterator[ImageBatch]:
    for batch in loader:
        for fields in adapter.reader.find_fields(batch):
            yield _quantize_batch(adapter.read(fields, slice(None), _reject_unlabelled).to("cpu"))


def _get_image_cost(images: ImageBatch) -> int:
    """Return one image's share of ``MAX_PIXELS``. The lower bound enforces ``MAX_IMAGES``."""
    return max(images.x.shape[2:].numel(), MAX_PIXELS // MAX_IMAGES)


def _mark_new_images(images: ImageBatch, seen: set[tuple[int, int]]) -> Tensor:
    """Add the images to ``seen``, and return a mask of those that were not in it."""
    is_new = []
    for key in zip(images.get_ids().tolist(), images.classes.tolist(), strict=True):
        is_new.append(key not in seen)
        seen.add(key)
    return torch.tensor(is_new, dtype=torch.bool)


def _read_sample(loader: Iterable[Any], adapter: BatchAdapter, progress: bool) -> tuple[Reservoir, int]:
    """Return the sample, and the number of labelled images. Copies count only in a loader that ends."""
    loader, is_uniform = create_repeatable_loader(loader)
    reservoir, is_finite = Reservoir(MAX_PIXELS, _get_image_cost, is_stratified=True), sized_len(loader) is not None
    remaining_cost = MAX_PIXELS if is_uniform else MAX_PIXELS * STREAM_SCAN_FACTOR
    seen: set[tuple[int, int]] = set()
    image_count = repeat_count = 0
    with tqdm(desc="Reading surrogate data", unit="image", leave=False, disable=None if progress else True) as bar:
        for batch in _iterate_batches(loader, adapter):
            images = batch[: remaining_cost // _get_image_cost(batch)]
            images = images[images.classes >= 0]  # Without ignored labels, such as -100.
            reservoir.add(images[is_new := _mark_new_images(images, seen)])
            bar.update(len(batch))
            image_count += len(images)
            repeat_count = 0 if is_new.any() else repeat_count + len(images)
            remaining_cost -= len(batch) * _get_image_cost(batch)
            is_repeating = repeat_count > MIN_REPEAT_COUNT + REPEATS_PER_IMAGE * len(seen)
            if remaining_cost < 0 or (is_repeating and not (is_finite or is_uniform)):
                return reservoir, len(seen)
    return reservoir, image_count


def _resolve_class_count(labels: list[int], image_count: int, class_count: int | None) -> int:
    """Check that the data is enough to fit on, and return the number of outputs."""
    if image_count < MIN_IMAGES:
        raise ValueError(
            f"Too few images to fit surrogates: the loader has {image_count} labelled images, and at least "
            f"{MIN_IMAGES} are required. Use a larger loader, such as the training data, or pass trained surrogates."
        )
    present = set(labels)
    if len(present) < 2:
        raise ValueError(
            f"Surrogates need at least two classes, but the {len(labels)} images read have only one class, "
            f"{labels[0]}. Use a loader that covers every class, and shuffle it if it is a long stream."
        )
    class_count = class_count or max(present) + 1
    if max(present) >= class_count:
        raise ValueError(f"Label {max(present)} is out of range for class_count={class_count}. Correct either one.")
    if len(present) < class_count:
        warnings.warn(
            f"The {len(labels)} images read cover {len(present)} of {class_count} classes, so the surrogates cannot "
            "learn the others. Use a loader that covers every class, and shuffle it if it is a long stream.",
            stacklevel=2,
        )
    return class_count


def _stack_images(images: list[Tensor]) -> Tensor:
    """Stack images at their most common size and greatest depth. Grey images are repeated to match the others."""
    sizes = Counter(image.shape[1:] for image in images)
    height, width = max(sizes, key=lambda size: (sizes[size], size))
    channel_counts = {len(image) for image in images}
    if len(channel_counts - {1}) > 1:
        raise ValueError(f"The loader's images have {sorted(channel_counts)} channels. Convert them to one format.")
    dtype = DEEP_DTYPE if any(image.dtype == DEEP_DTYPE for image in images) else SHALLOW_DTYPE

    def convert(image: Tensor) -> Tensor:
        if image.shape[1:] != (height, width) or image.dtype != dtype:
            image = to_levels(resize_images(from_levels(image[None]), (height, width)), dtype)[0]
        return image.expand(max(channel_counts), -1, -1)

    return torch.stack([convert(image) for image in images])


def collect_data(loader: Iterable[Any], adapter: BatchAdapter, class_count: int | None, progress: bool) -> FittingData:
    """Read ``loader`` once, under fixed seeds, so that random augmentation gives the same images in every run."""
    check_count("class_count", class_count, minimum=2)
    with seed_global_generators(0, torch.device("cuda" if torch.cuda.is_initialized() else "cpu")):
        reservoir, image_count = _read_sample(loader, adapter, progress)
    rows = reservoir.list_rows()
    labels = [int(batch.classes[row]) for batch, row in rows]
    class_count = _resolve_class_count(labels, image_count, class_count)
    return FittingData(_stack_images([batch.x[row] for batch, row in rows]), torch.tensor(labels), class_count)
