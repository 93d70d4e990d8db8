"""A model that is scored: pixels to predicted classes."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.models import Classifier
from usmm_lightning.models.chunks import predict_classes, retry_on_oom
from usmm_lightning.models.properties import ModelProperties, is_differentiable, probe_model
from usmm_lightning.models.state import eval_mode


def describe_model(model: Classifier, fingerprints: list[str]) -> dict[str, Any]:
    """Return a report's entry for a victim or surrogate."""
    mean, std = (None if v is None else v.flatten().tolist() for v in (model.mean, model.std))
    description = {"weights": model.source or model.name, "sha256": fingerprints}
    defense = {} if model.defense is None else {"defense": " ".join(repr(model.defense).split())}
    return description | {"size": model.size and list(model.size), "mean": mean, "std": std} | defense


class Victim:
    """``model`` during one evaluation, run as its owner runs it. Lightning sets the mode of a live one."""

    def __init__(self, model: Classifier, is_live: bool = False) -> None:
        self.model, self.is_live = model, is_live
        self._properties: dict[bool, ModelProperties] = {}

    @cached_property
    def fingerprints(self) -> list[str]:
        return self.model.compute_fingerprints()

    @cached_property
    def identity(self) -> str | None:
        return None if self.is_live else self.model.compute_identity()

    def _enter_mode(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_live else eval_mode(self.model)

    def get_properties(self, x: Tensor) -> ModelProperties:
        has_several_images = len(x) > 1  # A single image cannot show a dependence on the batch.
        if True not in self._properties and has_several_images not in self._properties:
            with self._enter_mode():
                self._properties[has_several_images] = probe_model(self.model, x)
        return self._properties[max(self._properties)]

    def predict(self, x: Tensor, chunk_size: int | None, padding: Tensor | None = None) -> Tensor:
        """A victim whose output depends on its batch gets a whole one, filled from ``padding``."""
        batch = x
        if padding is not None and padding.shape[1:] == x.shape[1:] and len(padding) > len(x):
            batch = torch.cat([x, padding[len(x) :].to(x)])
        properties = self.get_properties(batch)
        with self._enter_mode():
            if properties.depends_on_batch or properties.is_randomized:
                return predict_classes(self.model, batch, len(batch))[: len(x)]
            if chunk_size is None and x.is_cuda:
                return retry_on_oom(partial(predict_classes, self.model, x), len(x))[0]
            return predict_classes(self.model, x, chunk_size)

    def has_gradient(self, x: Tensor) -> bool:
        with self._enter_mode():
            return is_differentiable(self.model, x)


def get_class_count(properties: Iterable[ModelProperties]) -> int | None:
    """That of the first victim that returns scores; class indices do not reveal it."""
    return next(filter(None, (item.class_count for item in properties)), None)
