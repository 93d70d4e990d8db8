"""From a loader's batches to validated pixels, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.batch_fields import BatchFields, BatchReader, replace_value
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.utils.labels import IGNORE_INDEX, to_classes
from usmm_lightning.utils.pixels import broadcast_statistic, cast_within_budget, check_layout, to_pixels

Predictor = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BatchAdapter:
    reader: BatchReader
    mean: Tensor | None
    std: Tensor | None

    def read_pixels(self, images: Tensor) -> Tensor:
        return to_pixels(images, self.mean, self.std, allow_augmentation=True)

    def find_usable_rows(self, fields: BatchFields) -> Tensor:
        """A CPU mask of the rows whose label is not ``IGNORE_INDEX``."""
        check_layout(fields.images)
        if fields.labels is None:
            return torch.ones(len(fields.images), dtype=torch.bool)
        return (to_classes(fields.labels, len(fields.images)) != IGNORE_INDEX).cpu()

    def read(self, fields: BatchFields, rows: Tensor | slice, predict: Predictor) -> ImageBatch:
        """``predict`` supplies classes if the batch has no labels."""
        x = self.read_pixels(fields.images)[rows]  # A whole batch shows its range more reliably than a few rows.
        labels, targets = (
            None if values is None else to_classes(values, len(fields.images))[rows].to(x.device)
            for values in (fields.labels, fields.targets)
        )
        if labels is None:
            return ImageBatch(x, predict(x) if len(x) else x.new_empty(0, dtype=torch.long), False, targets)
        return ImageBatch(x, labels, True, targets)

    def write(self, batch: Any, fields: BatchFields, rows: Tensor, delta: Tensor) -> Any:
        """Return a new batch with ``delta``, in pixel units, added to ``rows``. Normalisation and dtype are kept."""
        images = fields.images.clone()
        original = images[rows].detach().as_subclass(Tensor)
        if self.std is not None:
            delta = delta / broadcast_statistic(self.std, delta)
        images[rows] = cast_within_budget(delta + original, original)
        return replace_value(batch, fields.path, images)
