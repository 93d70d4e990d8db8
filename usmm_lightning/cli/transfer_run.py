"""The run behind ``usmm transfer`` and ``usmm craft``."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.spawn import ProcessRaisedException
from torch.utils.data import DataLoader, default_collate

from usmm_lightning.attacks import Attack, make_attack
from usmm_lightning.callback.transfer import transfer_report
from usmm_lightning.cli import inputs, output
from usmm_lightning.cli.arguments import AUTO, DEFAULT_EPS
from usmm_lightning.cli.models import choose_channel_count, get_class_names, load_models, probe_classifier
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader
from usmm_lightning.data.dataset import ImageFiles
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.image_files import MAX_ATTACKED_SIDE, read_image
from usmm_lightning.data.listing import Listing, Record
from usmm_lightning.data.partners import MAX_POOL_IMAGES
from usmm_lightning.data.resizing import MAX_NATIVE_SIDE, choose_resize, get_common_size
from usmm_lightning.data.sampling import sample_stratified_indices
from usmm_lightning.evaluation.sources import ExampleSink
from usmm_lightning.loading.loaded_network import ResizeRecipe, Size
from usmm_lightning.metrics.gradcam import add_grad_cam
from usmm_lightning.models import Classifier, Ensemble
from usmm_lightning.reporting import TransferReport
from usmm_lightning.surrogates.resolution import FittingContext, resolve_surrogates
from usmm_lightning.surrogates.surrogate import Surrogate
from usmm_lightning.transforms.partners import Partners
from usmm_lightning.utils.hashing import compute_hash

FITTING_BATCH_SIZE = 64
MAX_LISTED_CLASSES = 10


def _build_attacks(arguments: Namespace) -> dict[str, Attack]:
    options = {name: getattr(arguments, name) for name in ("steps", "copies", "norm", "targeted", "chunk_size")}
    options = {name: value for name, value in options.items() if value is not None}
    if arguments.norm == "l2" and arguments.eps is None:
        raise ValueError(f"--norm l2 needs --eps, such as --eps 0.5. The default of {DEFAULT_EPS} is for --norm linf.")
    attacks, budgets = {}, arguments.eps or [DEFAULT_EPS]
    for name in arguments.attacks:
        for eps in budgets:
            attack = make_attack(name, eps=eps, **options)
            attacks[type(attack).__name__.lower() + (f"@{eps}" if len(budgets) > 1 else "")] = attack
    return attacks


def _check_arguments(arguments: Namespace) -> None:
    if AUTO in (arguments.victims or arguments.surrogates):
        raise ValueError(f"`{AUTO}` is a pool of surrogates. Name the models to score with --victims.")
    output.check_outside(arguments.out, arguments.data, arguments.surrogate_data)


def _check_native_sizes(records: list[Record], sizes: list[Size]) -> None:
    for record, (height, width) in zip(records, sizes, strict=True):
        if height * width > MAX_ATTACKED_SIDE**2:
            raise ValueError(
                f"{record.path} would be attacked at {width} x {height}, over the limit of "
                f"{MAX_ATTACKED_SIDE**2:,} pixels. Pass --size."
            )


def _check_targets(records: list[Record], arguments: Namespace) -> None:
    untargeted = [record for record in records if record.target is None]
    if arguments.targeted and 0 < len(untargeted) < len(records):
        raise ValueError(f"{untargeted[0].name} has no target in {arguments.labels}, but other images have. Add one.")


def _sample_records(records: list[Record], count: int | None, seed: int) -> list[Record]:
    if count is None or count >= len(records):
        return records
    return [records[index] for index in sample_stratified_indices(len(records), count, seed).tolist()]


@dataclass
class TransferRun:
    """A checked run. With ``is_craft``, several surrogates are one ensemble and images keep their own size."""

    arguments: Namespace
    is_craft: bool
    attacks: dict[str, Attack]
    surrogates: dict[str, Classifier]
    victims: dict[str, Classifier]
    listing: Listing
    records: list[Record]
    fitting_records: list[Record]
    resize: ResizeRecipe | None
    files: inputs.FileProperties
    channel_count: int

    @staticmethod
    def prepare(arguments: Namespace, is_craft: bool = False) -> "TransferRun":
        attacks = _build_attacks(arguments)
        _check_arguments(arguments)
        probe_size = (arguments.size,) * 2 if arguments.size else inputs.get_probe_size(arguments.data)
        surrogate_specs = [spec for spec in arguments.surrogates if spec != AUTO]
        models = load_models(surrogate_specs + (arguments.victims or []), arguments)
        surrogates, victims = (
            [models[spec] for spec in specs] for specs in (surrogate_specs, arguments.victims or surrogate_specs)
        )
        listing = inputs.list_data(arguments, victims, probe_size)
        records = _sample_records(listing.records, arguments.limit, arguments.seed)
        _check_targets(records, arguments)
        files = inputs.inspect_images(records, victims[0].classifier)
        sizes = files.sizes
        if is_craft and not arguments.size:
            resize = None
            _check_native_sizes(records, sizes)
        else:
            resize = choose_resize(records, sizes, arguments.size, victims, surrogates)
        size = resize.size if resize else sizes[0]
        class_counts = {model.classifier: probe_classifier(model.classifier, size) for model in models.values()}
        class_count = class_counts[victims[0].classifier]
        has_other_classes = any(
            model.needs_head or (model.fit_to_classes and class_counts[model] != class_count)
            for model in (surrogate.classifier for surrogate in surrogates)
        )
        fitting_records = []
        if AUTO in arguments.surrogates or arguments.surrogate_data or has_other_classes:
            fitting_records = inputs.list_fitting_data(arguments, listing, class_count, get_class_names(victims))
        named_surrogates, named_victims = (
            {model.classifier.name: model.classifier for model in group} for group in (surrogates, victims)
        )
        return TransferRun(
            arguments,
            is_craft,
            attacks,
            named_surrogates,
            named_victims,
            listing,
            records,
            fitting_records,
            resize,
            files,
            choose_channel_count(victims, surrogates, prefers_grey=is_craft and files.is_grey),
        )

    @cached_property
    def batch_size(self) -> int:
        return inputs.get_batch_size(self.arguments, {self.resize.size} if self.resize else set(self.files.sizes))

    @cached_property
    def _uniform_resize(self) -> ResizeRecipe:
        """For the partners and the fitting data, which need one bounded size even if the attacked images have none."""
        size = self.resize.size if self.resize else get_common_size(self.files.sizes) or max(self.files.sizes)
        if self.resize and max(size) <= MAX_NATIVE_SIDE:
            return self.resize
        return ResizeRecipe((min(size[0], MAX_NATIVE_SIDE), min(size[1], MAX_NATIVE_SIDE)))

    def _get_reader(self, resize: ResizeRecipe | None) -> Callable[[Path], Tensor]:
        return partial(read_image, channel_count=self.channel_count, recipe=resize)

    @cached_property
    def _partners(self) -> Partners | None:
        """From the whole directory, so that a small --limit weakens no attack."""
        all_records = self.listing.records
        if all_records[0].label is None or not any(attack.needs_partners for attack in self.attacks.values()):
            return None
        selected = dict.fromkeys(
            [all_records[0], *_sample_records(all_records, MAX_POOL_IMAGES, self.arguments.seed + 1), all_records[-1]]
        )
        images = torch.stack([self._get_reader(self._uniform_resize)(record.path) for record in selected])
        return images, torch.tensor([record.label for record in selected])

    def get_settings(self) -> dict[str, Any]:
        """Everything that determines the results."""
        settings = {name: getattr(self.arguments, name) for name in ("command", "seed", "devices")}
        settings["data"] = compute_hash(self._partners or [], self.files.content_hash)
        fitting_files = inputs.inspect_images(self.fitting_records, next(iter(self.victims.values())))
        settings["surrogate data"] = fitting_files.content_hash if self.fitting_records else None
        settings["resize"] = self.resize and asdict(self.resize)
        settings["batch size"] = self.batch_size
        settings["attacks"] = {name: attack.settings() for name, attack in self.attacks.items()}
        for role, models in (("surrogates", self.surrogates), ("victims", self.victims)):
            settings[role] = {name: model.compute_identity() for name, model in models.items()}
        if AUTO in self.arguments.surrogates:
            settings["surrogates"][AUTO] = AUTO
        return settings

    def _get_surrogate_arguments(self) -> dict[str, Any]:
        images = ImageFiles(self.fitting_records, self._get_reader(self._uniform_resize))
        loader = DataLoader(images, FITTING_BATCH_SIZE) if self.fitting_records else None
        if self.is_craft:
            surrogate = self._build_craft_surrogate(loader)
            return {"surrogates": {surrogate.name: surrogate}}
        surrogates: Any = self.surrogates | ({AUTO: AUTO} if AUTO in self.arguments.surrogates else {})
        return {"surrogates": surrogates} | ({} if loader is None else {"surrogate_data": loader})

    def _build_craft_surrogate(self, loader: DataLoader[Any] | None) -> Classifier:
        """One example is saved per image, so the surrogates are fitted here and attacked as one ensemble."""
        members = list(self.surrogates.values())
        if loader is not None:
            arguments, size = self.arguments, self._uniform_resize.size
            options = {
                "seed": arguments.seed,
                "device": None if arguments.accelerator == "auto" else arguments.accelerator,
            }
            context = FittingContext(loader, lambda: (loader, False), BatchAdapter(BatchReader(), None, None), options)
            x, labels = default_collate([loader.dataset[0]])
            sample = ImageBatch(x, labels, labelled=True)
            resolved = resolve_surrogates(
                {name: Surrogate(model) for name, model in self.surrogates.items()},
                "evaluation" if AUTO in arguments.surrogates else None,
                sample.x,
                probe_classifier(next(iter(self.victims.values())), size),
                lambda: sample,
                context,
            )
            # The pool's first surrogate is its ensemble.
            members = [surrogate.model for surrogate in resolved.values()][: len(members) + 1]
            self.listing.notes.extend(context.notes)
        return Ensemble(members) if len(members) > 1 else members[0]

    def run(self, on_examples: ExampleSink | None = None) -> TransferReport:
        arguments = self.arguments
        has_targets = arguments.targeted and self.records[0].target is not None
        images = ImageFiles(self.records, self._get_reader(self.resize), has_targets)
        try:
            report = transfer_report(
                DataLoader(images, self.batch_size),
                **self._get_surrogate_arguments(),
                victims=self.victims,
                attack=self.attacks,
                devices=arguments.devices,
                accelerator=arguments.accelerator,
                resume_dir=arguments.out / output.PROGRESS,
                bit_depth=self.files.bit_depth,
                on_examples=on_examples,
                progress=sys.stdout.isatty(),
                partners=self._partners,
                target_key=2 if has_targets else None,
                seed=arguments.seed,
            )
        except ProcessRaisedException as error:
            raise ValueError(f"A worker process failed: {str(error).strip().splitlines()[-1]}") from error
        report.class_names = self.listing.class_names
        report.notes += self._get_notes()
        add_grad_cam(report, self.victims)
        return report

    def _get_notes(self) -> list[str]:
        notes, total_count = list(self.listing.notes), len(self.listing.records)
        if len(self.records) < total_count:
            notes.append(f"{len(self.records)} of {total_count} images, stratified over the classes.")
        if labels := sorted({r.label or 0 for r in self.listing.records} - {r.label or 0 for r in self.records}):
            listed = ", ".join(map(str, labels[:MAX_LISTED_CLASSES])) + ("..." if labels[MAX_LISTED_CLASSES:] else "")
            notes.append(f"--limit left {len(labels)} class(es) without an image: {listed}.")
        if (resize := self.resize) and (resize.mode != "fit" or set(self.files.sizes) != {resize.size}):
            crop = "" if resize.mode == "fit" else f", with crop_pct {resize.crop_fraction:.3g}"
            notes.append(f"Images were resized to {resize.size[1]} x {resize.size[0]}{crop}.")
        if self.is_craft and self.channel_count == 3 and self.files.grey_count:
            notes.append(f"{self.files.grey_count} grey images were attacked and saved in RGB, like the others.")
        return notes
