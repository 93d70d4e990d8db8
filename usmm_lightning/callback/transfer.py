"""The surrogate x victim table in one call: an audit on Lightning Fabric, able to resume."""

import math
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from usmm_lightning.attacks import Attack
from usmm_lightning.attacks.runner import Attacks, get_min_chunk_size
from usmm_lightning.callback import compat
from usmm_lightning.callback.attack_options import build_evaluation_attacks
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader, Key
from usmm_lightning.data.loader_set import LoaderSet
from usmm_lightning.data.sampling import Shard
from usmm_lightning.evaluation.audit import Audit
from usmm_lightning.evaluation.cache import ExampleCache
from usmm_lightning.evaluation.models import RunModels
from usmm_lightning.evaluation.sources import ExampleSink, Generation
from usmm_lightning.reporting import TransferReport
from usmm_lightning.reporting.builder import build_report
from usmm_lightning.surrogates.registry import AUTO, ModelRegistry, Models, list_models
from usmm_lightning.surrogates.resolution import FittingContext
from usmm_lightning.utils.pixels import Statistic, check_count, parse_channel_statistics, parse_fraction
from usmm_lightning.utils.store import ResultStore


def _return_unchanged[T](batch: T) -> T:
    return batch


def _combine_loaders(loader: Any) -> CombinedLoader:
    if isinstance(loader, CombinedLoader):
        return loader
    first = loader[0] if isinstance(loader, Sequence) and loader else None
    if isinstance(first, Tensor | Mapping | list | tuple) or is_dataclass(first):  # batches, not several loaders
        loader = DataLoader(loader, batch_size=None, collate_fn=_return_unchanged)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Lightning uses torch's LeafSpec.
        return CombinedLoader(loader, "sequential")


def run_audit(
    fabric: Fabric, loader: Any, adapter: BatchAdapter, seed: int, progress: bool, create_audit: Callable[..., Audit]
) -> TransferReport:
    """Feed this rank's share of ``loader`` to ``create_audit(loaders)``."""
    combined, shard = _combine_loaders(loader), Shard(fabric.global_rank, fabric.world_size)
    if shard.world_size > 1:
        combined = compat.shard_loaders(fabric, combined)
    counts = [math.inf if (length := sized_len(item)) is None else length for item in combined.flattened]
    structure, device = compat.get_structure(combined), fabric.device
    loaders = LoaderSet(
        combined.flattened, counts, structure, lambda batch, _: fabric.to_device(batch), adapter, device, shard, seed
    )
    audit = create_audit(loaders)
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            batches = iter(combined) if any(counts) else ()
            options = {"total": sum(counts), "disable": not progress or bool(shard.rank), "file": sys.stdout}
            for batch, _, loader_index in tqdm(batches, "Auditing", unit="batch", **options):
                audit.add_batch(fabric.to_device(batch), loader_index)
            evaluator, tables = audit.finish(partial(compat.gather_objects, fabric.strategy, shard))
    finally:
        audit.models.release()
    return build_report(evaluator, evaluator.concatenate(tables), seed)


def _save_result(fabric: Fabric, function: Callable[[Fabric], TransferReport], path: Path) -> None:
    # Fabric returns a result through a pipe that it reads only after the processes end, so a large one would block.
    report = function(fabric)
    if fabric.is_global_zero:
        path.write_bytes(pickle.dumps(report))


def _launch(function: Callable[[Fabric], TransferReport], accelerator: str, devices: int | list[int]) -> TransferReport:
    if (devices if isinstance(devices, int) else len(devices)) == 1:
        return function(Fabric(accelerator=accelerator, devices=devices))
    with TemporaryDirectory() as directory:
        fabric, path = Fabric(accelerator=accelerator, devices=devices, strategy="ddp_spawn"), Path(directory, "report")
        fabric.launch(_save_result, function, path)  # type: ignore[arg-type]
        report: TransferReport = pickle.loads(path.read_bytes())
    return report


def _audit_models(
    fabric: Fabric,
    loader: Any,
    surrogates: Models,
    victims: Models,
    surrogate_data: Any,
    adapter: BatchAdapter,
    generation: Generation,
    **options: Any,
) -> TransferReport:
    progress, seed = generation.progress_bar.is_enabled and fabric.is_global_zero, generation.seed
    fitting_options = {"seed": seed, "device": fabric.device, "progress": progress}
    fitting = FittingContext(
        surrogate_data, lambda: (_combine_loaders(loader).flattened[0], True), adapter, fitting_options
    )
    models = RunModels(ModelRegistry(adapter.mean, adapter.std), fabric.device, fitting)
    models.add_surrogates("evaluation", surrogates)
    models.add_victims(victims)
    create_audit = partial(Audit, models=models, create_sources=generation.create_sources, **options)
    return run_audit(fabric, loader, adapter, seed, progress, create_audit)


