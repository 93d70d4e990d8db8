"""Validated images with their classes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from usmm_lightning.utils.hashing import compute_hash


@dataclass(frozen=True)
class ImageBatch:
    """Pixels, which augmentation may have left slightly outside [0, 1].

    Attributes:
        classes: True labels if ``labelled``, and otherwise a model's predictions.
        indices: Each image's index in its loader. Evaluation only.
        ids: A hash of each image's 8-bit pixels and label. Evaluation only.
    """

    x: Tensor
    classes: Tensor
    labelled: bool
    targets: Tensor | None = None
    indices: Tensor | None = None
    ids: Tensor | None = None

    def _get_tensors(self) -> dict[str, Tensor]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}

    def _map(self, function: Callable[[str, Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(name, value) for name, value in self._get_tensors().items()})  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self._map(lambda _, value: value[rows if isinstance(rows, slice) else rows.to(value.device)])

    def to(self, device: torch.device | str) -> Self:
        """``indices`` and ``ids`` stay on the CPU."""
        return self._map(lambda name, value: value if name in ("indices", "ids") else value.to(device))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return batches[0]._map(lambda name, _: torch.cat([getattr(batch, name) for batch in batches]))

    def with_image_ids(self, indices: Tensor) -> Self:
        """Return the batch with ``indices`` and ``ids``."""
        pixels = (self.x * 255).round_().clamp_(0, 255).byte().contiguous().cpu().numpy()
        labels = self.classes.tolist() if self.labelled else [None] * len(self)
        digests = (hashlib.sha256(f"{p.shape}{y}".encode() + p.tobytes()) for p, y in zip(pixels, labels, strict=True))
        ids = torch.tensor([int(digest.hexdigest()[:15], 16) for digest in digests], dtype=torch.long)
        return replace(self, indices=indices, ids=ids)

    def get_ids(self) -> Tensor:
        assert self.ids is not None
        return self.ids

    def get_indices(self) -> Tensor:
        assert self.indices is not None
        return self.indices

    @cached_property
    def content_hash(self) -> str:
        return compute_hash((t for t in (self.x, self.classes, self.targets) if t is not None), self.labelled)

    def to_partners(self) -> tuple[Tensor, Tensor]:
        return self.x.clamp(0, 1), self.classes

    def get_targets(self, class_count: int) -> Tensor:
        """The given targets, or else each image's next class."""
        return (self.classes + 1) % class_count if self.targets is None else self.targets
