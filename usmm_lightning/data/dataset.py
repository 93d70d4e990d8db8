"""Listed images as a data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from usmm_lightning.data.image_files import open_image
from usmm_lightning.data.listing import Record


@dataclass
class ImageFiles(Dataset[tuple[Any, ...]]):
    """Yields (image,), (image, label) or, with ``with_targets``, (image, label, target)."""

    records: list[Record]
    transform: Callable[[Image.Image], Tensor]
    with_targets: bool = False

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        record = self.records[index]
        labels = () if record.label is None else (record.label, record.target)[: 1 + self.with_targets]
        return self.transform(open_image(record.path)), *labels