def transfer_report(
    loader: Iterable[Any],
    *,
    surrogates: Models,
    victims: Models | None = None,
    attack: Attacks | None = None,
    eps: float | str | None = None,
    surrogate_data: Iterable[Any] | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    image_key: Key | None = None,
    label_key: Key | None = None,
    target_key: Key | None = None,
    partners: tuple[Tensor, Tensor] | None = None,
    max_images: int | None = None,
    seed: int = 0,
    devices: int | list[int] = 1,
    accelerator: str = "auto",
    resume_dir: str | Path | None = None,
    as_8_bit: bool = False,
    bit_depth: int | None = None,
    on_examples: ExampleSink | None = None,
    progress: bool = True,
) -> TransferReport:
    """Generate examples once for each attack and surrogate, and score every victim.

    Args:
        loader: Batches of images, with or without labels.
        surrogates: Models to make examples on, or ``"auto"`` for a pool fitted to the classes.
        victims: Models to score; the surrogates by default.
        attack: A name, an attack, any ``(model, x, y)`` callable, or a list or dict of those. By default US-MM,
            ``StrongTransfer`` and MI-FGSM.
        eps: The budget of the default attacks and of those given by name.
        surrogate_data: A loader to fit surrogates on; ``loader`` by default.
        mean: The mean that batches are already normalised with.
        std: The standard deviation that batches are already normalised with.
        image_key: Where a batch holds its images: a key, an index, or a list of those for nested batches.
        label_key: Where it holds its labels.
        target_key: Where it holds the classes that targeted attacks aim for. By default, the label's next class.
        partners: ``(pixels, labels)`` for mixing attacks. By default a sample of the data.
        max_images: The most images to score, spread evenly over the loader.
        seed: The source of all randomness.
        devices: How many GPUs or CPU processes, or which GPUs. More than one are spawned, so a script needs the
            ``if __name__ == "__main__"`` guard.
        accelerator: Lightning's accelerator.
        resume_dir: A directory for finished work, which a later call with the same data and settings does not redo.
        as_8_bit: Round examples to what an image file can hold before scoring them. The images must be 8-bit too.
        bit_depth: The same for files with another number of bits per sample, such as 16.
        on_examples: Called with (attack, surrogate, indices in the loader, pixels) for each newly made batch.
        progress: Whether to show progress bars on a terminal.

    Returns:
        The report, with a headline for each victim and budget, and a cell for each attack, surrogate and victim.

    Raises:
        ValueError: If there is no victim or image, or if the arguments or the batches are inconsistent.

    Examples:
        >>> import torch
        >>> from usmm_lightning import transfer_report
        >>> surrogate, victim = (torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2)) for _ in range(2))
        >>> batches = [(torch.rand(8, 3, 4, 4), torch.arange(8) % 2)]
        >>> report = transfer_report(batches, surrogates=[surrogate], victims={"mine": victim}, attack="fgsm")
        >>> report.headlines[0].victim, report.headlines[0].counts.n
        ('mine', 8)
    """
    victims = surrogates if victims is None else victims
    if not (named_victims := list_models(victims)) or any(model == AUTO for _, model in named_victims):
        raise ValueError("transfer_report needs victims: the models to audit. 'auto' is only a pool of surrogates.")
    check_count("max_images", max_images)
    check_count("bit_depth", bit_depth)
    bit_depth = bit_depth or (8 if as_8_bit else None)
    eps = None if eps is None else parse_fraction(eps, "eps")
    attacks = build_evaluation_attacks(attack, eps)
    if resume_dir is not None and not all(isinstance(item, Attack) for item in attacks.values()):
        raise ValueError(
            "resume_dir cannot tell whether an external attack's settings have changed. Run that attack without it."
        )
    # Piped output gets no control codes.
    bar = SimpleNamespace(is_enabled=progress and (sys.stdout.isatty() or "ipykernel" in sys.modules))
    audit_models = partial(
        _audit_models,
        loader=loader,
        surrogates=surrogates,
        victims=victims,
        surrogate_data=surrogate_data,
        adapter=BatchAdapter(BatchReader(image_key, label_key, target_key), *parse_channel_statistics(mean, std)),
        generation=Generation(attacks, eps, seed, bar, ExampleCache(0), bit_depth=bit_depth, sink=on_examples),
        partners=partners,
        max_images=max_images,
        chunk_size=get_min_chunk_size(attacks),
        store=ResultStore(None if resume_dir is None else Path(resume_dir)),
    )
    report = _launch(audit_models, accelerator, devices)
    if not len(report.get_predictions()):
        cause = "an exhausted iterator" if isinstance(loader, Iterator) else "empty"
        raise ValueError(f"Nothing was scored: the loader is {cause}. Pass a DataLoader or a list of batches.")
    return report
