"""A command's models, with what their weights record about image files and classes."""

from dataclasses import dataclass
from typing import Any

from usmm_lightning.loading.loaded_network import ResizeRecipe, Size
from usmm_lightning.loading.specification import load_network
from usmm_lightning.models.classifier import Classifier, create_classifier


@dataclass(frozen=True)
class LoadedModel:
    """A classifier, how its owner resizes image files, and its class names, where its weights record those."""

    classifier: Classifier
    resize: ResizeRecipe | None
    class_names: list[str] | None


def load_spec(
    spec: str, image_size: Size | None = None, allows_headless: bool = False, **overrides: Any
) -> LoadedModel:
    """See ``load_network`` for ``image_size``, and ``create_classifier`` for ``overrides``."""
    network = load_network(spec, image_size, allows_headless)
    return LoadedModel(create_classifier(network, **overrides), network.resize, network.class_names)
