"""Passing a Trainer's validation or test batches to an evaluator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.callback import compat
from usmm_lightning.callback.loaders import TrainerLoaders
from usmm_lightning.callback.models import RunModels
from usmm_lightning.data.batch_fields import BatchFields, Path
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.partners import SINGLE_CLASS_MESSAGE, PartnerSampler
from usmm_lightning.data.sampling import EvaluationSampler, create_subset_loader
from usmm_lightning.evaluation.controls import run_controls
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.registry import Entries
from usmm_lightning.evaluation.stream import EvaluationStream
from usmm_lightning.evaluation.summary import Summary
from usmm_lightning.surrogates.generation import AnyAttack, get_min_chunk_size, needs_partners


@dataclass
class EvaluationEpoch:
    """Models are first read in a batch hook, where weight averaging has swapped in the weights to be scored."""

    loaders: TrainerLoaders
    models: RunModels
    attacks: dict[str, AnyAttack]
    create_evaluator: Callable[[dict[str, AnyAttack], Entries, Entries], Evaluator]
    partners: PartnerSampler | None
    limit: int | None
    surrogates: Entries = field(default_factory=dict)
    _evaluator: Evaluator | None = None
    _streams: dict[tuple[int, Path], EvaluationStream] = field(default_factory=dict)
    _is_finished: bool = False

    def get_evaluator(self, images: ImageBatch | None = None) -> Evaluator:
        """``images`` is the first batch; a rank may have none."""
        if self._evaluator is None:
            x = None if images is None else images.x
            victims, class_count = self.models.prepare_victims(x), None
            if x is not None:
                class_count = next(iter(victims.values())).get_victim_class_count(x, get_min_chunk_size(self.attacks))
            self.surrogates = self.models.get_surrogates("evaluation", x, class_count, lambda: images)
            for entry in self.surrogates.values():
                if not entry.live and not entry.has_private_copy:
                    entry.refresh()
            self._evaluator = self.create_evaluator(self.attacks, self.surrogates, victims)
            self._evaluator.add_notes(*self.models.notes)
        return self._evaluator

    def _predict(self, x: Tensor) -> Tensor:
        return next(iter(self.surrogates.values())).predict_classes(x, get_min_chunk_size(self.attacks))

    def add_batch(self, batch: Any, hook_index: int) -> None:
        adapter = self.loaders.adapter
        for fields in adapter.reader.find_fields(batch):
            usable = adapter.find_usable_rows(fields)
            if not len(usable):
                continue
            key = self.loaders.locate(fields.path, hook_index)[0], fields.path
            stream = self._streams.get(key) or self._open_stream(key, batch, fields, hook_index)
            mask, indices = stream.sampler.select_rows(len(usable))
            self._add_rows(stream, fields, mask & usable, indices)

    def _add_rows(self, stream: EvaluationStream, fields: BatchFields, mask: Tensor, indices: Tensor) -> None:
        if mask.any():
            stream.add(self.loaders.adapter.read(fields, mask, self._predict).identify(indices[mask]))

    def _open_stream(self, key: tuple[int, Path], batch: Any, fields: BatchFields, hook_index: int) -> EvaluationStream:
        loaders, trainer, x = self.loaders, self.loaders.trainer, self.loaders.adapter.read_pixels(fields.images)
        evaluator = self.get_evaluator(ImageBatch(x, x.new_zeros(len(x)), fields.labels is not None))
        loader, batch_count = (
            loaders.get_loader(fields.path, hook_index),
            compat.get_evaluation_batch_counts(trainer)[key[0]],
        )
        sampler = EvaluationSampler(loader, batch_count, len(x), self.limit, loaders.seed, compat.get_shard(trainer))
        mixes = any(map(needs_partners, self.attacks.values()))
        checks_labels = fields.labels is not None and not all(entry.live for entry in self.surrogates.values())
        sample = None
        if checks_labels or (mixes and not self.partners):
            sample = loaders.sample_data(batch, fields.path, self._predict, hook_index)
        stream = EvaluationStream(evaluator, sampler, sample, self.partners, mixes, padding=x)
        self._streams[key] = stream
        if sampler.dataset_indices:
            find_fields = partial(loaders.find_fields, batch=batch, path=fields.path, hook_index=hook_index)
            extra_batches = create_subset_loader(loader, sampler.dataset_indices)
            all_indices = torch.tensor(sampler.dataset_indices).split(loader.batch_sampler.batch_size)
            for extra, indices in zip(extra_batches, all_indices, strict=True):
                self._add_rows(stream, *find_fields(extra), indices)
        return stream

    def finish(self) -> None:
        """Score the images that are still waiting, and run the controls."""
        if self._is_finished or not self._streams:
            return
        self._is_finished, streams, evaluator = True, list(self._streams.values()), self.get_evaluator()
        for stream in streams:
            stream.flush(is_final=True)
        if any(stream.sampler.is_subsampling or stream.buffer.overflowed for stream in streams):
            evaluator.add_notes(f"At most {self.limit} images of each loader were scored; max_images=None scores all.")
        if not self.loaders.trainer.sanity_checking:
            table = evaluator.concatenate([table for stream in streams for table in stream.tables])
            run_controls(evaluator, table, min((stream.padding for stream in streams), key=len))

    def gather_tables(self) -> list[PredictionTable]:
        """Each loader's predictions from all ranks, whose summaries are merged too. Every rank must call it."""
        trainer, evaluator = self.loaders.trainer, self.get_evaluator()
        local: list[list[PredictionTable]] = [[] for _ in compat.get_combined_loader(trainer).flattened]
        for (index, _), stream in self._streams.items():
            local[index] += stream.tables
        is_stuck = any(stream.buffer.count for stream in self._streams.values())
        results = compat.gather_objects(
            trainer, ([evaluator.concatenate(t) for t in local], evaluator.summary, is_stuck)
        )
        if any(result[2] for result in results):
            raise ValueError(SINGLE_CLASS_MESSAGE)
        evaluator.summary = Summary.merge([result[1] for result in results])
        return [evaluator.concatenate(list(tables)) for tables in zip(*(result[0] for result in results), strict=True)]
