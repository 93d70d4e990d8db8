"""A bounded sample of a loader's labelled images, in a canonical order."""

import hashlib
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm

from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loaders import create_repeatable_loader
from usmm_lightning.data.reservoir import Reservoir
from usmm_lightning.models.resize import resize
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.pixels import check_count
from usmm_lightning.utils.randomness import seed_global_generators

MIN_IMAGES = 32
MAX_IMAGES = 20_000
MAX_SIDE = 224
MAX_PIXELS = 4_000 * MAX_SIDE**2
# A stream may be sorted by class, so it is read up to this many times beyond what is kept.
STREAM_SCAN_FACTOR = 10


@dataclass(frozen=True)
class FittingData:
    """8-bit images of one size, shaped (N, C, H, W), and their class indices."""

    images: Tensor
    labels: Tensor
    class_count: int

    @cached_property
    def content_hash(self) -> str:
        return compute_hash([self.images, self.labels], self.class_count)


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


def _iterate_batches(loader: Iterable[Any], adapter: BatchAdapter) -> Iterator[ImageBatch]:
    """Yield 8-bit images on the CPU, reduced to ``MAX_SIDE``, with a hash of their pixels as ids."""
    for batch in loader:
        for fields in adapter.reader.find_fields(batch):
            images = adapter.read(fields, slice(None), _reject_unlabelled).to("cpu")
            x = resize_images(images.x, scale_size(images.x.shape[2:], MAX_SIDE))
            x = x.mul(255).round_().clamp_(0, 255).byte().contiguous()
            ids = [int(hashlib.sha256(image.data).hexdigest()[:15], 16) for image in x.numpy()]
            yield ImageBatch(x, images.classes.clone(), labelled=True, ids=torch.tensor(ids, dtype=torch.long))


def _get_image_cost(images: ImageBatch) -> int:
    """Return one image's share of ``MAX_PIXELS``. The lower bound enforces ``MAX_IMAGES``."""
    return max(images.x.shape[2:].numel(), MAX_PIXELS // MAX_IMAGES)


def _read_sample(loader: Iterable[Any], adapter: BatchAdapter, progress: bool) -> list[tuple[ImageBatch, int]]:
    loader, is_uniform = create_repeatable_loader(loader)
    reservoir = Reservoir(MAX_PIXELS, _get_image_cost, is_stratified=True)
    remaining_cost = MAX_PIXELS if is_uniform else MAX_PIXELS * STREAM_SCAN_FACTOR
    with tqdm(desc="Reading surrogate data", unit="image", leave=False, disable=None if progress else True) as bar:
        for batch in _iterate_batches(loader, adapter):
            images = batch[: remaining_cost // _get_image_cost(batch)]
            reservoir.add(images[images.classes >= 0])  # Without ignored labels, such as -100.
            bar.update(len(images))
            if (remaining_cost := remaining_cost - len(batch) * _get_image_cost(batch)) < 0:
                break
    return reservoir.list_rows()


def _resolve_class_count(labels: list[int], class_count: int | None) -> int:
    """Check that ``labels`` are enough to fit on, and return the number of outputs."""
    if len(labels) < MIN_IMAGES:
        raise ValueError(
            f"Too few images to fit surrogates: the loader has {len(labels)} labelled images, and at least "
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
    """Stack 8-bit images at their most common size. One-channel images are repeated to match the others."""
    sizes = Counter(image.shape[1:] for image in images)
    height, width = max(sizes, key=lambda size: (sizes[size], size))
    channel_counts = {len(image) for image in images}
    if len(channel_counts - {1}) > 1:
        raise ValueError(f"The loader's images have {sorted(channel_counts)} channels. Convert them to one format.")
    resized = (resize_images(image[None], (height, width)) for image in images)
    return torch.cat([image.expand(-1, max(channel_counts), -1, -1) for image in resized])


def collect_data(loader: Iterable[Any], adapter: BatchAdapter, class_count: int | None, progress: bool) -> FittingData:
    """Read ``loader`` once, under fixed seeds, so that random augmentation gives the same images in every run."""
    check_count("class_count", class_count, minimum=2)
    with seed_global_generators(0, torch.device("cuda" if torch.cuda.is_initialized() else "cpu")):
        rows = _read_sample(loader, adapter, progress)
    labels = [int(batch.classes[row]) for batch, row in rows]
    class_count = _resolve_class_count(labels, class_count)
    return FittingData(_stack_images([batch.x[row] for batch, row in rows]), torch.tensor(labels), class_count)
