"""Making part of each training batch adversarial."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usmm_lightning.attacks.runner import AttackRunner, get_min_chunk_size
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchFields, Path, get_value
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.loader_set import LoaderSet
from usmm_lightning.data.partners import SINGLE_CLASS_MESSAGE, PartnerSampler
from usmm_lightning.models.state import preserve_state
from usmm_lightning.surrogates.surrogate import LiveSurrogate, Surrogate
from usmm_lightning.training.mixed_batch import MixedBatch
from usmm_lightning.transforms.random_source import RandomSource
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators


class TrainingPosition(NamedTuple):
    rank: int
    epoch: int
    batch_index: int
    batch_count: float  # infinite for a loader without a length


@dataclass
class AdversarialBatchMixer:
    """Makes ``fraction`` of each batch adversarial, cycling through every (attack, surrogate) pair."""

    adapter: BatchAdapter
    attacks: dict[str, AttackRunner]
    resolve_surrogates: Callable[[Tensor, None, Callable[[], ImageBatch | None]], dict[str, Surrogate]]
    fraction: float
    warmup_epochs: float
    warmup: str
    seed: int
    get_loaders: Callable[[], LoaderSet]
    partners: PartnerSampler | None
    on_use: Callable[[str, Surrogate, int], None]  # a surrogate's name, the surrogate and the number of rows
    progress_bar: Any
    surrogates: dict[str, Surrogate] = field(default_factory=dict)
    _pools: dict[Path, PartnerSampler] = field(default_factory=dict)
    _samples: dict[Path, ImageBatch] = field(default_factory=dict)
    _valid_counts: dict[str, Any] = field(default_factory=dict)

    def mix(self, batch: Any, position: TrainingPosition, device: torch.device) -> tuple[Any, MixedBatch]:
        """Return the new batch, and the two versions of its first set of images."""
        rank, epoch, index, batch_count = position
        counter = epoch * (int(batch_count) if batch_count < math.inf else 1) + index
        elapsed = epoch + ((index + 1) / batch_count if batch_count < math.inf else 1)
        ramp = min(1.0, elapsed / self.warmup_epochs) if self.warmup_epochs else 1.0
        # The seed has no other inputs, so a resumed run draws what an uninterrupted one does.
        seed = derive_seed(self.seed, rank, epoch, index)
        mixed_batches = []
        with seed_global_generators(seed, device):
            for fields in self.adapter.reader.find_fields(batch):
                if not self.surrogates:
                    x = self.adapter.read_pixels(fields.images)
                    self.surrogates = self.resolve_surrogates(x, None, partial(self._get_sample, batch, fields))
                surrogate_names = list(self.surrogates)
                attack_name = list(self.attacks)[counter % len(self.attacks)]
                names = attack_name, surrogate_names[counter // len(self.attacks) % len(surrogate_names)]
                batch, rows = self._attack(batch, fields, names, ramp, derive_seed(seed, fields.path))
                mask = torch.zeros(len(fields.images), dtype=torch.bool, device=fields.images.device)
                mask.index_fill_(0, rows.to(mask.device), True)
                mixed_batches.append(MixedBatch(fields.images, get_value(batch, fields.path), fields.labels, mask))
        return batch, mixed_batches[0]

    def _attack(
        self, batch: Any, fields: BatchFields, names: tuple[str, str], ramp: float, seed: int
    ) -> tuple[Any, Tensor]:
        """Return the new batch and the indices of its attacked rows."""
        attack, surrogate = self.attacks[names[0]], self.surrogates[names[1]]
        generator = torch.Generator().manual_seed(seed)
        usable = self.adapter.find_usable_rows(fields).nonzero()[:, 0]
        expected = len(usable) * self.fraction * (ramp if self.warmup == "fraction" else 1)
        # A fixed count avoids recompilation; an expected count below 1 is a probability.
        count = round(expected) if expected >= 1 else int(torch.rand((), generator=generator) < expected)
        if not count:
            return batch, usable[:0]
        if isinstance(surrogate, LiveSurrogate):
            surrogate.refresh()
        selected = torch.randperm(len(usable), generator=generator)[:count]
        # A blocking copy would wait for the queued work. Only CUDA keeps the source of another alive until it is read.
        device, is_cuda = fields.images.device, fields.images.is_cuda
        rows, selected = (index.to(device, non_blocking=is_cuda) for index in (usable[selected], selected))
        with preserve_state(surrogate.model) if surrogate.is_live else nullcontext():
            usable_images = self.adapter.read(fields, usable, self._predict)
            pool = self._get_partners(batch, fields, usable_images) if attack.needs_partners else None
            if attack.needs_partners and pool is None:
                return batch, usable[:0]
            images, sample = usable_images[selected], None if surrogate.is_live else self._get_sample(batch, fields)
            check = surrogate.check_labels(sample, None, get_min_chunk_size(self.attacks))
            x = images.x.clamp(0, 1)
            adversarial, valid = attack.generate(
                surrogate.search_model,
                x,
                surrogate.select_labels(attack, images, check, None),
                classes=images.classes,
                partners=pool.to_partners() if pool else None,
                generator=RandomSource(x, torch.Generator(x.device).manual_seed(seed)),
                progress=(self.progress_bar, " on ".join(names)),
            )
        self._valid_counts[names[1]] = self._valid_counts.get(names[1], 0) + valid.sum()
        self.on_use(names[1], surrogate, count)
        delta = (adversarial - x) * (ramp if self.warmup == "eps" else 1)
        return self.adapter.write(batch, fields, rows, delta), rows

    def _predict(self, x: Tensor) -> Tensor:
        return next(iter(self.surrogates.values())).predict_classes(x, get_min_chunk_size(self.attacks))

    def _get_sample(self, batch: Any, fields: BatchFields) -> ImageBatch | None:
        """Labelled images to check surrogates on: a sample of the data set, or else its first batch."""
        if fields.labels is not None and fields.path not in self._samples:
            sampler = self.get_loaders().sample_data(batch, fields.path, self._predict)
            usable_images = self.adapter.read(fields, self.adapter.find_usable_rows(fields), self._predict)
            if len(usable_images):
                self._samples[fields.path] = usable_images if sampler.empty else sampler.get_pool(usable_images.x)
        return self._samples.get(fields.path)

    def _get_partners(self, batch: Any, fields: BatchFields, usable_images: ImageBatch) -> ImageBatch | None:
        """The user's pool; otherwise the batch itself if it has two classes, or else a sampled pool."""
        if self.partners:
            return self.partners.get_pool(usable_images.x)
        pool = self._pools.setdefault(fields.path, PartnerSampler())
        if (usable_images.classes != usable_images.classes[0]).any():
            if not pool.ready:  # for a later batch of one class, such as a short last one
                pool.add(usable_images)
            return usable_images
        if pool.empty:
            pool = self._pools[fields.path] = self.get_loaders().sample_data(batch, fields.path, self._predict)
        if not pool.complete:
            pool.add(usable_images)
        if not pool.ready:
            warnings.warn(
                "A batch was left clean: the data has not yet shown a second class to mix with.", stacklevel=2
            )
        return pool.get_pool(usable_images.x) if pool.ready else None

    def end_epoch(self) -> None:
        pools, self._pools, counts, self._valid_counts = self._pools, {}, self._valid_counts, {}
        if not all(pool.ready for pool in pools.values()):
            raise ValueError(SINGLE_CLASS_MESSAGE)
        for name in (name for name, count in counts.items() if not count):
            warnings.warn(
                f"{name}'s input gradient was zero or not finite throughout the epoch, so training saw no adversarial "
                "example from it. Use a differentiable surrogate.",
                stacklevel=2,
            )
