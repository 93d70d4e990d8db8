"""The surrogates and victims of one Trainer run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from usmm_lightning.callback import compat
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.model_entry import LIVE, LiveEntry, ModelEntry
from usmm_lightning.evaluation.registry import AUTO, Entries, ModelRegistry, Models, deduplicate_names, list_models
from usmm_lightning.surrogates import fit_pretrained_surrogate, fit_surrogates

Role = Literal["evaluation", "training"]


@dataclass
class RunModels:
    """Models are loaded in ``setup``, but frozen and fitted only later, once any checkpoint has been restored."""

    trainer: Trainer
    registry: ModelRegistry
    live: LiveEntry
    adapter: BatchAdapter
    surrogate_data: Iterable[Any] | None
    seed: int
    victims: Entries = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _given: dict[Role, Entries] = field(default_factory=dict)
    _auto_roles: set[Role] = field(default_factory=set)
    _surrogates: dict[Role, Entries] = field(default_factory=dict)
    _original_devices: list[tuple[nn.Module, torch.device]] = field(default_factory=list)
    _is_frozen: bool = False

    @property
    def uses_live(self) -> bool:
        return any(entry.live for entries in (self.victims, *self._given.values()) for entry in entries.values())

    def add_victims(self, victims: Models | None, score_module: bool) -> None:
        entries = self.registry.resolve(list_models(victims), self.trainer.lightning_module, self.live)
        self.victims = ({LIVE: self.live} if score_module else {}) | entries

    def add_surrogates(self, role: Role, surrogates: Models) -> None:
        models = list_models(surrogates)
        if not models:
            argument = "surrogates" if role == "evaluation" else "train_surrogates"
            raise ValueError(f"{argument} is empty. Name a model, or leave it out to attack the module itself.")
        given = [(name, model) for name, model in models if model != AUTO]
        self._given[role] = self.registry.resolve(given, self.trainer.lightning_module, self.live)
        self._auto_roles |= {role} if len(given) < len(models) else set()

    def freeze(self) -> None:
        """Copy the surrogates, before training can change weights that they share with the module."""
        if not self._is_frozen:
            self._is_frozen = True
            for entry in dict.fromkeys(entry for entries in self._given.values() for entry in entries.values()):
                entry.refresh()
                entry.freeze()

    def prepare_victims(self, x: Tensor | None) -> Entries:
        """The victims with the weights that they have now, on the Trainer's device."""
        self.freeze()
        self.live.refresh()
        device, victims = self.trainer.strategy.root_device, dict(self.victims)
        for name, entry in self.victims.items():
            if entry.live:
                continue
            if x is not None:
                self.registry.check_preprocessing(entry, x)
            victims[name] = ModelEntry(entry.model)  # Hashed again, since a victim is not a private copy.
            original_device = next((weight.device for weight in entry.model.parameters()), device)
            if original_device != device:
                self._original_devices.append((entry.model.to(device), original_device))
        return victims

    def get_surrogates(
        self, role: Role, x: Tensor | None, class_count: int | None, get_sample: Callable[[], ImageBatch | None]
    ) -> Entries:
        """``class_count`` is the victims'. If it is unknown, published surrogates are compared with the sample."""
        self.freeze()
        if role not in self._surrogates:
            entries = list(self._given[role].items())
            for index, (name, entry) in enumerate(entries):
                if entry.live or x is None:
                    continue
                if class_count in (None, entry.get_class_count(x)):
                    self.registry.check_preprocessing(entry, x)
                if entry.model.fit_to_classes and (sample := get_sample()) and sample.labelled:
                    differs = entry.check_labels(sample, None, None).reason if class_count is None else None
                    if differs or class_count not in (None, entry.get_class_count(x)):
                        entries[index] = name, self._fit_published(name, entry, class_count)
            if role in self._auto_roles:
                pool = fit_surrogates(self._get_fitting_loader(), role=role, **self._get_fitting_options(class_count))
                entries += [(name, ModelEntry(model)) for name, model in pool.items()]
            self._surrogates[role] = deduplicate_names(entries)
        return self._surrogates[role]

    def _fit_published(self, name: str, entry: ModelEntry, class_count: int | None) -> ModelEntry:
        try:
            loader, options = self._get_fitting_loader(), self._get_fitting_options(class_count)
            fitted = ModelEntry(fit_pretrained_surrogate(entry.model, loader, **options))
        except ValueError as error:  # Its own predictions can still be attacked, and a check then fails.
            self.notes.append(f"{name} could not be fitted to the classes: {error}")
            return entry
        self.notes.append(f"{name} was fitted to the classes of the data.")
        return fitted

    def _get_fitting_loader(self) -> Iterable[Any]:
        if self.surrogate_data is not None:
            return self.surrogate_data
        loader, is_training_data = compat.get_source_loader(self.trainer)
        if isinstance(loader, Iterator):
            raise ValueError("The loader is an iterator, which fitting surrogates would exhaust. Pass surrogate_data=.")
        if not is_training_data:
            self.notes.append("Surrogates were fitted on the evaluation data; surrogate_data= can give them more.")
        return compat.apply_transfer_hooks(self.trainer, loader)

    def _get_fitting_options(self, class_count: int | None) -> dict[str, Any]:
        reader, bar = self.adapter.reader, self.trainer.progress_bar_callback
        options = {"mean": self.adapter.mean, "std": self.adapter.std, "seed": self.seed, "class_count": class_count}
        options |= {"image_key": reader.image_key, "label_key": reader.label_key}  # type: ignore[dict-item]
        return options | {"device": self.trainer.strategy.root_device, "progress": getattr(bar, "is_enabled", False)}

    def release(self) -> None:
        with torch.inference_mode(False):
            for model, device in self._original_devices:
                model.to(device)
        self._original_devices = []
