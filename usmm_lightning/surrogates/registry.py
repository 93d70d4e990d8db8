"""Naming the models that a user gave, and loading each once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.models import Classifier, Ensemble
from usmm_lightning.surrogates.surrogate import Surrogate
from usmm_lightning.utils.names import deduplicate_names

AUTO, LIVE = "auto", "live"

Model = str | nn.Module
Models = Sequence[Model] | Mapping[str, Model] | Model


def list_models(models: Models | None) -> list[tuple[str | None, Model]]:
    """(The user's name, model) pairs."""
    if isinstance(models, Mapping):
        return [(str(name), model) for name, model in models.items()]
    items: Any = models if isinstance(models, list | tuple | nn.ModuleList | None) else [models]
    return [(None, model) for model in items or []]


class ModelRegistry:
    """``mean`` and ``std`` describe the loader's batches, which bare modules receive."""

    def __init__(self, mean: Tensor | None, std: Tensor | None) -> None:
        self._mean, self._std = mean, std
        self._classifiers: dict[Model, Classifier] = {}
        self._names: dict[Model, str] = {}
        self._surrogates: dict[Classifier, Surrogate] = {}

    def load(self, models: list[tuple[str | None, Model]], live: Classifier | None) -> dict[str, Classifier]:
        """``live`` runs the LightningModule, if there is one."""
        named = []
        for name, model in models:
            if live is not None and (model == LIVE or model is live.module.owner):
                named.append((name or LIVE, live))
            elif LIVE in (name, model):
                raise ValueError(f"The name {LIVE!r} stands for a Trainer's LightningModule. Use another name.")
            else:
                classifier = self._get_classifier(model)
                named.append((name or self._get_default_name(model), classifier))
        return deduplicate_names(named)

    def freeze(self, model: Classifier) -> Surrogate:
        """Return a copy of ``model`` as it is now. An earlier run's copy is reused if it is still equal."""
        self._surrogates[model] = self._surrogates.get(model, Surrogate(model)).freeze()
        return self._surrogates[model]

    def check_preprocessing(self, classifier: Classifier, x: Tensor) -> None:
        """A bare timm module may expect the loader's batches or timm's preprocessing, so the two must agree."""
        if self._classifiers.get(classifier.module) is not classifier or classifier.size is None:
            return
        pairs: Any = ((self._mean, 0.0, classifier.mean), (self._std, 1.0, classifier.std))
        if classifier.size != x.shape[2:] or not all(
            (torch.as_tensor(default if given is None else given) - own).abs().max() < 1e-3
            for given, default, own in pairs
        ):
            raise ValueError(
                f"{classifier.name} is a bare timm module whose pretrained_cfg has another size or normalisation than "
                "the loader's batches. If it was trained on those batches, pass Classifier(model, mean, std) with the "
                "loader's mean and std. For timm's preprocessing, pass its name or Classifier.wrap(model)."
            )

    def _get_classifier(self, model: Model) -> Classifier:
        if model not in self._classifiers:
            if isinstance(model, Ensemble):
                self._classifiers[model] = model.with_default_preprocessing(self._mean, self._std)
            elif isinstance(model, str):
                self._classifiers[model] = Classifier.pretrained(model, allows_headless=True)
            else:
                self._classifiers[model] = Classifier.wrap(model, self._mean, self._std)
        return self._classifiers[model]

    def _get_default_name(self, model: Model) -> str:
        """Unique across roles, so that two networks of one class are never mistaken for each other."""
        names = ((name, None) for name in (*self._names.values(), self._classifiers[model].name))
        return self._names.setdefault(model, list(deduplicate_names(names))[-1])
