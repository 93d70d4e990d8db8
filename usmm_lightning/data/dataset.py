"""Listed images as a data set."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from usmm_lightning.data.listing import Record


@dataclass
class ImageFiles(Dataset[tuple[Any, ...]]):
    """Yields (image,), (image, label) or, with ``with_targets``, (image, label, target)."""

    records: list[Record]
    read: Callable[[Path], Tensor]
    with_targets: bool = False

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        record = self.records[index]
        labels = () if record.label is None else (record.label, record.target)[: 1 + self.with_targets]
        return self.read(record.path), *labels
