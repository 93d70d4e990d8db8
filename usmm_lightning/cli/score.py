"""``usmm score``: victims against examples that were saved earlier, by any tool."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from tqdm.auto import tqdm

from usmm_lightning.callback.transfer import suppress_lightning_messages
from usmm_lightning.cli import inputs, output
from usmm_lightning.cli.gate import check_threshold
from usmm_lightning.cli.models import load_models
from usmm_lightning.data import pairing
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.listing import select_split
from usmm_lightning.data.pairing import Pair
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.model_entry import ModelEntry
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.sources import DirectorySource, SourceInfo
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size
from usmm_lightning.loading.specification import LoadedModel
from usmm_lightning.metrics.gradcam import add_grad_cam
from usmm_lightning.models import Classifier
from usmm_lightning.reporting import TransferReport
from usmm_lightning.reporting.builder import build_report


def _is_craft_output(directory: Path) -> bool:
    return (directory / output.SETTINGS).is_file() and (directory / "report.json").is_file()


def _read_source_info(directory: Path) -> SourceInfo:
    """``usmm craft`` saves a report beside its examples; other tools' examples are of unknown origin."""
    if not _is_craft_output(directory):
        return SourceInfo(directory.resolve().name, "unknown", {"method": "saved examples"}, {"weights": "unknown"})
    report = TransferReport.load(directory / "report.json")
    cell = report.cells[0]
    return SourceInfo(cell.attack, cell.surrogate, report.attacks[cell.attack], report.models[cell.surrogate])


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
    with suppress_lightning_messages():
        device = Trainer(accelerator=arguments.accelerator, devices=1, logger=False).strategy.root_device
    source = DirectorySource(_read_source_info(arguments.adversarial), [pair.example.path for pair in pairs])
    evaluator = Evaluator([source], {name: ModelEntry(model.to(device)) for name, model in victims.items()})
    has_targets, tables = all(pair.clean.target is not None for pair in pairs), list[PredictionTable]()
    batches = torch.arange(len(pairs)).split(inputs.get_batch_size(arguments, sizes))
    for indices in tqdm(batches, "Scoring", delay=1, leave=False, disable=None):
        records = [pairs[index].clean for index in indices]
        x = torch.stack([pairing.load_clean_image(pairs[index], resizer) for index in indices]).to(device)
        labels, targets = torch.tensor([(record.label or 0, record.target or 0) for record in records]).to(device).T
        images = ImageBatch(x, labels, records[0].label is not None, targets if has_targets else None)
        evaluator.append_table(tables, evaluator.evaluate(images.identify(indices)))
    evaluator.add_notes(f"The largest change to a pixel is {255 * source.max_change:.0f}/255.")
    return build_report(evaluator, evaluator.concatenate(tables))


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
