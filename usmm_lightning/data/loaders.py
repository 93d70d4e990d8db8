"""Copies of a ``DataLoader`` that read other indices, without disturbing the original."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from usmm_lightning.utils.randomness import seed_global_generators

# Up to this length a data set is read in index order, which keeps neighbouring images of one size in one batch.
MAX_ORDERED_LENGTH = 2048
# A sampler may be infinite and draw with replacement, which misses an index with probability exp(-DRAWS_PER_INDEX).
DRAWS_PER_INDEX, MAX_DRAW_COUNT = 16, 1_000_000


@dataclass(frozen=True)
class TransformedLoader:
    """``loader`` with ``transform`` applied to each batch."""

    loader: Iterable[Any]
    transform: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.transform, self.loader)


def get_sampler(loader: Any) -> Any:
    return getattr(loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler, "sampler", None)


def get_readable_indices(loader: Any) -> Sequence[int]:
    """Return the indices that ``loader`` may read; none if finding out would mean running it or its sampler."""
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) not in (BatchSampler, type(None)):
        return ()
    sampler = get_sampler(loader)
    if type(sampler) in (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, DistributedSampler):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    # These may hold part of the data set out, and those images must not be read here either.
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    return sampler if isinstance(sampler, Sequence) else ()


def _copy_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a copy of ``loader`` with other ``attributes``, which shares neither its generator nor its workers."""
    duplicate = copy.copy(loader)
    defaults = {"generator": None, "persistent_workers": False, "pin_memory": False, "in_order": True}
    vars(duplicate).update(defaults | attributes)  # DataLoader.__setattr__ rejects changes after construction.
    return duplicate


def create_subset_loader(
    loader: Any, indices: list[int], max_batch_size: int = sys.maxsize, max_workers: int = sys.maxsize
) -> DataLoader[Any]:
    """Return a loader that reads ``indices`` in the same way as ``loader``."""
    if (batch_sampler := loader.batch_sampler) is not None:
        batch_sampler = BatchSampler(indices, min(batch_sampler.batch_size, max_batch_size), drop_last=False)
    worker_count = min(loader.num_workers, max_workers)  # A data set may open its files only in a worker.
    return _copy_loader(loader, sampler=indices, batch_sampler=batch_sampler, num_workers=worker_count)


def _copy_sampler(sampler: Any) -> Any:
    """Return a sampler over the samples of all ranks that shares no generator with ``sampler``."""
    duplicate = copy.copy(sampler)
    if isinstance(duplicate, DistributedSampler):
        duplicate.num_replicas, duplicate.rank, duplicate.epoch, duplicate.seed = 1, 0, 0, 0
        duplicate.num_samples = duplicate.total_size = len(duplicate.dataset)  # type: ignore[arg-type]
    attributes = getattr(duplicate, "__dict__", {})
    if isinstance(generator := attributes.get("generator"), torch.Generator):
        attributes["generator"] = torch.Generator(generator.device).manual_seed(0)
    if "sampler" in attributes:
        attributes["sampler"] = _copy_sampler(attributes["sampler"])
    return duplicate


def _create_generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _list_indices(sampler: Any, dataset: Any) -> list[Any]:
    """Return the distinct indices of ``sampler``, in an order that does not depend on its own."""
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    max_length = max(length, min(DRAWS_PER_INDEX * length or MAX_DRAW_COUNT, MAX_DRAW_COUNT))
    with seed_global_generators(0, torch.device("cpu")):  # Shuffling must not change the augmentation's draws.
        indices = sorted({i.item() if isinstance(i, torch.Tensor) else i for i in islice(sampler, max_length)})
    if len(indices) <= MAX_ORDERED_LENGTH:
        return indices
    return [indices[i] for i in torch.randperm(len(indices), generator=_create_generator()).tolist()]


def create_repeatable_loader(loader: Iterable[Any]) -> tuple[Iterable[Any], bool]:
    """Return a loader with the same batches in every run and on every rank, and whether its prefixes are uniform.

    Call it, and read the result, under fixed global seeds. Iterables other than a ``DataLoader`` are returned as is.
    """
    if isinstance(loader, TransformedLoader):
        source, is_uniform = create_repeatable_loader(loader.loader)
        return TransformedLoader(source, loader.transform), is_uniform
    if not isinstance(loader, DataLoader):
        return loader, False
    # The seeds that Lightning gives to workers depend on the rank.
    is_seeded_by_rank = getattr(loader.worker_init_fn, "func", None) is pl_worker_init_function
    worker_init_fn = None if is_seeded_by_rank else loader.worker_init_fn
    duplicate = _copy_loader(loader, generator=_create_generator(), worker_init_fn=worker_init_fn)
    if isinstance(loader.dataset, IterableDataset):
        return duplicate, False
    if type(loader.batch_sampler) is BatchSampler:
        indices = _list_indices(_copy_sampler(loader.batch_sampler.sampler), loader.dataset)
        vars(duplicate)["batch_sampler"] = BatchSampler(indices, loader.batch_sampler.batch_size, drop_last=False)
        return duplicate, True
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(duplicate)[name] = _copy_sampler(getattr(loader, name))
    return duplicate, False
