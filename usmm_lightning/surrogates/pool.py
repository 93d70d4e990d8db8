"""The public functions: from a loader to fitted, cached surrogates."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader, Key
from usmm_lightning.models import Classifier, Ensemble
from usmm_lightning.models.ensemble import list_networks
from usmm_lightning.surrogates.collection import collect_data
from usmm_lightning.surrogates.fitting import Schedule, fit_model
from usmm_lightning.surrogates.fitting_data import FittingData
from usmm_lightning.surrogates.members import (
    CNN_SCHEDULE,
    HEAD_SCHEDULE,
    POOLS,
    TRANSFORMER_SCHEDULE,
    Member,
    PretrainedMember,
    combine_evaluation_members,
    load_pretrained_weights,
)
from usmm_lightning.surrogates.ranks import wait_for_ranks
from usmm_lightning.utils.names import deduplicate_names
from usmm_lightning.utils.pixels import Statistic, parse_channel_statistics
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators
from usmm_lightning.utils.store import ResultStore

# Part of every cache key. Increment it when a change to the fitting loop changes the fitted weights.
CACHE_VERSION = 2
# Short, because a user may well fit on one rank alone.
RANK_START_TIMEOUT = 10.0


@contextmanager
def _isolate_from_caller() -> Iterator[None]:
    """Leave the caller's inference mode, ``no_grad`` and CPU autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def _create_store(cache_directory: str | os.PathLike[str] | None) -> ResultStore:
    root = cache_directory or os.environ.get("USMM_CACHE_DIR") or user_cache_path("usmm_lightning", appauthor=False)
    warning = "Every run and rank fits its surrogates again. Set USMM_CACHE_DIR or cache_directory to a writable one."
    return ResultStore(Path(root).expanduser() / "surrogates", warning)


def _get_cache_key(model: Classifier, data: FittingData, schedule: Schedule, seed: int) -> object:
    """Return None if the untrained ``model`` has no identity. The device is excluded, so that ranks share a key."""
    identity = model.compute_identity()
    return identity and (CACHE_VERSION, identity, data.content_hash, schedule, seed)


def _fit_weights(
    model: Classifier, data: FittingData, schedule: Schedule, device: torch.device, progress: bool
) -> dict[str, Tensor]:
    fit_model(model, data, schedule, device, progress)
    weights = dict(model.state_dict())
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise RuntimeError(f"Fitting {model.name} diverged: its weights are not finite. Use another seed or surrogate.")
    return weights


def _fit_members(
    members: Sequence[Member],
    data: FittingData,
    seed: int,
    device: torch.device | str | None,
    progress: bool,
    cache_directory: str | os.PathLike[str] | None,
) -> list[Classifier]:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    built = []
    for member in members:  # All are built first, so that missing weights are reported before any fitting.
        with seed_global_generators(derive_seed(seed, member.name, "initialization"), torch.device("cpu")):
            built.append(member.build(data))
    for model, schedule in built:
        model_seed = derive_seed(seed, model.name)
        get_key = partial(_get_cache_key, model, data, schedule, model_seed)
        current_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with current_device, seed_global_generators(model_seed, device):
            fit = partial(_fit_weights, model, data, schedule, device, progress)
            model.load_state_dict(_create_store(cache_directory).get_or_compute(get_key, fit))
        model.source = f"{model.source} on {len(data.labels)} images"
    # New wrappers hold no state from fitting, so a first run and a cached run return equal objects.
    return [model.replace_module(model.module).eval() for model, _ in built]


def _replace_networks(model: Classifier, replacements: Iterator[Classifier]) -> Classifier:
    """Return ``model`` with the next of ``replacements`` for each result of ``list_networks``."""
    if not isinstance(model, Ensemble):
        return next(replacements)
    members = [_replace_networks(member, replacements) for member in model.members]
    ensemble = Ensemble(members, reduction=model.reduction, name=model.name)
    ensemble.weights = model.weights
    return ensemble.eval()


