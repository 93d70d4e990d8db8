"""A model that takes part in a run, as a surrogate, a victim or both."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.freezing.live import LiveNetwork
from usmm_lightning.models.chunks import compute_logits, retry_on_oom
from usmm_lightning.models.classifier import Classifier
from usmm_lightning.models.function import ModuleCall
from usmm_lightning.models.state import eval_mode
from usmm_lightning.surrogates.label_check import LabelCheck, check_predictions
from usmm_lightning.utils.pixels import Statistic
from usmm_lightning.utils.randomness import get_global_state_hash, seed_global_generators

LIVE = "live"
# For a smaller module, refreshing a copy costs more than its faster passes save.
MIN_OPTIMIZED_PARAMETERS = 20_000


class ModelEntry:
    live = False

    def __init__(self, model: Classifier) -> None:
        self.model = model
        self.is_randomized = False
        self._class_count: int | None = None
        self._depends_on_batch: bool | None = None
        self._label_checks: dict[tuple[str, int | None], LabelCheck] = {}

    @cached_property
    def search_model(self) -> Classifier:
        """What examples are made on."""
        return self.model.frozen()

    @cached_property
    def fingerprints(self) -> list[str]:
        return self.model.compute_fingerprints()

    @cached_property
    def identity(self) -> str | None:
        return self.model.compute_identity()

    def refresh(self) -> None:
        """Discard everything derived from the model, unless it is provably unchanged."""
        identity = self.model.compute_identity()
        if identity is None or identity != vars(self).get("identity"):
            model = self.model
            vars(self).clear()
            ModelEntry.__init__(self, model)
            self.identity = identity

    def freeze(self) -> None:
        """Take the copy and its hashes at the same moment."""
        _ = self.search_model, self.fingerprints, self.identity

    @property
    def has_private_copy(self) -> bool:
        """False if the weights that ``search_model`` reads can still change."""
        members = getattr(self.search_model, "members", [self.search_model])
        return all(m.network is not m.module and next(m.network.parameters(), None) is not None for m in members)

    def score(self, x: Tensor, chunk_size: int | None, padding: Tensor | None = None) -> Tensor:
        """A victim's logits. If its output depends on the batch, it gets a whole batch, filled from ``padding``."""
        batch = x
        if padding is not None and padding.shape[1:] == x.shape[1:] and len(padding) > len(x):
            batch = torch.cat([x, padding[len(x) :].to(x)])
        with nullcontext() if self.live else eval_mode(self.model):  # Lightning has set the module's mode.
            if self._depends_on_batch is None:
                self._probe(batch)
            if self._depends_on_batch or self.is_randomized:
                logits = compute_logits(self.model, batch, len(batch))[: len(x)]
            elif chunk_size is None and x.is_cuda:
                logits = retry_on_oom(partial(compute_logits, self.model, x), len(x))[0]
            else:
                logits = compute_logits(self.model, x, chunk_size)
        self._class_count = logits.shape[1]
        return logits

    def _probe(self, x: Tensor) -> None:
        """Find out whether the output is random, or depends on the other images of a batch."""

        def run(pair: Tensor) -> Tensor:
            with seed_global_generators(0, x.device):
                state = get_global_state_hash(x.device)
                logits = compute_logits(self.model, pair, 2)[0]
                self.is_randomized |= state != get_global_state_hash(x.device)
            return logits

        try:
            is_equal = partial(torch.allclose, run(x[:2]), rtol=1e-4, atol=1e-5, equal_nan=True)
            differs = not is_equal(run(torch.cat([x[:1], 1 - x[1:2]])))
            if differs and not is_equal(run(x[:2])):  # It has a generator of its own.
                self.is_randomized = True
        except (RuntimeError, ValueError):  # It may need the loader's batch size; any other error comes again.
            differs = True
        if len(x) > 1 or differs or self.is_randomized:
            self._depends_on_batch = differs

    def predict_classes(self, x: Tensor, chunk_size: int | None = None) -> Tensor:
        """A surrogate's predictions, which are attacked where the labels cannot be."""
        with eval_mode(self.search_model):
            logits = compute_logits(self.search_model, x.clamp(0, 1), chunk_size)
        self._class_count = logits.shape[1]
        return logits.argmax(1)

    def get_class_count(self, x: Tensor) -> int:
        if self._class_count is None:
            self.predict_classes(x[:2])
        assert self._class_count is not None
        return self._class_count

    def get_victim_class_count(self, x: Tensor, chunk_size: int | None) -> int:
        """Like ``get_class_count``, but it makes no search copy."""
        with nullcontext() if self.live else eval_mode(self.model):
            if self._depends_on_batch is None:
                self._probe(x)
        return self.model.class_count or self.score(x, chunk_size).shape[1]

    def check_labels(self, sample: ImageBatch | None, class_count: int | None, chunk_size: int | None) -> LabelCheck:
        if self.live or sample is None or not sample.labelled:
            return LabelCheck()
        key = sample.content_hash, class_count
        if key not in self._label_checks:
            if class_count in (None, own_count := self.get_class_count(sample.x)):
                with seed_global_generators(0, sample.x.device):
                    predictions = self.predict_classes(sample.x, chunk_size).cpu()
            else:
                predictions = torch.empty(0)
            self._label_checks[key] = check_predictions(predictions, sample.classes.cpu(), own_count, class_count)
        return self._label_checks[key]

    def describe(self) -> dict[str, Any]:
        model = self.model
        mean, std = (None if v is None else v.flatten().tolist() for v in (model.mean, model.std))
        size = model.size and list(model.size)
        description = {"weights": model.source or model.name, "sha256": self.fingerprints}
        defense = {} if model.defense is None else {"defense": " ".join(repr(model.defense).split())}
        return description | {"size": size, "mean": mean, "std": std} | defense


class LiveEntry(ModelEntry):
    """The LightningModule itself, without any DDP wrapper. It is scored in the Trainer's precision."""

    live = True

    def __init__(
        self,
        module: nn.Module,
        forward: str | Callable[..., Any] | None,
        precision: Any,
        mean: Statistic | None,
        std: Statistic | None,
    ) -> None:
        self._precision = precision
        self._call = ModuleCall(module, forward, self._get_context)
        super().__init__(Classifier(self._call, mean, std, name=LIVE, source=type(module).__name__))
        self.identity = None  # Its weights change, so nothing made with it is reused.

    def _get_context(self) -> Any:
        # Input gradients underflow under fp16 autocast, so the search runs without it.
        is_fp16_search = torch.is_grad_enabled() and self._precision.precision == "16-mixed"
        return nullcontext() if is_fp16_search else self._precision.forward_context()

    @cached_property
    def search_model(self) -> Classifier:
        if sum(weight.numel() for weight in self._call.parameters()) < MIN_OPTIMIZED_PARAMETERS:
            return self.model
        network = LiveNetwork(self._call)
        network.refresh()
        return self.model.replace_module(network)

    def refresh(self) -> None:
        """Call it whenever the module's weights may have changed."""
        vars(self).pop("fingerprints", None)
        self._depends_on_batch = None
        if "search_model" in vars(self) and isinstance(network := self.search_model.module, LiveNetwork):
            network.refresh()

    def freeze(self) -> None:
        """The live module is never frozen."""
