"""Images that are waiting to be scored."""

from collections import defaultdict

from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.reservoir import Reservoir

MAX_BUFFER_BYTES = 2**32


class ImageBuffer(Reservoir):
    """A queue of images. With a ``capacity`` it releases nothing until its input ends, and then only its sample."""

    def pop_batches(self, batch_size: int | None, is_final: bool, keep_order: bool = True) -> list[ImageBatch]:
        """Remove the batches as they were added, or regrouped by ``batch_size``. Short groups wait for ``is_final``."""
        if not is_final and (self.capacity is not None or self.count < (batch_size or 0)):
            return []
        self.prune()
        ready, remaining = self.batches, []
        # A sample that dropped nothing still consists of the loader's own batches.
        if batch_size is not None and (self.capacity is None or self.overflowed or not keep_order):
            groups, ready = defaultdict(list), []
            for batch in self.batches:
                groups[batch.x.shape[1:]].append(batch)
            for group in map(ImageBatch.concatenate, groups.values()):
                images = group if self.capacity is None else group[group.get_ids().argsort()]
                ready += [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
            if not is_final and len(groups) == 1 and len(ready[-1]) < batch_size:
                remaining.append(ready.pop())
        self._set_batches(remaining)
        return ready
