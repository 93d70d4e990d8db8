"""Where adversarial examples come from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from usmm_lightning.attacks import Attack
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.data.image_files import load_images
from usmm_lightning.evaluation.budgets import Budget, get_declared_budget
from usmm_lightning.evaluation.cache import ExampleCache
from usmm_lightning.evaluation.model_entry import ModelEntry
from usmm_lightning.models import Classifier
from usmm_lightning.models.identity import compute_identity
from usmm_lightning.surrogates.generation import (
    AnyAttack,
    create_random_source,
    generate_examples,
    get_attack_settings,
    needs_partners,
    select_attack_labels,
)
from usmm_lightning.surrogates.label_check import LabelCheck
from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.pixels import round_to_8_bits
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

ExampleSink = Callable[[str, str, Tensor, Tensor], None]  # attack, surrogate, indices in the loader, pixels


@dataclass(frozen=True)
class ExampleRequest:
    """Images to attack, the victims' class count, a pool of partners, and a sample to check surrogates on."""

    images: ImageBatch
    class_count: int
    pool: ImageBatch | None
    sample: ImageBatch | None

    @cached_property
    def pixels(self) -> Tensor:
        """The images within [0, 1]."""
        clamped = self.images.x.clamp(0, 1)
        return self.images.x if torch.equal(clamped, self.images.x) else clamped

    @property
    def overshoot(self) -> Tensor:
        return self.images.x - self.pixels


@dataclass(frozen=True)
class AdversarialBatch:
    """``valid`` is False for an example that says nothing about robustness."""

    x: Tensor
    valid: Tensor


@dataclass(frozen=True)
class SourceInfo:
    """A report's description of a source."""

    attack: str
    surrogate: str
    settings: dict[str, Any]
    description: dict[str, Any]


class ExampleSource:
    """Maps clean images to adversarial ones."""

    info: SourceInfo

    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        raise NotImplementedError

    def get_key(self, request: ExampleRequest) -> str | None:
        """A hash of everything that determines the examples, or None if they must not be reused."""
        return None

    def check_labels(self, request: ExampleRequest) -> LabelCheck | None:
        """Whether the surrogate shares the labels, if there is a surrogate to run."""
        return None

    def get_rounding_error(self, request: ExampleRequest) -> float:
        """How far rounding may carry an example beyond its budget."""
        return 0.0


class GeneratedSource(ExampleSource):
    """One attack on one surrogate. ``eps`` is the budget of an attack that declares none."""

    def __init__(
        self, names: tuple[str, str], attack: AnyAttack, surrogate: ModelEntry, eps: float | None, seed: int, bar: Any
    ) -> None:
        settings = get_attack_settings(attack)
        self.info = SourceInfo(
            *names, settings if eps is None else {**settings, "eps": settings.get("eps", eps)}, surrogate.describe()
        )
        self._attack, self._surrogate, self._seed, self._bar = attack, surrogate, seed, bar

    @override
    def check_labels(self, request: ExampleRequest) -> LabelCheck:
        chunk_size = getattr(self._attack, "chunk_size", None)
        return self._surrogate.check_labels(request.sample, request.class_count, chunk_size)

    @override
    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        images, x, attack, surrogate = request.images, request.pixels, self._attack, self._surrogate
        random = create_random_source(x, images.get_ids(), self._seed)
        progress = self._bar, f"{self.info.attack} on {self.info.surrogate}"
        with seed_global_generators(derive_seed(self._seed, "attack", images.get_ids().tolist()), x.device):
            y = select_attack_labels(attack, surrogate, images, self.check_labels(request), request.class_count)
            x, valid = generate_examples(attack, surrogate, x, y, images.classes, request.pool, random, progress)
        return AdversarialBatch(x, valid & (y != images.classes) if self.info.settings.get("targeted") else valid)

    @override
    def get_key(self, request: ExampleRequest) -> str | None:
        if self._surrogate.identity is None or self._attack_identity is None:
            return None
        pool_hash = request.pool.content_hash if request.pool and needs_partners(self._attack) else None
        check = self.check_labels(request)
        batch = request.images.content_hash, request.class_count, pool_hash, check.reason, check.mismatched_classes
        attack = self.info.attack, self.info.settings, self._attack_identity
        return compute_hash([], batch, attack, self._surrogate.identity, self._seed)

    @cached_property
    def _attack_identity(self) -> object:
        if not isinstance(self._attack, Attack):
            return id(self._attack)  # An external attack's examples are reused only within the process.
        step = self._attack.build_step(Classifier(torch.nn.Identity()))  # A user's parts are identified by their code.
        return compute_identity((step.kernel.transform, step.kernel.loss, step.kernel.backward, step.estimator)).digest


@dataclass
class DirectorySource(ExampleSource):
    """Image files made by any tool. ``paths[i]`` holds the example of the image with index i."""

    info: SourceInfo
    paths: list[Path]
    max_change: float = 0.0

    @override
    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        clean = request.images.x
        x = load_images(
            [self.paths[index] for index in request.images.get_indices()], (clean.shape[2], clean.shape[3])
        ).to(clean)
        self.max_change = max(self.max_change, float((x - clean).abs().max()))
        return AdversarialBatch(x, torch.ones(len(x), dtype=torch.bool))


class SourceWrapper(ExampleSource):
    def __init__(self, source: ExampleSource) -> None:
        self.source, self.info = source, source.info
        budget = get_declared_budget(self.info.settings)
        # An external attack's norm is not known for certain.
        budget = budget if "passes" in self.info.settings else None
        self.norm, self.eps = budget.norm if budget else "linf", budget.eps if budget else None

    @override
    def check_labels(self, request: ExampleRequest) -> LabelCheck | None:
        return self.source.check_labels(request)

    @override
    def get_rounding_error(self, request: ExampleRequest) -> float:
        return self.source.get_rounding_error(request)

    @override
    def get_key(self, request: ExampleRequest) -> str | None:
        key = self.source.get_key(request)
        return key and compute_hash([], key, type(self).__name__)


class CachedSource(SourceWrapper):
    def __init__(self, source: ExampleSource, cache: ExampleCache, stage: str) -> None:
        super().__init__(source)
        self._cache, self._stage = cache, stage

    @override
    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        if (key := self.get_key(request)) is None:
            return self.source.get_examples(request)

        def compute() -> tuple[Tensor, Tensor]:
            examples = self.source.get_examples(request)
            return examples.x, examples.valid.cpu()

        linf_eps = self.eps if self.norm == "linf" else None
        return AdversarialBatch(*self._cache.get_or_compute((self._stage, key), request.pixels, linf_eps, compute))


class QuantizedSource(SourceWrapper):
    """Examples as an 8-bit image file would hold them."""

    @override
    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        examples = self.source.get_examples(request)
        return replace(examples, x=round_to_8_bits(examples.x, request.pixels, self.norm, self.eps))

    @override
    def get_rounding_error(self, request: ExampleRequest) -> float:
        # The budget holds around the clean image's own 8-bit version.
        return Budget(self.norm, 0).measure(request.pixels - (request.pixels * 255).round() / 255)


class ObservedSource(SourceWrapper):
    """Passes each new batch of examples to ``sink``."""

    def __init__(self, source: ExampleSource, sink: ExampleSink) -> None:
        super().__init__(source)
        self._sink = sink

    @override
    def get_examples(self, request: ExampleRequest) -> AdversarialBatch:
        examples = self.source.get_examples(request)
        self._sink(self.info.attack, self.info.surrogate, request.images.get_indices(), examples.x)
        return examples
