"""Running every victim on clean images and on every source's examples."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.buffer import ImageBuffer
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.budgets import Budget, get_declared_budget
from usmm_lightning.evaluation.gallery import GALLERY_IMAGES, Example
from usmm_lightning.evaluation.model_entry import ModelEntry
from usmm_lightning.evaluation.predictions import INVALID, PredictionTable
from usmm_lightning.evaluation.sources import ExampleRequest, ExampleSource
from usmm_lightning.evaluation.store import ResultStore
from usmm_lightning.evaluation.summary import Summary
from usmm_lightning.utils.labels import NO_CLASS, check_labels, predict_from_logits
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

CONTROL_IMAGES = 64


@dataclass
class Evaluator:
    sources: list[ExampleSource]
    victims: dict[str, ModelEntry]
    chunk_size: int | None = None
    seed: int = 0
    store: ResultStore = field(default_factory=ResultStore)
    summary: Summary = field(default_factory=Summary)
    examples: list[Example] = field(default_factory=list)
    control_images: ImageBuffer = field(default_factory=lambda: ImageBuffer(CONTROL_IMAGES))

    def add_notes(self, *notes: str) -> None:
        self.summary.add_notes(*notes)

    def get_settings(self) -> list[dict[str, Any]]:
        """Each source's settings, with the measured ``max_change`` if it declares no budget."""
        changes, infos = self.summary.max_changes, (source.info for source in self.sources)
        return [i.settings | ({"max_change": changes[i.attack]} if i.attack in changes else {}) for i in infos]

    def is_white_box(self, source: int, victim: ModelEntry) -> bool:
        return not set(victim.fingerprints).isdisjoint(self.sources[source].info.description.get("sha256", []))

    def concatenate(self, tables: list[PredictionTable]) -> PredictionTable:
        return PredictionTable.concatenate(tables, len(self.sources), len(self.victims))

    def append_table(self, tables: list[PredictionTable], table: PredictionTable) -> None:
        """Merge tables of similar length, since many small tensors would fragment the heap that images reuse."""
        tables.append(table)
        while len(tables) > 1 and len(tables[-2]) < 2 * len(tables[-1]):
            tables[-2:] = [self.concatenate(tables[-2:])]

    def evaluate(
        self,
        images: ImageBatch,
        pool: ImageBatch | None = None,
        sample: ImageBatch | None = None,
        padding: Tensor | None = None,
    ) -> PredictionTable:
        """``pool`` holds partners, ``sample`` checks surrogates, and ``padding`` fills a short batch."""
        predict = partial(self._predict, images=images, padding=padding)
        clean = self._get_or_compute(lambda: images.content_hash, images, partial(predict, images.x))
        self._check_classes(images, clean["properties"])
        self.add_notes(*clean["notes"])
        request, adversarial = ExampleRequest(images, self.summary.class_count, pool, sample), []
        gallery_count = min(len(images), GALLERY_IMAGES - len(self.examples) // len(self.sources))
        for source in self.sources:
            if label_check := source.check_labels(request):
                self.summary.label_checks[source.info.surrogate] = label_check
                self.add_notes(*label_check.describe(source.info.surrogate))
            compute = partial(self._evaluate_source, source, request, predict, gallery_count)
            result = self._get_or_compute(partial(source.get_key, request), images, compute)
            self.add_notes(*result["notes"])
            if get_declared_budget(source.info.settings) is None:
                self.summary.add_change(source.info.attack, result["max_change"])
            adversarial.append(result["predictions"].masked_fill(~result["valid"], INVALID))
            for row, x in enumerate(result["gallery"][:gallery_count]):
                pairs = zip(clean["predictions"][:, row].tolist(), result["predictions"][:, row].tolist(), strict=True)
                label, info = int(images.classes[row]) if images.labelled else None, source.info
                original, predictions = images.x[row].clamp(0, 1).cpu(), dict(zip(self.victims, pairs, strict=True))
                self.examples.append(Example(info.attack, info.surrogate, original, x, label, predictions))
        self.control_images.add(images)
        missing, is_targeted = torch.full((len(images),), NO_CLASS), any(s.get("targeted") for s in self.get_settings())
        if is_targeted and images.targets is None:
            self.add_notes("No targets were given, so targeted attacks aimed for the next class.")
        labels = images.classes.cpu() if images.labelled else missing
        targets = images.get_targets(self.summary.class_count).cpu() if is_targeted else missing
        columns = labels, targets, clean["predictions"], torch.stack(adversarial)
        return PredictionTable(images.get_ids(), images.get_indices(), *columns)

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
        examples, budget = source.get_examples(request), get_declared_budget(source.info.settings)
        change = (budget or Budget("linf", 1)).measure(examples.x - request.pixels)
        if budget and not budget.allows(change - source.get_rounding_error(request)):
            raise ValueError(
                f"{source.info.attack} made an example of {Budget(budget.norm, change)}, over eps={budget}. Set the "
                "attack's own budget to that eps, or raise eps."
            )
        # The victims also get any values that augmentation left outside [0, 1].
        result = predict(examples.x if request.pixels is request.images.x else examples.x + request.overshoot)
        gallery = examples.x[:gallery_count].to("cpu", copy=True)
        return result | {"gallery": gallery, "valid": examples.valid.cpu(), "max_change": change}

    def _predict(self, x: Tensor, images: ImageBatch, padding: Tensor | None) -> dict[str, Any]:
        # A randomised victim draws anew for each batch, but equally for its clean and adversarial versions.
        with seed_global_generators(derive_seed(self.seed, images.get_ids().tolist()), x.device):
            logits = {name: victim.score(x, self.chunk_size, padding) for name, victim in self.victims.items()}
        predictions, notes = torch.stack([predict_from_logits(values) for values in logits.values()]).cpu(), []
        for name, row in zip(self.victims, predictions, strict=True):
            notes += [f"{name} returned NaN for some images; they count as misclassified."] * (NO_CLASS in row)
        flags = {name: (v.is_randomized, v.model.outputs_probabilities) for name, v in self.victims.items()}
        properties = {name: (values.shape[1], *flags[name]) for name, values in logits.items()}
        return {"predictions": predictions, "properties": properties, "notes": notes}

    def _check_classes(self, images: ImageBatch, properties: dict[str, tuple[int, bool, bool]]) -> None:
        class_counts = {name: values[0] for name, values in properties.items()}
        for name, (_, is_randomized, outputs_probabilities) in properties.items():
            self.summary.counts.update({(name, "randomized"): is_randomized, (name, "softmax"): outputs_probabilities})
        first_victim, self.summary.class_count = next(iter(class_counts.items()))
        self.summary.labelled &= images.labelled
        if not images.labelled:
            self.add_notes("There were no labels: success means that a victim's prediction changed.")
        elif len(set(class_counts.values())) > 1:
            raise ValueError(
                f"The victims have different numbers of classes, {class_counts}. Map them with Classifier(classes=...)."
            )
        else:
            check_labels(images.classes, self.summary.class_count, first_victim)
