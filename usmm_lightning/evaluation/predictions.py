"""One predicted class per image, source and victim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.metrics.counts import Counts
from usmm_lightning.metrics.rates import classify_outcomes
from usmm_lightning.utils.labels import NO_CLASS

INVALID = -2  # The attack had no usable gradient or target, so the example says nothing about robustness.


@dataclass(frozen=True, eq=False)
class PredictionTable:
    """CPU tensors whose last dimension is the image. ``NO_CLASS`` is a missing value or a NaN output."""

    image_ids: Tensor
    indices: Tensor
    labels: Tensor
    targets: Tensor
    clean: Tensor  # (victim, image)
    adversarial: Tensor  # (source, victim, image)

    @classmethod
    def concatenate(cls, tables: Sequence[Self], source_count: int, victim_count: int) -> Self:
        """Images are sorted by index and id, so the result does not depend on batches or ranks."""
        shapes = *[(0,)] * 4, (victim_count, 0), (source_count, victim_count, 0)
        empty = cls(*(torch.zeros(shape, dtype=torch.long) for shape in shapes))
        table = cls(
            *(torch.cat(parts, -1) for parts in zip(*(vars(t).values() for t in (empty, *tables)), strict=True))
        )
        order = table.image_ids.argsort(stable=True)
        return table[order[table.indices[order].argsort(stable=True)]]

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, images: Tensor) -> Self:
        return type(self)(*(column[..., images] for column in vars(self).values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PredictionTable) and all(map(torch.equal, vars(self).values(), vars(other).values()))

    def get_unique_ids(self) -> Tensor:
        """``image_ids``, with each repeat of an image incremented by its occurrence number."""
        ids, order = self.image_ids.sort(stable=True)
        return (ids + torch.arange(len(ids)) - torch.searchsorted(ids, ids))[order.argsort()]

    def select_cell(self, source: int, victim: int) -> "Outcomes":
        """Without a label, the victim's clean prediction is used."""
        clean = self.clean[victim]
        labels = torch.where(self.labels == NO_CLASS, clean, self.labels)
        return Outcomes(labels, clean, self.adversarial[source, victim], self.targets)

    def select_worst_case(
        self, sources: Sequence[int], victim: int, settings: Sequence[Mapping[str, Any]]
    ) -> "Outcomes":
        """An image is robust only if it is correct when clean and under every valid example.

        A correct one is invalid unless some attack other than a noise control gave a valid example. If no image has
        one, all are invalid.
        """
        outcomes = self.select_cell(sources[0], victim)
        worst = outcomes.clean
        for prediction in self.adversarial[list(sources), victim]:
            worst = torch.where((worst == outcomes.labels) & (prediction != INVALID), prediction, worst)
        attacks = [source for source in sources if AttackInfo.from_settings(settings[source]).kind != "noise"]
        lacks_example = (self.adversarial[attacks or list(sources), victim] == INVALID).all(0)
        is_invalid = lacks_example if lacks_example.all() else lacks_example & (outcomes.clean == outcomes.labels)
        return replace(outcomes, adversarial=worst.masked_fill(is_invalid, INVALID), targets=None)


@dataclass(frozen=True)
class Outcomes:
    """One victim's predictions for each image."""

    labels: Tensor
    clean: Tensor
    adversarial: Tensor
    targets: Tensor | None

    @property
    def valid(self) -> Tensor:
        return self.adversarial != INVALID

    @property
    def robust(self) -> Tensor:
        return (self.adversarial == self.labels) & (self.labels != NO_CLASS)

    def _classify(self, targeted: bool) -> Tensor:
        flags = classify_outcomes(self.clean, self.adversarial[None], self.labels, self.targets if targeted else None)
        return flags[:, self.valid]

    def count(self, targeted: bool = False) -> Counts:
        """Over the valid images."""
        return Counts(*self._classify(targeted).sum(1).tolist())

    def count_by_class(self) -> dict[int, Counts]:
        classes, inverse = self.labels[self.valid].unique(return_inverse=True)
        flags = self._classify(targeted=True).T.long()
        counts = flags.new_zeros(len(classes), flags.shape[1]).index_add_(0, inverse, flags)
        return {label: Counts(*row) for label, row in zip(classes.tolist(), counts.tolist(), strict=True)}

    def as_unattacked(self) -> "Outcomes":
        """All images, with their clean predictions."""
        return replace(self, adversarial=self.clean)

    def count_clean(self) -> Counts:
        return self.as_unattacked().count()
