"""Which of a loader's images are scored: none of a sampler's padding, and the same ones up to a limit."""

import math
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from usmm_lightning.data.loaders import get_readable_indices, get_sampler


class Shard(NamedTuple):
    """A process's data-parallel rank."""

    rank: int = 0
    world_size: int = 1


def sample_stratified_indices(total: int, limit: int, seed: int) -> Tensor:
    """``limit`` of ``total`` indices, one at random from each equal interval, so a sorted set stays balanced."""
    edges = torch.arange(limit + 1) * total // limit
    uniform = torch.rand(limit, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return edges[:-1] + (uniform * edges.diff()).long()


class EvaluationSampler:
    """Follows one loader through an epoch on one rank.

    Under a limit, a loader with a fixed order is sampled by index. A shuffled one is read again at the same
    ``dataset_indices``. For any other, ``capacity`` asks the caller to keep the images with the smallest hashes.
    """

    def __init__(
        self, loader: Any, batch_count: float, row_count: int, limit: int | None, seed: int, shard: Shard
    ) -> None:
        sampler, batch_sampler = get_sampler(loader), getattr(loader, "batch_sampler", None)
        self._sample_count = len(sampler) if isinstance(sampler, Sized) else None
        # Another kind of batch sampler may vary its batch size.
        self._batch_size = (
            1 if batch_sampler is None else batch_sampler.batch_size if type(batch_sampler) is BatchSampler else None
        )
        self._shard, self._total = Shard(), self._sample_count
        if isinstance(sampler, DistributedSampler):
            self._shard, self._total = Shard(sampler.rank, sampler.num_replicas), len(sampler.dataset)  # type: ignore[arg-type]
        self._batch_count, self._seen_samples, self._seen_batches = batch_count, 0, 0
        readable = get_readable_indices(loader)
        is_shuffled = isinstance(sampler, RandomSampler | SubsetRandomSampler) or getattr(sampler, "shuffle", False)
        has_fixed_order = bool(len(readable)) and not is_shuffled and not isinstance(sampler, WeightedRandomSampler)
        self.has_stable_indices = has_fixed_order or isinstance(getattr(loader, "dataset", None), IterableDataset)
        self.capacity: int | None = None
        self.dataset_indices: list[int] | None = None
        self._selected: Tensor | None = None
        if limit is None:
            return
        rank_limit = (limit + shard.world_size - 1 - shard.rank) // shard.world_size
        limit = limit if isinstance(sampler, DistributedSampler) else rank_limit  # Each rank has its own data.
        rows_per_sample = self._get_rows_per_sample(row_count)
        total = min(batch_count * row_count * self._shard.world_size, (self._total or math.inf) * rows_per_sample)
        if has_fixed_order:
            if limit < total:
                self._selected = sample_stratified_indices(int(total), limit, seed)
        elif is_shuffled and len(readable) and batch_sampler is not None and rows_per_sample == 1:
            if limit < min(total, len(readable)):
                selected = sample_stratified_indices(len(readable), limit, seed).tolist()
                self.dataset_indices = [int(readable[i]) for i in selected[self._shard.rank :: self._shard.world_size]]
                self.has_stable_indices = True
        elif not (self._batch_size and self._total) or limit < total:
            self.capacity = rank_limit

    @property
    def is_subsampling(self) -> bool:
        return self._selected is not None or self.dataset_indices is not None

    def _get_rows_per_sample(self, row_count: int) -> int:
        """A sample may be several rows, as with multi-crop or a data set of ready-made batches."""
        if self._sample_count is None or not self._batch_size:
            return 1
        samples = min(self._batch_size, self._sample_count - self._seen_batches * self._batch_size)
        return row_count // samples if 0 < samples <= row_count and row_count % samples == 0 else 1

    def select_rows(self, row_count: int) -> tuple[Tensor, Tensor]:
        """For the next batch: a mask of the rows to score, and every row's index in the loader over all ranks."""
        rows, rows_per_sample = torch.arange(row_count), self._get_rows_per_sample(row_count)
        samples = (self._seen_samples + rows // rows_per_sample) * self._shard.world_size + self._shard.rank
        indices = samples * rows_per_sample + rows % rows_per_sample
        self._seen_samples += row_count // rows_per_sample
        self._seen_batches += 1
        # Past its own batch count, a CombinedLoader is repeating this loader.
        mask = torch.full((row_count,), self._seen_batches <= self._batch_count and self.dataset_indices is None)
        if self._shard.world_size > 1 and self._total is not None:
            mask &= samples < self._total
        return mask if self._selected is None else mask & torch.isin(indices, self._selected), indices
