"""The surrogates and victims of one run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.backbones import load_backbones
from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.loading.pretrained import check_has_head
from usmm_lightning.models import Classifier
from usmm_lightning.surrogates.registry import AUTO, LIVE, ModelRegistry, Models, list_models
from usmm_lightning.surrogates.resolution import FittingContext, Role, resolve_surrogates
from usmm_lightning.surrogates.surrogate import LiveSurrogate, Surrogate


@dataclass
class RunModels:
    """Models are loaded at once, but frozen and fitted only later, once any checkpoint has been restored."""

    registry: ModelRegistry
    device: torch.device
    fitting: FittingContext | None = None
    live: LiveSurrogate | None = None
    victims: dict[str, Classifier] = field(default_factory=dict)
    _given: dict[Role, dict[str, Classifier]] = field(default_factory=dict)
    _pool_roles: set[Role] = field(default_factory=set)
    _frozen: dict[Classifier, Surrogate] = field(default_factory=dict)
    _surrogates: dict[Role, dict[str, Surrogate]] = field(default_factory=dict)
    _original_devices: list[tuple[nn.Module, torch.device]] = field(default_factory=list)

    @property
    def _live_model(self) -> Classifier | None:
        return self.live.model if self.live else None

    @property
    def uses_live(self) -> bool:
        return any(self._live_model in models.values() for models in (self.victims, *self._given.values()))

    def add_victims(self, victims: Models | None, includes_live: bool = False) -> None:
        self.victims = self.registry.load([(None, LIVE)] if includes_live else [], self._live_model)
        self.victims |= self.registry.load(list_models(victims), self._live_model)
        for name, model in self.victims.items():
            check_has_head(model, name, model.needs_head)

    def add_surrogates(self, role: Role, surrogates: Models) -> None:
        if not (models := list_models(surrogates)):
            argument = "surrogates" if role == "evaluation" else "train_surrogates"
            raise ValueError(f"{argument} is empty. Name a model, or leave it out to attack the module itself.")
        given = [(name, model) for name, model in models if model != AUTO]
        self._given[role] = self.registry.load(given, self._live_model)
        if len(given) < len(models):
            self._pool_roles.add(role)

    def freeze(self) -> None:
        """Copy the surrogates, before training can change weights that they share with the module."""
        for model in (model for models in self._given.values() for model in models.values()):
            if model not in self._frozen:
                is_live = model is self._live_model
                self._frozen[model] = self.live if self.live and is_live else self.registry.freeze(model)

    def get_victims(self, x: Tensor | None) -> dict[str, Victim]:
        """The victims with the weights that they have now, on the run's device."""
        self.freeze()
        if self.live:
            self.live.refresh(verify=True)
        for model in self.victims.values():
            if x is not None:
                self.registry.check_preprocessing(model, x)
            original_device = next((weight.device for weight in model.parameters()), self.device)
            if original_device != self.device and model is not self._live_model:
                self._original_devices.append((model.to(self.device), original_device))
        return self._create_victims()

    def _create_victims(self) -> dict[str, Victim]:
        return {name: Victim(model, model is self._live_model) for name, model in self.victims.items()}

    def get_surrogates(
        self, role: Role, x: Tensor | None, class_count: int | None, get_sample: Callable[[], ImageBatch | None]
    ) -> dict[str, Surrogate]:
        """The arguments are those of ``resolve_surrogates``."""
        self.freeze()
        if role not in self._surrogates:
            assert self.fitting
            given = {name: self._frozen[model] for name, model in self._given[role].items()}
            for surrogate in given.values():
                if x is not None and not surrogate.is_live and class_count in (None, surrogate.get_class_count(x)):
                    self.registry.check_preprocessing(surrogate.model, x)
            pool_role = role if role in self._pool_roles else None
            backbones = []
            if pool_role == "evaluation" and x is not None:
                backbones = load_backbones(list(self._create_victims().values()), x, class_count, self.fitting.notes)
            self._surrogates[role] = resolve_surrogates(
                given, pool_role, x, class_count, get_sample, self.fitting, backbones
            )
        surrogates = self._surrogates[role]
        return surrogates | {name: s.freeze() for name, s in surrogates.items() if not s.has_private_copy}

    def release(self) -> None:
        """Move the victims back to their own devices."""
        with torch.inference_mode(False):
            for model, device in self._original_devices:
                model.to(device)
        self._original_devices = []