def fit_surrogates(
    loader: Iterable[Any],
    *,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    seed: int = 0,
    class_count: int | None = None,
    role: Literal["evaluation", "training"] = "evaluation",
    effort: float = 1.0,
    backbones: Sequence[str | Classifier] = (),
    image_key: Key | None = None,
    label_key: Key | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    cache_directory: str | os.PathLike[str] | None = None,
) -> dict[str, Classifier]:
    """Fit a diverse pool of surrogates to the classes of ``loader``, or load it from the cache.

    Args:
        loader: Any iterable of labelled batches. Images with a negative label are skipped.
        mean: The mean that the batches are normalised with.
        std: Their standard deviation.
        seed: Seeds the initial weights and the training order.
        class_count: The number of outputs; the largest label plus one by default.
        role: ``"evaluation"`` for the pool of an audit, or ``"training"`` for one that shares no weights with it.
        effort: Multiplies each member's number of training steps.
        backbones: Public checkpoints that the victims started from. Each gets a new head, and is otherwise unchanged.
        image_key: Where a batch holds its images, if that cannot be inferred.
        label_key: Where it holds its labels.
        device: Where to fit; CUDA by default if it is available.
        progress: Whether to show progress bars on a terminal.
        cache_directory: ``USMM_CACHE_DIR`` by default, or else the user's cache directory.

    Returns:
        Models from pixels in [0, 1] to logits, by name, on the CPU in eval mode. For evaluation they are
        ``"auto_ensemble"``, ``"auto_scratch"`` and ``"auto_adversarial"``; for training, each member separately.
        ``"auto_backbone"``, ``"auto_backbone_2"`` and so on follow them.

    Raises:
        ValueError: If the loader has no labels, too few images or only one class.
        OSError: If pretrained weights can be neither found nor downloaded.

    Examples:
        >>> import tempfile, torch
        >>> from usmm_lightning import fit_surrogates
        >>> batches = [(torch.rand(32, 3, 4, 4), torch.arange(32) % 2)]
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pool = fit_surrogates(batches, role="training", effort=0.01, cache_directory=directory)
        >>> pool["pooling"](torch.rand(5, 3, 4, 4)).shape
        torch.Size([5, 2])
    """
    if role not in POOLS:
        raise ValueError(f"role must be 'evaluation' or 'training', got {role!r}.")
    if not 0 < effort < math.inf:
        raise ValueError(f"effort must be positive and finite, got {effort}.")
    members = [replace(member, schedule=member.schedule.scale_length(effort, effort)) for member in POOLS[role]]
    named_backbones = deduplicate_names(("auto_backbone", backbone) for backbone in backbones).items()
    members += [
        PretrainedMember(name, item, HEAD_SCHEDULE, not isinstance(item, str)) for name, item in named_backbones
    ]
    with wait_for_ranks(RANK_START_TIMEOUT), _isolate_from_caller():
        adapter = BatchAdapter(BatchReader(image_key, label_key), *parse_channel_statistics(mean, std))
        data = collect_data(loader, adapter, class_count, progress)
        models = _fit_members(members, data, seed, device, progress, cache_directory)
    if role == "evaluation":
        models[: len(POOLS[role])] = combine_evaluation_members(models[: len(POOLS[role])])
    return {model.name: model for model in models}


def fit_pretrained_surrogate(
    classifier_or_name: str | nn.Module,
    loader: Iterable[Any],
    *,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    seed: int = 0,
    class_count: int | None = None,
    image_key: Key | None = None,
    label_key: Key | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    cache_directory: str | os.PathLike[str] | None = None,
) -> Classifier:
    """Fine-tune a copy of a pretrained model on the classes of ``loader``, or load it from the cache.

    Args:
        classifier_or_name: A name for ``Classifier.pretrained``, a module or a ``Classifier``. It is not modified.
            A defense is kept, and the network is fitted to its outputs. The members of an ``Ensemble`` are fitted
            separately, and it keeps its weights and reduction.
        loader: Any iterable of labelled batches. Images with a negative label are skipped.
        mean: The mean that the batches are normalised with, and that a bare module expects.
        std: Their standard deviation.
        seed: Seeds the training order.
        class_count: The number of outputs; the largest label plus one by default.
        image_key: Where a batch holds its images, if that cannot be inferred.
        label_key: Where it holds its labels.
        device: Where to fit; CUDA by default if it is available.
        progress: Whether to show progress bars on a terminal.
        cache_directory: ``USMM_CACHE_DIR`` by default, or else the user's cache directory.

    Returns:
        A model of the same name from pixels in [0, 1] to logits, on the CPU in eval mode.

    Raises:
        ValueError: If the model has no parameters, or the loader has no labels, too few images or only one class.
        OSError: If the named weights can be neither found nor downloaded.

    Examples:
        >>> import tempfile, torch
        >>> from usmm_lightning import fit_pretrained_surrogate
        >>> pretrained = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 1000))
        >>> batches = [(torch.rand(32, 3, 4, 4), torch.arange(32) % 2)]
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     surrogate = fit_pretrained_surrogate(pretrained, batches, cache_directory=directory)
        >>> surrogate(torch.rand(5, 3, 4, 4)).shape
        torch.Size([5, 2])
    """
    with wait_for_ranks(RANK_START_TIMEOUT), _isolate_from_caller():
        if isinstance(classifier_or_name, str):
            pretrained = load_pretrained_weights(classifier_or_name)
        elif isinstance(classifier_or_name, Ensemble):
            pretrained = classifier_or_name.with_default_preprocessing(mean, std)
        else:
            pretrained = Classifier.wrap(classifier_or_name, mean, std)
        members = []
        for model in list_networks(pretrained):
            has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.network.modules())
            schedule = CNN_SCHEDULE if has_batch_norm else TRANSFORMER_SCHEDULE
            members.append(PretrainedMember(model.name, model, HEAD_SCHEDULE if model.needs_head else schedule))
        adapter = BatchAdapter(BatchReader(image_key, label_key), *parse_channel_statistics(mean, std))
        data = collect_data(loader, adapter, class_count, progress)
        models = _fit_members(members, data, seed, device, progress, cache_directory)
    return _replace_networks(pretrained, iter(models))
