"""``usmm score``: victims against examples that were saved earlier, by any tool."""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.utils.data import DataLoader

from usmm_lightning.callback.transfer import run_audit
from usmm_lightning.cli import inputs, output
from usmm_lightning.cli.crafted import CraftRecord, read_craft_record
from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.cli.models import choose_channel_count, load_models, probe_classifier
from usmm_lightning.data import pairing
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader
from usmm_lightning.data.listing import select_split
from usmm_lightning.data.pairing import Pair
from usmm_lightning.evaluation.audit import Audit
from usmm_lightning.evaluation.models import RunModels
from usmm_lightning.evaluation.sources import DirectorySource
from usmm_lightning.metrics.gradcam import add_grad_cam
from usmm_lightning.models import Classifier
from usmm_lightning.models.loaded_model import LoadedModel
from usmm_lightning.reporting import TransferReport
from usmm_lightning.surrogates.registry import ModelRegistry


def _create_source(directory: Path, paths: list[Path], craft: CraftRecord | None) -> DirectorySource:
    """Another tool's examples are of unknown origin, and all count as valid."""
    if craft is None:
        name = directory.resolve().name
        return DirectorySource(name, "unknown", {"method": "saved examples"}, {"weights": "unknown"}, paths, set())
    cell = craft.report.cells[0]
    settings, description = craft.report.attacks[cell.attack], craft.report.models[cell.surrogate]
    return DirectorySource(cell.attack, cell.surrogate, settings, description, paths, craft.invalid_paths)


def _get_resizer(
    resized_pairs: list[Pair], craft: CraftRecord | None, victims: list[LoadedModel], channel_count: int
) -> pairing.Resizer | None:
    """``usmm craft`` records its resize; that of another tool is inferred."""
    if not resized_pairs:
        return None
    if craft and craft.resize:
        return partial(pairing.resize_by_recipe, craft.resize)
    return pairing.infer_resizer(resized_pairs, [victim.resize for victim in victims if victim.resize], channel_count)


def _score_pairs(
    arguments: Namespace,
    victims: dict[str, Classifier],
    pairs: list[Pair],
    batch_size: int,
    load_clean_image: Callable[[Pair], Tensor],
    source: DirectorySource,
) -> TransferReport:
    has_labels, has_targets = pairs[0].clean.label is not None, all(pair.clean.target is not None for pair in pairs)

    def load_batch(batch: list[Pair]) -> Any:
        columns = [torch.stack([load_clean_image(pair) for pair in batch])]
        labels, targets = torch.tensor([(pair.clean.label or 0, pair.clean.target or 0) for pair in batch]).T
        return [*columns, labels, targets] if has_labels else columns

    loader: Any = DataLoader(pairs, batch_size, collate_fn=load_batch)  # type: ignore[arg-type]
    fabric = Fabric(accelerator=arguments.accelerator, devices=1)
    models = RunModels(ModelRegistry(None, None), fabric.device)
    models.add_victims(victims)
    adapter = BatchAdapter(BatchReader(target_key=2 if has_targets else None), None, None)
    create_audit = partial(Audit, models=models, create_sources=lambda _: [source])
    report = run_audit(fabric, loader, adapter, 0, sys.stdout.isatty(), create_audit)
    report.seed = None
    report.notes.append(f"The largest change to a pixel is {255 * source.max_change:.3g}/255.")
    return report


def run(arguments: Namespace) -> None:
    output.check_outside(arguments.out, arguments.data, arguments.adversarial)
    probe_size = inputs.get_probe_size(arguments.adversarial)
    craft = read_craft_record(arguments.adversarial)
    models = list(load_models(arguments.victims, arguments).values())
    for model in models:
        probe_classifier(model.classifier, probe_size)
    victims = {model.classifier.name: model.classifier for model in models}
    listing = inputs.list_data(arguments, models, probe_size)
    is_split = listing.directory != arguments.data
    pairs = pairing.match_examples(listing, select_split(arguments.adversarial) if is_split else arguments.adversarial)
    clean = inputs.inspect_images([pair.clean for pair in pairs], models[0].classifier)
    examples = inputs.inspect_images([pair.example for pair in pairs], models[0].classifier)
    channel_count = choose_channel_count(models, [], prefers_grey=examples.is_grey)
    resized = [pair for pair, before, after in zip(pairs, clean.sizes, examples.sizes, strict=True) if before != after]
    resizer = _get_resizer(resized, craft, models, channel_count)
    load_clean_image = partial(pairing.load_clean_image, resize=resizer, channel_count=channel_count)
    source = _create_source(arguments.adversarial, [pair.example.path for pair in pairs], craft)
    settings: dict[str, Any] = {"command": "score", "data": clean.content_hash, "examples": examples.content_hash}
    settings["victims"] = {name: model.compute_identity() for name, model in victims.items()}
    with output.lock_directory(arguments.out, settings):
        batch_size = inputs.get_batch_size(arguments, set(examples.sizes))
        report = _score_pairs(arguments, victims, pairs, batch_size, load_clean_image, source)
        if craft:
            report.checks = craft.failed_checks + report.checks
        report.class_names = listing.class_names
        report.notes += listing.notes
        if len(pairs) < len(listing.records):
            report.notes.append(f"{len(pairs)} of the {len(listing.records)} clean images have an example.")
        add_grad_cam(report, victims)
        output.publish_report(report, arguments.out)
    check_threshold(report, arguments.fail_under)
