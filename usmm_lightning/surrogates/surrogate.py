"""A differentiable classifier that examples are made on."""

from functools import cached_property
from typing import override

import torch
from torch import Tensor

from usmm_lightning.attacks.runner import AttackRunner
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.freezing.live import LiveNetwork
from usmm_lightning.models import Classifier
from usmm_lightning.models.chunks import compute_logits
from usmm_lightning.models.state import eval_mode
from usmm_lightning.surrogates.label_check import LabelCheck, check_logits
from usmm_lightning.utils.modules import ModuleCall
from usmm_lightning.utils.randomness import seed_global_generators

# For a smaller module, refreshing a copy costs more than its faster passes save.
MIN_OPTIMIZED_PARAMETERS = 20_000


class Surrogate:
    """``model`` as it was when it was first used, or frozen. ``pool`` names the pool that it was fitted for."""

    is_live = False

    def __init__(self, model: Classifier, pool: str | None = None) -> None:
        self.model, self.pool = model, pool
        self._class_counts: dict[torch.Size, int] = {}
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

    @property
    def has_private_copy(self) -> bool:
        """False if the weights that ``search_model`` reads can still change."""
        members = getattr(self.search_model, "members", [self.search_model])
        return all(m.network is not m.module and next(m.network.parameters(), None) is not None for m in members)

    def freeze(self) -> "Surrogate":
        """Return a surrogate whose copy and hashes are those of the model now: this one, if that is unchanged."""
        identity = self.model.compute_identity()
        if identity is not None and identity == vars(self).get("identity"):
            return self
        surrogate = Surrogate(self.model, self.pool)
        surrogate.identity, surrogate.fingerprints = identity, self.model.compute_fingerprints()
        surrogate.search_model = self.model.frozen()
        return surrogate

    def _compute_logits(self, x: Tensor, chunk_size: int | None) -> Tensor:
        with eval_mode(self.search_model):
            return compute_logits(self.search_model, x.clamp(0, 1), chunk_size)

    def predict_classes(self, x: Tensor, chunk_size: int | None = None) -> Tensor:
        return self._compute_logits(x, chunk_size).argmax(1)

    def get_class_count(self, x: Tensor) -> int:
        if x.shape[1:] not in self._class_counts:
            self._class_counts[x.shape[1:]] = self._compute_logits(x[:2], None).shape[1]
        return self._class_counts[x.shape[1:]]

    def check_labels(self, sample: ImageBatch | None, class_count: int | None, chunk_size: int | None) -> LabelCheck:
        """``class_count`` is the victims', or None if it is unknown."""
        if self.is_live or sample is None or not sample.labelled:
            return LabelCheck()
        key = sample.content_hash, class_count
        if key not in self._label_checks:
            own_count = self.get_class_count(sample.x)
            if class_count in (None, own_count):
                with seed_global_generators(0, sample.x.device):
                    logits = self._compute_logits(sample.x, chunk_size).cpu()
                self._label_checks[key] = check_logits(logits, sample.classes.cpu())
            else:
                self._label_checks[key] = LabelCheck(f"has {own_count} classes and the victims {class_count}")
        return self._label_checks[key]

    def select_labels(
        self, attack: AttackRunner, images: ImageBatch, check: LabelCheck, class_count: int | None
    ) -> Tensor:
        """Return targets or labels, or the surrogate's own predictions where ``check`` found that it lacks them."""
        if attack.info.targeted:
            own_count = self.get_class_count(images.x)
            if reason := check.reason or (class_count not in (None, own_count) and f"has {own_count} classes"):
                raise ValueError(
                    f"A targeted attack needs a surrogate that knows the victims' classes, but {self.model.name} "
                    f"{reason}. Map its outputs with Classifier(classes=...), or use surrogates='auto'."
                )
            return images.get_targets(own_count)
        if check.reason or not images.labelled:
            return self.predict_classes(images.x, attack.chunk_size)
        if not check.mismatched_classes:
            return images.classes
        is_mismatched = torch.isin(images.classes, images.classes.new_tensor(check.mismatched_classes))
        return torch.where(is_mismatched, self.predict_classes(images.x, attack.chunk_size), images.classes)


class LiveSurrogate(Surrogate):
    """The module that a Trainer is running. Its weights change, so nothing made with it is reused."""

    is_live = True

    def __init__(self, model: Classifier) -> None:
        super().__init__(model)
        self.identity = None

    @cached_property
    def search_model(self) -> Classifier:
        call = self.model.module
        assert isinstance(call, ModuleCall)
        if sum(weight.numel() for weight in call.parameters()) < MIN_OPTIMIZED_PARAMETERS:
            return self.model
        network = LiveNetwork(call)
        network.refresh()
        return self.model.replace_module(network)

    def refresh(self, verify: bool = False) -> None:
        """Call it whenever the module may have changed."""
        vars(self).pop("fingerprints", None)
        if "search_model" in vars(self) and isinstance(network := self.search_model.module, LiveNetwork):
            network.refresh(verify=verify)

    @override
    def freeze(self) -> Surrogate:
        return self
