"""Access to the private attributes of Lightning's loops, loaders and strategies."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from usmm_lightning.callback.validation import defines_method
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.loader_set import LoaderSet
from usmm_lightning.data.loaders import TransformedLoader
from usmm_lightning.data.sampling import Shard


def get_combined_loader(trainer: Trainer) -> CombinedLoader:
    loader = (trainer.fit_loop if trainer.training else trainer._evaluation_loop)._combined_loader
    assert loader is not None
    return loader


def get_structure(loaders: CombinedLoader) -> Any:
    """The loaders, nested as their parts of a combined batch are; None if they are read in turn."""
    return None if loaders._mode == "sequential" else loaders.iterables


def get_loader_set(trainer: Trainer, adapter: BatchAdapter, seed: int) -> LoaderSet:
    """The loaders of the running loop."""
    loaders, device = get_combined_loader(trainer), trainer.strategy.root_device
    counts = [] if trainer.training else trainer._evaluation_loop.max_batches
    transfer = partial(transfer_batch, trainer)
    return LoaderSet(
        loaders.flattened, counts, get_structure(loaders), transfer, adapter, device, get_shard(trainer), seed
    )


def shard_loaders(fabric: Fabric, loaders: CombinedLoader) -> CombinedLoader:
    """Give each ``DataLoader`` a distributed sampler. Fabric's own wrapper would hide its type."""
    sharded = copy.copy(loaders)
    sharded.flattened = [
        fabric.setup_dataloaders(loader)._dataloader if isinstance(loader, DataLoader) else loader  # type: ignore[union-attr]
        for loader in loaders.flattened
    ]
    return sharded


def get_training_batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.batch_idx


def is_last_evaluation_batch(trainer: Trainer, batch_idx: int, dataloader_idx: int) -> bool:
    loop, counts = trainer._evaluation_loop, trainer._evaluation_loop.max_batches
    if get_structure(get_combined_loader(trainer)) is None:
        is_at_limit = batch_idx + 1 >= counts[dataloader_idx] and not any(counts[dataloader_idx + 1 :])
    else:
        is_at_limit = batch_idx + 1 >= max(counts)
    return is_at_limit or bool(loop.batch_progress.is_last_batch)


def is_logging_batch(trainer: Trainer, batch_idx: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
    return is_last or bool(interval and (trainer.fit_loop.total_batch_idx + 1) % interval == 0)


def get_logging_step(trainer: Trainer) -> int:
    """The step at which Lightning logs metrics."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def get_shard(trainer: Trainer) -> Shard:
    """Tensor-parallel processes share one data-parallel rank."""
    options = trainer.distributed_sampler_kwargs
    return Shard(options["rank"], options["num_replicas"]) if options else Shard()


def gather_objects[T](strategy: Any, shard: Shard, value: T) -> list[T]:
    """One value from each data-parallel rank."""
    ranks = range(getattr(strategy, "world_size", 1))
    return list(dict(strategy.broadcast((shard.rank, value), rank) for rank in ranks).values())


def synchronize_buffers(trainer: Trainer) -> None:
    """Do now what DDP will do in its next forward pass, so that all ranks attack the same statistics."""
    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()


def get_fitting_loader(trainer: Trainer) -> tuple[Iterable[Any], bool]:
    """The user's first training loader, or else the first evaluation loader; and whether it is the latter."""
    source = trainer.fit_loop._data_source
    # Outside fit, a DataModule may not have set up its training data.
    with suppress(Exception) if trainer.state.fn != "fit" else nullcontext():
        if source.is_defined():
            return _get_first_loader(trainer, source.dataloader()), False
    return _get_first_loader(trainer, trainer._evaluation_loop._data_source.dataloader()), True


def _get_first_loader(trainer: Trainer, loaders: Any) -> Iterable[Any]:
    """The loader itself, unless the user's batch-transfer hooks may change its batches."""
    loader: Iterable[Any] = CombinedLoader(getattr(loaders, "iterables", loaders)).flattened[0]
    hooks = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
    owners = filter(None, (trainer.lightning_module, getattr(trainer, "datamodule", None)))
    if isinstance(loader, Iterator) or not any(defines_method(owner, hook) for owner in owners for hook in hooks):
        return loader
    return TransformedLoader(loader, lambda batch: transfer_batch(trainer, batch, 0))


def transfer_batch(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """Apply the hooks that a real batch passes through, since they may normalise or augment it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


class StepWrapper:
    """Shadows ``strategy.training_step``, the only point at which a callback can substitute any kind of batch."""

    def __init__(self, trainer: Trainer, substitute: Callable[[Any], Any]) -> None:
        self._trainer, self._substitute = trainer, substitute
        self._shadowed = vars(trainer.strategy).get("training_step")
        self._memo: tuple[int, Any, Any] | None = None
        vars(trainer.strategy)["training_step"] = self

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        strategy, index = self._trainer.strategy, self._trainer.fit_loop.total_batch_idx
        # LBFGS runs the step many times on one batch.
        if self._memo is None or self._memo[0] != index or self._memo[1] is not batch:
            self._memo = index, batch, self._substitute(batch)
        step = self._shadowed or type(strategy).training_step.__get__(strategy)
        return step(self._memo[2], *args, **kwargs)

    def remove(self) -> None:
        """Unlink this wrapper from any position in the chain of wrappers."""
        attributes = vars(self._trainer.strategy)
        outer = attributes.get("training_step")
        if outer is self:
            del attributes["training_step"]
            if self._shadowed is not None:
                attributes["training_step"] = self._shadowed
        while isinstance(outer, StepWrapper):
            if outer._shadowed is self:
                outer._shadowed = self._shadowed
            outer = outer._shadowed
        # A third-party wrapper may still hold a reference to this one.
        self._substitute, self._memo = lambda batch: batch, None
