"""Keeping a bounded pool of clean images of several classes, whatever order a loader has."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loaders import create_subset_loader, get_readable_indices
from usmm_lightning.utils.labels import to_classes
from usmm_lightning.utils.pixels import to_pixels
from usmm_lightning.utils.randomness import seed_global_generators

MAX_POOL_IMAGES, MAX_POOL_BYTES = 64, 2**28
STREAM_IMAGES_PER_CLASS = 4
MAX_SCANNED_IMAGES = 4096

SINGLE_CLASS_MESSAGE = (
    "Mixing needs images of a second class, and the data has shown only one. Add another class, pass "
    "partners=(images, labels), or choose an attack that does not mix, such as MIFGSM or USM."
)


def _create_random_loader(loader: Any, seed: int) -> Iterable[Any]:
    readable = get_readable_indices(loader)
    order = torch.randperm(len(readable), generator=torch.Generator().manual_seed(seed))[:MAX_SCANNED_IMAGES]
    indices = [readable[index] for index in order.tolist()]
    return create_subset_loader(loader, indices, MAX_POOL_IMAGES, 1) if indices else ()


class PartnerSampler:
    """A random sample of the data set where that can be indexed, and otherwise the first images of each class."""

    def __init__(self) -> None:
        self._images: list[Tensor] = []
        self._labels: list[int] = []
        self._stacked: ImageBatch | None = None
        self._sampled, self._labelled = False, True

    @property
    def empty(self) -> bool:
        return not self._images

    @property
    def ready(self) -> bool:
        return len(set(self._labels)) > 1

    @property
    def complete(self) -> bool:
        """Whether the loader's own batches have nothing to add."""
        return self.ready and (self._sampled or self._full)

    @property
    def _full(self) -> bool:
        return len(self._images) >= MAX_POOL_IMAGES or sum(image.nbytes for image in self._images) >= MAX_POOL_BYTES

    def sample(self, loader: Any, read: Callable[[Any], ImageBatch], seed: int, device: torch.device) -> None:
        """Fill the pool from ``loader``'s data set, if that can be indexed. ``read`` validates a collated batch."""
        with seed_global_generators(seed, device):
            for batch in _create_random_loader(loader, seed):
                self.add(read(batch), per_class=MAX_POOL_IMAGES)
                if self.complete:
                    break
        self._sampled = self.ready

    @classmethod
    def from_pool(cls, partners: tuple[Tensor, Tensor] | None) -> Self | None:
        """The user's own pool, if there is one."""
        if partners is None:
            return None
        sampler, images = cls(), to_pixels(partners[0])
        sampler._images, sampler._labels, sampler._sampled = (
            list(images),
            to_classes(partners[1], len(images)).tolist(),
            True,
        )
        return sampler

    def add(self, images: ImageBatch, per_class: int = STREAM_IMAGES_PER_CLASS) -> None:
        counts, self._labelled = Counter(self._labels), images.labelled
        for image, label in zip(images.x, images.classes.tolist(), strict=True):
            if counts[label] < per_class and (not self._full or (len(counts) == 1 and label not in counts)):
                counts[label] += 1
                self._images.append(image.clone())
                self._labels.append(label)
                self._stacked = None

    def get_pool(self, x: Tensor) -> ImageBatch:
        """The pool at ``x``'s size, dtype and device."""
        size = x.shape[2:]
        if self._stacked is None or self._stacked.x.shape[2:] != size:
            # Enlarged, the pool could outgrow its bound; keep enough images to hold two classes.
            second = next((index for index, label in enumerate(self._labels) if label != self._labels[0]), 0)
            kept = sorted({second, *range(min(len(self._images), max(1, MAX_POOL_BYTES // x[0].nbytes)))})
            images = (self._images[index][None].to(x) for index in kept)
            resized = [
                i if i.shape[2:] == size else F.interpolate(i, size, mode="bilinear", antialias=True) for i in images
            ]
            labels = torch.tensor([self._labels[index] for index in kept], device=x.device)
            self._stacked = ImageBatch(torch.cat(resized), labels, self._labelled)
        return self._stacked
