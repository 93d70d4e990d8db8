"""Running every victim on one batch of clean images, and on every source's examples of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.buffer import ImageBuffer
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.budgets import Budget, get_declared_budget
from usmm_lightning.evaluation.diagnostics import EvaluationDiagnostics
from usmm_lightning.evaluation.gallery import GALLERY_IMAGES, Example
from usmm_lightning.evaluation.predictions import INVALID, PredictionTable
from usmm_lightning.evaluation.sources import ExampleRequest, ExampleSource
from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.evaluation.white_box import is_white_box
from usmm_lightning.utils.labels import NO_CLASS, check_labels
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators
from usmm_lightning.utils.store import ResultStore

MIN_CONTROL_IMAGES, MAX_CONTROL_IMAGES, MAX_CONTROL_BYTES = 64, 512, 2**26


@dataclass
class Evaluator:
    sources: list[ExampleSource]
    victims: dict[str, Victim]
    chunk_size: int | None = None
    seed: int = 0
    store: ResultStore = field(default_factory=ResultStore)
    diagnostics: EvaluationDiagnostics = field(default_factory=EvaluationDiagnostics)
    examples: list[Example] = field(default_factory=list)
    control_images: ImageBuffer | None = None
    last_request: ExampleRequest | None = None

    def get_settings(self) -> list[dict[str, Any]]:
        """Each source's settings, with the measured ``max_change`` if it declares no budget."""
        changes = {name: {"max_change": change} for name, change in self.diagnostics.max_changes.items()}
        return [source.settings | changes.get(source.attack_name, {}) for source in self.sources]

    def is_white_box(self, source: int, victim: str) -> bool:
        return self.diagnostics.white_box.get((self.sources[source].surrogate_name, victim), False)

    def find_victims_at_chance(self, table: PredictionTable) -> list[str]:
        if not (self.diagnostics.labelled and (class_count := self.diagnostics.class_count)):
            return []
        counts = {name: table.select_cell(0, column).count_clean() for column, name in enumerate(self.victims)}
        return [name for name in counts if counts[name].is_at_chance(class_count)]

    def concatenate(self, tables: list[PredictionTable]) -> PredictionTable:
        return PredictionTable.concatenate(tables, len(self.sources), len(self.victims))

    def append_table(self, tables: list[PredictionTable], table: PredictionTable) -> None:
        """Merge tables of similar length, since many small tensors would fragment the heap that images reuse."""
        tables.append(table)
        while len(tables) > 1 and len(tables[-2]) < 2 * len(tables[-1]):
            tables[-2:] = [self.concatenate(tables[-2:])]

    def evaluate(
        self, images: ImageBatch, pool: ImageBatch | None, sample: ImageBatch | None, padding: Tensor | None
    ) -> PredictionTable:
        """``pool`` holds partners, ``sample`` checks surrogates, and ``padding`` fills a short batch."""
        diagnostics, predict = self.diagnostics, partial(self._predict, images=images, padding=padding)
        clean = self._get_or_compute(lambda: images.content_hash, images, partial(predict, images.x))["predictions"]
        self._check_classes(images)
        if not diagnostics.white_box:
            self._find_white_box_pairs(images.x if padding is None else padding)
        self._add_nan_notes(clean)
        request, adversarial = ExampleRequest(images, diagnostics.class_count, pool, sample), []
        gallery_count = min(len(images), GALLERY_IMAGES - len(self.examples) // len(self.sources))
        for source in self.sources:
            if label_check := source.check_labels(request):
                diagnostics.label_checks[source.surrogate_name] = label_check
                diagnostics.add_notes(*label_check.describe(source.surrogate_name))
            compute = partial(self._evaluate_source, source, request, predict, gallery_count)
            result = self._get_or_compute(partial(source.get_key, request), images, compute)
            self._add_nan_notes(result["predictions"])
            if source.info.eps is None:
                diagnostics.add_change(source.attack_name, result["max_change"])
            adversarial.append(result["predictions"].masked_fill(~result["valid"], INVALID))
            for row, x in enumerate(result["gallery"][:gallery_count]):
                pairs = zip(clean[:, row].tolist(), result["predictions"][:, row].tolist(), strict=True)
                label = int(images.classes[row]) if images.labelled else None
                original, predictions = request.pixels[row].cpu().clone(), dict(zip(self.victims, pairs, strict=True))
                self.examples.append(
                    Example(source.attack_name, source.surrogate_name, original, x, label, predictions)
                )
        if self.control_images is None:
            capacity = min(MAX_CONTROL_IMAGES, max(MIN_CONTROL_IMAGES, MAX_CONTROL_BYTES // images.x[0].nbytes))
            self.control_images = ImageBuffer(capacity)
        self.control_images.add(images)
        self.last_request = request
        labels = targets = torch.full((len(images),), NO_CLASS)
        if images.labelled:
            labels = images.classes.cpu()
        if targeted_source := next((source for source in self.sources if source.info.targeted), None):
            targets = images.get_targets(targeted_source.get_class_count(request)).cpu()
            if images.targets is None:
                diagnostics.add_notes("No targets were given, so targeted attacks aimed for the next class.")
        return PredictionTable(images.get_ids(), images.get_indices(), labels, targets, clean, torch.stack(adversarial))

    def _get_or_compute(
        self, get_key: Callable[[], str | None], images: ImageBatch, compute: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        def get_full_key() -> object:
            identities = {name: victim.identity for name, victim in self.victims.items()}
            key = get_key() if all(identities.values()) else None
            return key and (key, identities, images.get_indices().tolist(), self.seed)

        return self.store.get_or_compute(get_full_key, compute)

    def _evaluate_source(
        self,
        source: ExampleSource,
        request: ExampleRequest,
        predict: Callable[[Tensor], dict[str, Any]],
        gallery_count: int,
    ) -> dict[str, Any]:
        (x, valid), budget = source.get_examples(request), get_declared_budget(source.settings)
        change = (budget or Budget("linf", 1)).measure(x - request.pixels)
        if budget and not budget.allows(change - source.get_rounding_error(request)):
            raise ValueError(
                f"{source.attack_name} made an example of {Budget(budget.norm, change)}, over eps={budget}. Set the "
                "attack's own budget to that eps, or raise eps."
            )
        result = predict(request.restore_overshoot(x))
        return result | {"gallery": x[:gallery_count].to("cpu", copy=True), "valid": valid, "max_change": change}

    def _predict(self, x: Tensor, images: ImageBatch, padding: Tensor | None) -> dict[str, Any]:
        # A randomised victim draws anew for each batch, but equally for its clean and adversarial versions.
        with seed_global_generators(derive_seed(self.seed, images.get_ids().tolist()), x.device):
            predictions = [victim.predict(x, self.chunk_size, padding) for victim in self.victims.values()]
        return {"predictions": torch.stack(predictions).cpu()}

    def _find_white_box_pairs(self, x: Tensor) -> None:
        for surrogate, source in {source.surrogate_name: source for source in self.sources}.items():
            for name, victim in self.victims.items():
                self.diagnostics.white_box[surrogate, name] = is_white_box(source, victim, x)

    def _add_nan_notes(self, predictions: Tensor) -> None:
        for name, row in zip(self.victims, predictions, strict=True):
            if NO_CLASS in row:
                self.diagnostics.add_notes(f"{name} returned NaN for some images; they count as misclassified.")

    def _check_classes(self, images: ImageBatch) -> None:
        diagnostics = self.diagnostics
        diagnostics.properties = {name: victim.get_properties(images.x) for name, victim in self.victims.items()}
        class_counts = {name: found.class_count for name, found in diagnostics.properties.items() if found.class_count}
        diagnostics.labelled &= images.labelled
        if not images.labelled:
            diagnostics.add_notes("There were no labels: success means that a victim's prediction changed.")
        elif len(set(class_counts.values())) > 1:
            raise ValueError(
                f"The victims have different numbers of classes, {class_counts}. Map them with Classifier(classes=...)."
            )
        elif class_counts:
            name, class_count = next(iter(class_counts.items()))
            check_labels(images.classes, class_count, name)
