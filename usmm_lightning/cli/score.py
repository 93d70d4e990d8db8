"""``usmm score``: victims against examples that were saved earlier, by any tool."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from usmm_lightning.callback.transfer import run_audit
from usmm_lightning.cli import inputs, output
from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.cli.models import load_models
from usmm_lightning.data import pairing
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader
from usmm_lightning.data.listing import select_split
from usmm_lightning.data.pairing import Pair
from usmm_lightning.evaluation.audit import Audit
from usmm_lightning.evaluation.models import RunModels
from usmm_lightning.evaluation.sources import DirectorySource
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size
from usmm_lightning.metrics.gradcam import add_grad_cam
from usmm_lightning.models import Classifier
from usmm_lightning.models.loaded_model import LoadedModel
from usmm_lightning.reporting import TransferReport
from usmm_lightning.surrogates.registry import ModelRegistry


def _is_craft_output(directory: Path) -> bool:
    return (directory / output.SETTINGS).is_file() and (directory / "report.json").is_file()


def _create_source(directory: Path, paths: list[Path]) -> DirectorySource:
    """``usmm craft`` saves a report beside its examples; other tools' examples are of unknown origin."""
    if not _is_craft_output(directory):
        name = directory.resolve().name
        return DirectorySource(name, "unknown", {"method": "saved examples"}, {"weights": "unknown"}, paths)
    report = TransferReport.load(directory / "report.json")
    cell = report.cells[0]
    return DirectorySource(
        cell.attack, cell.surrogate, report.attacks[cell.attack], report.models[cell.surrogate], paths
    )


def _get_resizer(directory: Path, resized_pairs: list[Pair], victims: list[LoadedModel]) -> pairing.Resizer | None:
    """``usmm craft`` records its resize; that of another tool is inferred."""
    if not resized_pairs:
        return None
    if _is_craft_output(directory) and (stored := output.read_settings(directory).get("resize")):
        return partial(pairing.resize_by_recipe, ResizeRecipe(**stored))
    return pairing.infer_resizer(resized_pairs, [victim.resize for victim in victims if victim.resize])


def _score_pairs(
    arguments: Namespace,
    victims: dict[str, Classifier],
    pairs: list[Pair],
    sizes: set[Size],
    resizer: pairing.Resizer | None,
) -> TransferReport:
    has_labels, has_targets = pairs[0].clean.label is not None, all(pair.clean.target is not None for pair in pairs)

    def load_batch(batch: list[Pair]) -> Any:
        columns = [torch.stack([pairing.load_clean_image(pair, resizer) for pair in batch])]
        labels, targets = torch.tensor([(pair.clean.label or 0, pair.clean.target or 0) for pair in batch]).T
        return [*columns, labels, targets] if has_labels else columns

    loader: Any = DataLoader(pairs, inputs.get_batch_size(arguments, sizes), collate_fn=load_batch)  # type: ignore[arg-type]
    source = _create_source(arguments.adversarial, [pair.example.path for pair in pairs])
    fabric = Fabric(accelerator=arguments.accelerator, devices=1)
    models = RunModels(ModelRegistry(None, None), fabric.device)
    models.add_victims(victims)
    adapter = BatchAdapter(BatchReader(target_key=2 if has_targets else None), None, None)
    create_audit = partial(Audit, models=models, create_sources=lambda _: [source])
    report = run_audit(fabric, loader, adapter, 0, sys.stdout.isatty(), create_audit)
    report.seed = None
    report.notes.append(f"The largest change to a pixel is {255 * source.max_change:.0f}/255.")
    return report


def run(arguments: Namespace) -> None:
    output.check_outside(arguments.out, arguments.data, arguments.adversarial)
    probe_size = inputs.get_probe_size(arguments.adversarial)
    models = list(load_models(arguments.victims, arguments).values())
    victims = {model.classifier.name: model.classifier for model in models}
    listing = inputs.list_data(arguments, models, probe_size)
    is_split = listing.directory != arguments.data
    pairs = pairing.match_examples(listing, select_split(arguments.adversarial) if is_split else arguments.adversarial)
    clean_sizes, clean_hash = inputs.inspect_images([pair.clean for pair in pairs])
    sizes, example_hash = inputs.inspect_images([pair.example for pair in pairs])
    resized_pairs = [pair for pair, before, after in zip(pairs, clean_sizes, sizes, strict=True) if before != after]
    resizer = _get_resizer(arguments.adversarial, resized_pairs, models)
    identities = {name: model.compute_identity() for name, model in victims.items()}
    settings = {"command": "score", "data": clean_hash, "examples": example_hash, "victims": identities}
    with output.lock_directory(arguments.out, settings):
        report = _score_pairs(arguments, victims, pairs, set(sizes), resizer)
        report.class_names = listing.class_names
        report.notes += listing.notes
        if len(pairs) < len(listing.records):
            report.notes.append(f"{len(pairs)} of the {len(listing.records)} clean images have an example.")
        add_grad_cam(report, victims)
        output.publish_report(report, arguments.out)
    check_threshold(report, arguments.fail_under)
