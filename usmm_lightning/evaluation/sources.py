"""Where adversarial examples come from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.attacks.runner import AnyAttack, AttackRunner, create_runner
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.image_files import load_images
from usmm_lightning.evaluation.budgets import Budget
from usmm_lightning.evaluation.cache import ExampleCache
from usmm_lightning.evaluation.victim import describe_model
from usmm_lightning.surrogates.label_check import LabelCheck
from usmm_lightning.surrogates.surrogate import Surrogate
from usmm_lightning.transforms.random_source import PerImageRandomSource, RandomSource
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.pixels import round_to_bit_depth
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

ExampleSink = Callable[[str, str, Tensor, Tensor], None]  # attack, surrogate, indices in the loader, pixels


def create_random_source(x: Tensor, image_ids: Tensor, seed: int) -> RandomSource:
    """Draws that depend only on ``seed`` and each image."""
    shared_seed = derive_seed(seed)
    return PerImageRandomSource(x, (image_ids ^ shared_seed).tolist(), shared_seed)


@dataclass(frozen=True)
class ExampleRequest:
    """Images to attack, the victims' class count, a pool of partners, and a sample to check surrogates on."""

    images: ImageBatch
    class_count: int | None
    pool: ImageBatch | None
    sample: ImageBatch | None

    @cached_property
    def pixels(self) -> Tensor:
        """The images within [0, 1]."""
        clamped = self.images.x.clamp(0, 1)
        return self.images.x if torch.equal(clamped, self.images.x) else clamped

    def restore_overshoot(self, examples: Tensor) -> Tensor:
        """Add back what ``pixels`` clamped away, so that ``examples`` are within the budget of the images as given."""
        return examples if self.pixels is self.images.x else examples + (self.images.x - self.pixels)


@dataclass
class ExampleSource:
    """Maps clean images to adversarial ones. Its fields describe it in a report."""

    attack_name: str
    surrogate_name: str
    settings: dict[str, Any]
    description: dict[str, Any]

    needs_partners = False

    @property
    def info(self) -> AttackInfo:
        return AttackInfo.from_settings(self.settings)

    def generate(self, request: ExampleRequest) -> tuple[Tensor, Tensor]:
        """Return the examples, and a mask that is False for one that says nothing about robustness."""
        raise NotImplementedError

    def get_examples(self, request: ExampleRequest) -> tuple[Tensor, Tensor]:
        """Like ``generate``, for examples that count: they may be cached, rounded and published."""
        return self.generate(request)

    def get_key(self, request: ExampleRequest) -> str | None:
        """A hash of everything that determines the examples, or None if they must not be reused."""
        return None

    def check_labels(self, request: ExampleRequest) -> LabelCheck | None:
        """Whether the surrogate shares the labels, if there is a surrogate to run."""
        return None

    def get_class_count(self, request: ExampleRequest) -> int:
        """The number of classes that a targeted attack chooses from."""
        return request.class_count or int(request.images.classes.max()) + 1

    def get_rounding_error(self, request: ExampleRequest) -> float:
        """How far rounding may carry an example beyond its budget."""
        return 0.0


@dataclass
class DirectorySource(ExampleSource):
    """Image files made by any tool. ``paths[i]`` holds the example of the image with index i."""

    paths: list[Path]
    invalid_paths: set[Path]
    max_change: float = 0.0

    @override
    def generate(self, request: ExampleRequest) -> tuple[Tensor, Tensor]:
        clean, paths = request.images.x, [self.paths[index] for index in request.images.get_indices()]
        x = load_images(paths, (clean.shape[2], clean.shape[3]), clean.shape[1]).to(clean)
        self.max_change = max(self.max_change, float((x - clean).abs().max()))
        return x, torch.tensor([path not in self.invalid_paths for path in paths])


