"""One loader's images, from selection to predictions."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from usmm_lightning.data.buffer import MAX_BUFFER_BYTES, ImageBuffer
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.partners import MAX_POOL_BYTES, MAX_POOL_IMAGES, SINGLE_CLASS_MESSAGE, PartnerSampler
from usmm_lightning.data.reservoir import Reservoir
from usmm_lightning.data.sampling import EvaluationSampler
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.utils.labels import NO_CLASS

MAX_PREFIX_IMAGES = 1024


@dataclass
class EvaluationStream:
    """``data_sample`` supplies partners and checks surrogates. If it is empty, it is filled from the first images.

    Images wait in a buffer until that sample exists, until a subsampled batch is full, or, if only hashes can select
    them, until the loader ends.
    """

    evaluator: Evaluator
    sampler: EvaluationSampler
    data_sample: PartnerSampler | None
    given_partners: PartnerSampler | None
    needs_partners: bool
    padding: Tensor  # the first batch, which fills up a subsampled one
    tables: list[PredictionTable] = field(default_factory=list)
    _first_of_each_class: PartnerSampler = field(default_factory=PartnerSampler)
    _checked_sample: ImageBatch | None = None

    def __post_init__(self) -> None:
        self.buffer = ImageBuffer(self.sampler.capacity)
        self._is_sampled = self.data_sample is None or not self.data_sample.empty

    def add(self, images: ImageBatch) -> None:
        self.buffer.add(images)
        if not self._is_sampled:
            self._first_of_each_class.add(images)
        self.flush(is_final=False)
        if self.buffer.bytes > MAX_BUFFER_BYTES:
            raise ValueError(
                SINGLE_CLASS_MESSAGE
                if self.buffer.capacity is None
                else f"This loader cannot be indexed, so max_images={self.buffer.capacity} images must be held in "
                f"memory, and they exceed {MAX_BUFFER_BYTES >> 30} GiB. Lower max_images, or pass max_images=None."
            )

    def _fill_sample(self, is_final: bool) -> None:
        """Take the images with the smallest ids from a prefix of fixed length, so that batch sizes do not matter."""
        assert self.data_sample is not None
        first = self.buffer.batches[0].x
        prefix_length = max(1, min(MAX_PREFIX_IMAGES, MAX_POOL_BYTES // first[0].nbytes))
        has_classes = self._first_of_each_class.ready or not self.needs_partners or self.given_partners
        if not is_final and (self.buffer.capacity is not None or self.buffer.count < prefix_length or not has_classes):
            return
        self.buffer.prune()  # The surplus depends on the order of the images.
        sample = Reservoir(MAX_POOL_IMAGES)
        remaining_count = prefix_length if self.buffer.capacity is None else self.buffer.count
        for batch in self.buffer.batches:
            sample.add(batch[: max(0, remaining_count)])
            remaining_count -= len(batch)
        for batch, row in sample.list_rows():
            self.data_sample.add(batch[row : row + 1], MAX_POOL_IMAGES)
        if not self.data_sample.ready:
            self.data_sample.add(self._first_of_each_class.get_pool(first), MAX_POOL_IMAGES)
        self._is_sampled = True

    def flush(self, is_final: bool) -> None:
        if not self._is_sampled and self.buffer.count:
            self._fill_sample(is_final)
        partners = (self.given_partners or self.data_sample) if self.needs_partners else None
        if not self._is_sampled or (partners and not partners.ready):
            return
        is_regrouped = self.sampler.is_subsampling or self.buffer.capacity is not None
        for batch in self.buffer.pop_batches(len(self.padding) if is_regrouped else None, is_final):
            images = batch.to(self.padding.device)
            if self.data_sample and self._checked_sample is None:
                self._checked_sample = self.data_sample.get_pool(images.x)
            pool, is_subset = (
                partners.get_pool(images.x) if partners else None,
                self.sampler.is_subsampling or self.buffer.overflowed,
            )
            table = self.evaluator.evaluate(images, pool, self._checked_sample, self.padding if is_subset else None)
            if not self.sampler.has_stable_indices:
                table = replace(table, indices=torch.full_like(table.indices, NO_CLASS))
            self.evaluator.append_table(self.tables, table)
