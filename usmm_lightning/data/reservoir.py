"""A bounded sample of a stream of images that does not depend on their order."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from usmm_lightning.data.image_batch import ImageBatch

# The images are pruned only once they exceed the capacity by this factor, which amortises the sorting.
PRUNING_FACTOR = 1.25


@dataclass
class Reservoir:
    """Keeps the images with the smallest ids. Ids are hashes, so those are a random sample.

    Args:
        capacity: The largest total cost, or None to keep every image.
        get_cost: Returns the cost of one image of a batch.
        is_stratified: Whether the classes take turns, each in the order of its ids.
    """

    capacity: int | None = None
    get_cost: Callable[[ImageBatch], int] = lambda _: 1
    is_stratified: bool = False
    batches: list[ImageBatch] = field(default_factory=list, init=False)
    count = bytes = _cost = 0
    overflowed = False
    _max_kept_id: int | None = field(default=None, init=False)

    def add(self, images: ImageBatch) -> None:
        if self._max_kept_id is not None and not self.is_stratified:
            images = images[images.get_ids() < self._max_kept_id]
        if len(images):
            self._append(images if self.capacity is None else images.to("cpu"))
        if self.capacity is not None and self._cost > PRUNING_FACTOR * self.capacity:
            self.prune()

    def _append(self, images: ImageBatch) -> None:
        self.batches.append(images)
        self.count += len(images)
        self.bytes += images.x.nbytes
        self._cost += len(images) * self.get_cost(images)

    def _set_batches(self, batches: list[ImageBatch]) -> None:
        self.batches, self.count, self.bytes, self._cost = [], 0, 0, 0
        for batch in batches:
            self._append(batch)

    def _select_indices(self) -> Tensor:
        """Return the indices, over all batches, of the images that fit in the capacity, in order of priority."""
        order = torch.cat([batch.get_ids() for batch in self.batches]).argsort(stable=True)
        if self.is_stratified:
            classes, class_order = torch.cat([batch.classes for batch in self.batches])[order].sort(stable=True)
            ranks = torch.arange(len(classes)) - torch.searchsorted(classes, classes)
            order = order[class_order][ranks.argsort(stable=True)]
        costs = torch.cat([torch.full((len(batch),), self.get_cost(batch)) for batch in self.batches])
        return order if self.capacity is None else order[costs[order].cumsum(0) <= self.capacity]

    def prune(self) -> None:
        """Drop the images that exceed the capacity. The others stay in their batches."""
        if self.capacity is None or self._cost <= self.capacity:
            return
        is_kept = torch.zeros(self.count, dtype=torch.bool).index_fill_(0, self._select_indices(), True)
        ids = torch.cat([batch.get_ids() for batch in self.batches])
        self._max_kept_id, self.overflowed = int((ids * is_kept).max()), True
        masks = is_kept.split([len(batch) for batch in self.batches])
        self._set_batches([batch[mask] for batch, mask in zip(self.batches, masks, strict=True) if mask.any()])

    def list_rows(self) -> list[tuple[ImageBatch, int]]:
        """Return the batch and row of each kept image, in order of priority."""
        rows = [(batch, row) for batch in self.batches for row in range(len(batch))]
        return [rows[index] for index in self._select_indices().tolist()] if rows else []
