"""The one rule that selects surrogates: which are used as given, and which are fitted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import iterate_tensors
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loaders import TransformedLoader, create_repeatable_loader
from usmm_lightning.models import Classifier
from usmm_lightning.surrogates.pool import fit_pretrained_surrogate, fit_surrogates
from usmm_lightning.surrogates.ranks import wait_for_ranks
from usmm_lightning.surrogates.registry import AUTO
from usmm_lightning.surrogates.surrogate import Surrogate
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.names import deduplicate_names
from usmm_lightning.utils.randomness import seed_global_generators

Role = Literal["evaluation", "training"]
# Every rank resolves its surrogates, but its first batch may be slow to arrive.
RANK_START_TIMEOUT = 300.0


def _hash_first_batch(loader: Iterable[Any]) -> str | None:
    with seed_global_generators(0, torch.device("cpu")):
        batches = list(islice(create_repeatable_loader(loader)[0], 1))
    return compute_hash(tensor for _, tensor in iterate_tensors(batches, ())) if batches else None


def _restarts(loader: Iterable[Any]) -> bool:
    """Whether each pass over ``loader`` starts from its beginning, as one over an indexed data set does."""
    source = loader.loader if isinstance(loader, TransformedLoader) else loader
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return True
    first_hash = _hash_first_batch(source)
    return first_hash is not None and first_hash == _hash_first_batch(source)


@dataclass
class FittingContext:
    """What surrogates are fitted on.

    Attributes:
        get_default_loader: Returns the loader to use without ``surrogate_data``, and whether it is the evaluation's.
        options: Keyword arguments of ``fit_surrogates``.
    """

    surrogate_data: Iterable[Any] | None
    get_default_loader: Callable[[], tuple[Iterable[Any], bool]]
    adapter: BatchAdapter
    options: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def get_arguments(self) -> dict[str, Any]:
        """The loader and the keyword arguments of one fit."""
        loader, reader = self.surrogate_data, self.adapter.reader
        if loader is None:
            loader, is_evaluation_data = self.get_default_loader()
            if isinstance(loader, Iterator) or (is_evaluation_data and not _restarts(loader)):
                raise ValueError(
                    "The loader does not yield the same batches when it is read again, so fitting surrogates could "
                    "exhaust it. Pass surrogate_data=."
                )
            if is_evaluation_data:
                self.notes.append("Surrogates were fitted on the evaluation data; surrogate_data= can give them more.")
        batches = {"loader": loader, "mean": self.adapter.mean, "std": self.adapter.std}
        return batches | {"image_key": reader.image_key, "label_key": reader.label_key} | self.options


def _has_other_classes(surrogate: Surrogate, x: Tensor, sample: ImageBatch, class_count: int | None) -> bool:
    if surrogate.model.needs_head:
        return True
    if class_count is None:
        return bool(surrogate.check_labels(sample, None, None).reason)
    return surrogate.get_class_count(x) != class_count


def _fit_published(name: str, surrogate: Surrogate, class_count: int | None, context: FittingContext) -> Surrogate:
    arguments = context.get_arguments()
    try:
        fitted = fit_pretrained_surrogate(surrogate.model, class_count=class_count, **arguments)
    except ValueError as error:  # Its own predictions can still be attacked, and a check then fails.
        context.notes.append(f"{name} could not be fitted to the classes: {error}")
        return surrogate
    context.notes.append(f"{name} was fitted to the classes of the data.")
    return Surrogate(fitted)


def resolve_surrogates(
    given: dict[str, Surrogate],
    pool_role: Role | None,
    x: Tensor | None,
    class_count: int | None,
    get_sample: Callable[[], ImageBatch | None],
    context: FittingContext,
    backbones: Sequence[Classifier] = (),
) -> dict[str, Surrogate]:
    """Return ``given``, with published models fitted to the classes if theirs differ, and the pool of ``pool_role``.

    ``x`` is a batch of the images, which a rank may lack. ``class_count`` is the victims'; if it is unknown, published
    models are compared with a labelled sample. The pool gains a member for each of ``backbones``.
    """
    surrogates = []
    may_fit = pool_role or any(surrogate.model.fit_to_classes for surrogate in given.values())
    with wait_for_ranks(RANK_START_TIMEOUT) if may_fit else nullcontext():
        for name, surrogate in given.items():
            sample = get_sample() if x is not None and surrogate.model.fit_to_classes else None
            if x is not None and sample and sample.labelled and _has_other_classes(surrogate, x, sample, class_count):
                surrogate = _fit_published(name, surrogate, class_count, context)
            if x is not None and surrogate.model.needs_head:
                cause = context.notes[-1] if sample and sample.labelled else "The images have no labels to fit one on."
                raise ValueError(f"The surrogate {name} has no classification head. {cause}")
            surrogates.append((name, surrogate))
        if pool_role:
            pool = fit_surrogates(
                role=pool_role, class_count=class_count, backbones=backbones, **context.get_arguments()
            )
            surrogates += [(name, Surrogate(model, AUTO)) for name, model in pool.items()]
    return deduplicate_names(surrogates)
