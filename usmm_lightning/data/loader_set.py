"""The loaders of a loop, and reading extra batches from them in the same way as the loop does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.adapter import BatchAdapter, Predictor
from usmm_lightning.data.batch_fields import BatchFields, Path, get_value, replace_value
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.partners import PartnerSampler
from usmm_lightning.data.sampling import Shard


@dataclass(frozen=True)
class LoaderSet:
    """One rank's loaders.

    Attributes:
        batch_counts: The number of batches that the loop reads from each loader; infinite if it is unknown.
        structure: The loaders, nested as their parts of a combined batch are; None if they are read in turn.
        transfer_batch: Does to a (batch, loader index) what the loop does before it passes the batch on.
    """

    loaders: list[Any]
    batch_counts: Sequence[float]
    structure: Any
    transfer_batch: Callable[[Any, int], Any]
    adapter: BatchAdapter
    device: torch.device
    shard: Shard
    seed: int

    def locate(self, path: Path, loader_index: int) -> tuple[int, int]:
        """Return the index of the loader that made the entry at ``path``, and the depth of its part of the batch."""
        if self.structure is None:
            return loader_index, 0
        for depth in range(len(path) + 1):
            node = get_value(self.structure, path[:depth])
            for index, loader in enumerate(self.loaders):
                if node is loader:
                    return index, depth
        raise LookupError(f"No loader makes the batch's entry {path}.")

    def find_fields(self, extra: Any, batch: Any, path: Path, loader_index: int) -> tuple[BatchFields, Tensor]:
        """The fields and usable rows of ``extra``, a batch of the loader that made ``path`` in ``batch``."""
        depth = self.locate(path, loader_index)[1]
        extra = self.transfer_batch(replace_value(batch, path[:depth], extra), loader_index)
        fields = next(fields for fields in self.adapter.reader.find_fields(extra) if fields.path == path)
        return fields, self.adapter.find_usable_rows(fields)

    def sample_data(self, batch: Any, path: Path, predict: Predictor, loader_index: int = 0) -> PartnerSampler:
        """A fixed random sample of the data set; empty if it cannot be indexed."""

        def read(extra: Any) -> ImageBatch:
            return self.adapter.read(*self.find_fields(extra, batch, path, loader_index), predict)

        sampler = PartnerSampler()
        sampler.sample(self.loaders[self.locate(path, loader_index)[0]], read, self.seed, self.device)
        return sampler
