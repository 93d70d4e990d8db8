"""The one owner of an evaluation. The callback, ``transfer_report`` and ``usmm score`` only feed it batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.batch_fields import BatchFields, Path
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loader_set import LoaderSet
from usmm_lightning.data.loaders import create_subset_loader
from usmm_lightning.data.partners import SINGLE_CLASS_MESSAGE, PartnerSampler
from usmm_lightning.data.sampling import EvaluationSampler
from usmm_lightning.evaluation.controls import run_controls
from usmm_lightning.evaluation.diagnostics import EvaluationDiagnostics
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.models import RunModels
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.sources import ExampleSource
from usmm_lightning.evaluation.stream import EvaluationStream
from usmm_lightning.evaluation.victim import get_class_count
from usmm_lightning.surrogates.surrogate import Surrogate
from usmm_lightning.utils.labels import to_classes
from usmm_lightning.utils.randomness import seed_global_generators
from usmm_lightning.utils.store import ResultStore

MAX_LISTED_CLASSES = 20


@dataclass
class Audit:
    """Call ``add_batch`` with each batch of ``loaders``, and then ``finish`` on every rank.

    Models are first read in ``add_batch``, when a Trainer's weight averaging has swapped in the weights to be scored.

    Attributes:
        create_sources: Returns the sources of examples, given the surrogates.
        partners: The user's own pool for mixing attacks.
        max_images: The most images to score from each loader.
        chunk_size: The most images per call of a model.
    """

    loaders: LoaderSet
    models: RunModels
    create_sources: Callable[[dict[str, Surrogate]], list[ExampleSource]]
    partners: tuple[Tensor, Tensor] | None = None
    max_images: int | None = None
    chunk_size: int | None = None
    store: ResultStore = field(default_factory=ResultStore)
    runs_controls: bool = True
    surrogates: dict[str, Surrogate] = field(default_factory=dict, init=False)
    _evaluator: Evaluator | None = None
    _streams: dict[tuple[int, Path], EvaluationStream] = field(default_factory=dict)
    _is_flushed: bool = False

    def add_batch(self, batch: Any, loader_index: int = 0) -> None:
        adapter = self.loaders.adapter
        with self._isolate():
            for fields in adapter.reader.find_fields(batch):
                if len(usable := adapter.find_usable_rows(fields)):
                    key = self.loaders.locate(fields.path, loader_index)[0], fields.path
                    stream = self._streams.get(key) or self._open_stream(key, batch, fields, loader_index)
                    mask, indices = stream.sampler.select_rows(len(usable))
                    self._add_rows(stream, fields, mask & usable, indices)
                    if fields.labels is not None and self.max_images is not None:
                        labels = to_classes(fields.labels, len(usable)).cpu()[usable]
                        self._get_evaluator().diagnostics.classes.update(labels.tolist())

    def flush(self) -> None:
        """Score the images that are still buffered, and run the controls. No model runs after this."""
        if self._is_flushed or not self._streams:
            return
        self._is_flushed, streams, evaluator = True, list(self._streams.values()), self._get_evaluator()
        with self._isolate():
            for stream in streams:
                stream.flush(is_final=True)
            if any(stream.sampler.is_subsampling or stream.buffer.overflowed for stream in streams):
                note = f"At most {self.max_images} images of each loader were scored; max_images=None scores all."
                evaluator.diagnostics.add_notes(note)
            if self.runs_controls:
                table = evaluator.concatenate([table for stream in streams for table in stream.tables])
                run_controls(evaluator, table, min((stream.padding for stream in streams), key=len))

    def finish(self, gather: Callable[[Any], list[Any]]) -> tuple[Evaluator, list[PredictionTable]]:
        """Return the evaluator and each loader's predictions. ``gather`` returns a value from each rank."""
        self.flush()
        with self._isolate():
            evaluator = self._get_evaluator()
            local_tables = [
                evaluator.concatenate([t for (i, _), s in self._streams.items() if i == index for t in s.tables])
                for index in range(len(self.loaders.loaders))
            ]
            has_unscored_images = any(stream.buffer.count for stream in self._streams.values())
            results = gather((local_tables, evaluator.diagnostics, has_unscored_images))
            tables, diagnostics, unscored = zip(*results, strict=True)
            if any(unscored):
                raise ValueError(SINGLE_CLASS_MESSAGE)
            evaluator.diagnostics = EvaluationDiagnostics.merge(diagnostics)
            merged = [evaluator.concatenate(list(parts)) for parts in zip(*tables, strict=True)]
        scored_classes = {label for table in merged for label in table.labels.unique().tolist()}
        if omitted := sorted(evaluator.diagnostics.classes - scored_classes):
            listed = ", ".join(map(str, omitted[:MAX_LISTED_CLASSES]))
            rest = f" and {len(omitted) - MAX_LISTED_CLASSES} more" if len(omitted) > MAX_LISTED_CLASSES else ""
            evaluator.diagnostics.add_notes(f"max_images left out every image of the classes {listed}{rest}.")
        return evaluator, merged

    @contextmanager
    def _isolate(self) -> Iterator[None]:
        """Allow gradients, and leave the global random state as it was."""
        with torch.inference_mode(False), seed_global_generators(self.loaders.seed, self.loaders.device):
            yield

    def _get_evaluator(self, images: ImageBatch | None = None) -> Evaluator:
        """``images`` is the first batch; a rank may have none."""
        if self._evaluator is None:
            x = None if images is None else images.x
            victims = self.models.get_victims(x)
            class_count = None if x is None else get_class_count(v.get_properties(x) for v in victims.values())
            if self.models.fitting:
                self.surrogates = self.models.get_surrogates("evaluation", x, class_count, lambda: images)
            sources = self.create_sources(self.surrogates)
            self._evaluator = Evaluator(sources, victims, self.chunk_size, self.loaders.seed, self.store)
            self._evaluator.diagnostics.add_notes(*self.models.fitting.notes if self.models.fitting else ())
        return self._evaluator

    def _predict(self, x: Tensor) -> Tensor:
        """The classes of unlabelled images, which their partners must differ from."""
        if not self.surrogates:
            return x.new_zeros(len(x), dtype=torch.long)
        return next(iter(self.surrogates.values())).predict_classes(x, self.chunk_size)

    def _add_rows(self, stream: EvaluationStream, fields: BatchFields, mask: Tensor, indices: Tensor) -> None:
        if mask.any():
            stream.add(self.loaders.adapter.read(fields, mask, self._predict).with_image_ids(indices[mask]))

    def _open_stream(
        self, key: tuple[int, Path], batch: Any, fields: BatchFields, loader_index: int
    ) -> EvaluationStream:
        loaders, has_labels = self.loaders, fields.labels is not None
        x = loaders.adapter.read_pixels(fields.images)
        evaluator = self._get_evaluator(ImageBatch(x, x.new_zeros(len(x)), has_labels))
        loader, batch_count = loaders.loaders[key[0]], loaders.batch_counts[key[0]]
        sampler = EvaluationSampler(loader, batch_count, len(x), self.max_images, loaders.seed, loaders.shard)
        needs_partners = any(source.needs_partners for source in evaluator.sources)
        checks_labels = has_labels and not all(surrogate.is_live for surrogate in self.surrogates.values())
        partners, sample = PartnerSampler.from_pool(self.partners), None
        if checks_labels or (needs_partners and not partners):
            sample = loaders.sample_data(batch, fields.path, self._predict, loader_index)
        stream = self._streams[key] = EvaluationStream(evaluator, sampler, sample, partners, needs_partners, padding=x)
        if sampler.dataset_indices:
            find_fields = partial(loaders.find_fields, batch=batch, path=fields.path, loader_index=loader_index)
            extra_batches = create_subset_loader(loader, sampler.dataset_indices)
            all_indices = torch.tensor(sampler.dataset_indices).split(loader.batch_sampler.batch_size)
            for extra, indices in zip(extra_batches, all_indices, strict=True):
                self._add_rows(stream, *find_fields(extra), indices)
        return stream
