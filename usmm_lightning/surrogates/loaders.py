"""A copy of a ``DataLoader`` that yields the same batches in every run and on every rank."""

import copy
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from usmm_lightning.data.sampling import TransformedLoader
from usmm_lightning.utils.randomness import seed_global_generators

# Up to this length a data set is read in index order, which keeps neighbouring images of one size in one batch.
MAX_ORDERED_LENGTH = 2048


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
    max_length = len(dataset) if hasattr(dataset, "__len__") else None  # A sampler may be infinite.
    with seed_global_generators(0, torch.device("cpu")):  # Shuffling must not change the augmentation's draws.
        indices = sorted({i.item() if isinstance(i, torch.Tensor) else i for i in islice(sampler, max_length)})
    if len(indices) <= MAX_ORDERED_LENGTH:
        return indices
    return [indices[i] for i in torch.randperm(len(indices), generator=_create_generator()).tolist()]


def create_repeatable_loader(loader: Iterable[Any]) -> tuple[Iterable[Any], bool]:
    """Return the loader to read, and whether any prefix of its batches is a uniform sample of the data.

    Call it, and read the result, under fixed global seeds. Iterables other than a ``DataLoader`` are returned as is.
    """
    if isinstance(loader, TransformedLoader):
        source, is_uniform = create_repeatable_loader(loader.loader)
        return TransformedLoader(source, loader.transform), is_uniform
    if not isinstance(loader, DataLoader):
        return loader, False
    duplicate = copy.copy(loader)
    attributes = vars(duplicate)  # DataLoader.__setattr__ rejects changes after construction.
    attributes.update(generator=_create_generator(), persistent_workers=False, pin_memory=False, in_order=True)
    if getattr(loader.worker_init_fn, "func", None) is pl_worker_init_function:  # Its seeds depend on the rank.
        attributes["worker_init_fn"] = None
    if isinstance(loader.dataset, IterableDataset):
        return duplicate, False
    if type(batch_sampler := loader.batch_sampler) is BatchSampler:
        indices = _list_indices(_copy_sampler(batch_sampler.sampler), loader.dataset)
        attributes["batch_sampler"] = BatchSampler(indices, batch_sampler.batch_size, drop_last=False)
        return duplicate, True
    name = "sampler" if batch_sampler is None else "batch_sampler"
    attributes[name] = _copy_sampler(attributes[name])
    return duplicate, False