@dataclass(frozen=True)
class Generation:
    """How an evaluation generates examples.

    Attributes:
        eps: The budget of an attack that declares none.
        stage: The part of ``cache`` to use.
        bit_depth: If given, examples are rounded to what an image file with that many bits per sample holds.
        sink: Receives each new batch of examples.
    """

    attacks: dict[str, AnyAttack]
    eps: float | None
    seed: int
    progress_bar: Any
    cache: ExampleCache
    stage: str = ""
    bit_depth: int | None = None
    sink: ExampleSink | None = None

    def create_sources(self, surrogates: dict[str, Surrogate]) -> list[ExampleSource]:
        runners = {name: create_runner(attack, self.eps) for name, attack in self.attacks.items()}
        sources: list[ExampleSource] = []
        for name, surrogate in surrogates.items():
            description = describe_model(surrogate.model, surrogate.fingerprints)
            if surrogate.pool:
                description["pool"] = surrogate.pool
            for attack_name, runner in runners.items():
                sources.append(
                    GeneratedSource(attack_name, name, runner.settings, description, runner, surrogate, self)
                )
        return sources


@dataclass
class GeneratedSource(ExampleSource):
    """One attack on one surrogate."""

    runner: AttackRunner
    surrogate: Surrogate
    options: Generation

    def __post_init__(self) -> None:
        self.needs_partners, info = self.runner.needs_partners, self.info
        self._norm, self._eps = ("linf", None) if info.kind == "external" else (info.norm, info.eps)
        bit_depth = self.options.bit_depth
        if bit_depth and info.eps is not None and (max_level := 2**bit_depth - 1) * info.eps < 1 - 1e-3:
            raise ValueError(
                f"eps={info.eps:.4g} is less than one level of {bit_depth}-bit images, so rounding "
                f"{self.attack_name}'s examples to {bit_depth} bits would erase them. Use an eps of at least "
                f"1/{max_level}."
            )

    @override
    def check_labels(self, request: ExampleRequest) -> LabelCheck:
        return self.surrogate.check_labels(request.sample, request.class_count, self.runner.chunk_size)

    @override
    def get_class_count(self, request: ExampleRequest) -> int:
        return self.surrogate.get_class_count(request.images.x)

    @override
    def get_key(self, request: ExampleRequest) -> str | None:
        if self.surrogate.identity is None or self.runner.identity is None:
            return None
        pool_hash = request.pool.content_hash if request.pool and self.needs_partners else None
        check = self.check_labels(request)
        batch = request.images.content_hash, request.class_count, pool_hash, check.reason, check.mismatched_classes
        attack = self.attack_name, self.settings, self.runner.identity
        return compute_hash([], batch, attack, self.surrogate.identity, self.options.seed, self.options.bit_depth)

    @override
    def get_rounding_error(self, request: ExampleRequest) -> float:
        if not self.options.bit_depth:
            return 0.0
        max_level = 2**self.options.bit_depth - 1  # The budget holds around the rounded clean image.
        return Budget(self._norm, 0).measure(request.pixels - (request.pixels * max_level).round() / max_level)

    @override
    def get_examples(self, request: ExampleRequest) -> tuple[Tensor, Tensor]:
        options, generate = self.options, partial(self.generate, request)
        if (key := self.get_key(request)) is None:
            x, valid = generate()
        else:
            linf_eps = self._eps if self._norm == "linf" else None
            x, valid = options.cache.get_or_compute((options.stage, key), request.pixels, linf_eps, generate)
        if options.bit_depth:
            x = round_to_bit_depth(x, request.pixels, self._norm, self._eps, options.bit_depth)
        if options.sink:
            options.sink(
                self.attack_name, self.surrogate_name, request.images.get_indices(), request.restore_overshoot(x)
            )
        return x, valid

    @override
    def generate(self, request: ExampleRequest) -> tuple[Tensor, Tensor]:
        images, pool, seed = request.images, request.pool, self.options.seed
        with seed_global_generators(derive_seed(seed, "attack", images.get_ids().tolist()), images.x.device):
            y = self.surrogate.select_labels(self.runner, images, self.check_labels(request), request.class_count)
            x, valid = self.runner.generate(
                self.surrogate.search_model,
                request.pixels,
                y,
                classes=images.classes,
                partners=pool.to_partners() if pool and self.needs_partners else None,
                generator=create_random_source(request.pixels, images.get_ids(), seed),
                progress=(self.options.progress_bar, f"{self.attack_name} on {self.surrogate_name}"),
            )
        return x, (valid & (y != images.classes) if self.info.targeted else valid).cpu()
