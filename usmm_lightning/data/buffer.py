"""Images that are waiting to be scored."""

from collections import defaultdict

import torch

from usmm_lightning.data.image_batch import ImageBatch

MAX_BUFFER_BYTES = 2**32


class ImageBuffer:
    """With a ``capacity``, it keeps the images with the smallest ids: a random sample, whatever their order."""

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity, self.overflowed = capacity, False
        self.batches: list[ImageBatch] = []
        self.count = self.bytes = 0
        self._max_id: int | None = None

    def add(self, images: ImageBatch) -> None:
        if self._max_id is not None:
            images = images[images.get_ids() < self._max_id]
        if len(images):
            self.batches.append(images if self.capacity is None else images.to("cpu"))
            self.count, self.bytes = self.count + len(images), self.bytes + images.x.nbytes
        if self.capacity is not None and self.count > 1.25 * self.capacity:
            self._prune(self.capacity)

    def _prune(self, capacity: int) -> None:
        ids, order = torch.cat([batch.get_ids() for batch in self.batches]).sort(stable=True)
        masks = (order.argsort() < capacity).split([len(batch) for batch in self.batches])
        self._max_id, self.overflowed = int(ids[capacity - 1]) if capacity else 0, True
        self._set_batches([batch[mask] for batch, mask in zip(self.batches, masks, strict=True) if mask.any()])

    def _set_batches(self, batches: list[ImageBatch]) -> None:
        self.batches, self.count, self.bytes = batches, sum(map(len, batches)), sum(b.x.nbytes for b in batches)

    def pop_batches(self, batch_size: int | None, is_final: bool) -> list[ImageBatch]:
        """The batches as they were added, or regrouped by ``batch_size``. Short groups wait until ``is_final``."""
        if self.capacity is not None and not is_final:
            return []
        if self.capacity is not None and self.count > self.capacity:
            self._prune(self.capacity)
        ready, remaining = self.batches, []
        if batch_size is not None and (is_final or self.count >= batch_size):
            groups = defaultdict(list)
            for batch in self.batches:
                groups[batch.x.shape[1:]].append(batch)
            ready = []
            for group in map(ImageBatch.concatenate, groups.values()):
                images = group if self.capacity is None else group[group.get_ids().argsort()]
                ready += [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
                if not is_final and len(groups) == 1 and len(ready[-1]) < batch_size:
                    remaining.append(ready.pop())
        elif batch_size is not None:
            return []
        self._set_batches(remaining)
        return ready
