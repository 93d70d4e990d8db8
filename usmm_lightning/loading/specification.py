"""Loading a model from its specification on the command line."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.loading.checkpoints import read_checkpoint
from usmm_lightning.loading.loaded_network import LoadedNetwork, ResizeRecipe, Size
from usmm_lightning.loading.pretrained import TIMM_PREFIXES, check_has_head, load_published
from usmm_lightning.loading.user_networks import load_user_network
from usmm_lightning.models.classifier import Classifier
from usmm_lightning.utils.pixels import Statistic, check_count

_WEIGHTS_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar")


@dataclass(frozen=True)
class LoadedModel:
    """A classifier, how its owner resizes image files, and its class names, where its weights record those."""

    classifier: Classifier
    resize: ResizeRecipe | None
    class_names: list[str] | None


class ToGreyscale(nn.Module):
    """Lets a one-channel network take the RGB images that files are decoded to."""

    def forward(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def split_spec(spec: str) -> tuple[str, str]:
    """What builds the model, and its weights file. Either may be empty."""
    if spec.startswith(TIMM_PREFIXES):
        return spec, ""
    origin, _, weights = spec.partition("@")
    if Path(spec).is_file() or (not weights and Path(spec).suffix in _WEIGHTS_SUFFIXES):
        return "", spec
    return origin, weights


def _load_checkpoint(origin: str, weights: str, size: Size | None) -> LoadedNetwork:
    from usmm_lightning.loading.fit_checkpoint import is_fit_checkpoint, load_fit_checkpoint  # These import timm.
    from usmm_lightning.loading.timm_networks import load_timm_weights

    checkpoint = read_checkpoint(Path(weights))
    if is_fit_checkpoint(checkpoint):
        return load_fit_checkpoint(checkpoint, Path(weights), size)
    architecture = origin or getattr(checkpoint.get("args"), "model", None)
    if not isinstance(architecture, str):
        raise ValueError(f"{weights} does not name its model. Write ARCHITECTURE@{weights} or FILE.py:CLASS@{weights}.")
    return load_timm_weights(architecture, checkpoint, weights, size)


def _load_network(spec: str, size: Size | None) -> LoadedNetwork:
    origin, weights = split_spec(spec)
    if ":" in origin and not origin.startswith(TIMM_PREFIXES):
        checkpoint = read_checkpoint(Path(weights)) if weights else {}
        network = LoadedNetwork(load_user_network(origin, checkpoint, weights), {})
    elif weights:
        network = _load_checkpoint(origin, weights, size)
    else:
        return load_published(spec, size)
    check_has_head(network.module, spec)
    name = Path(weights).stem if weights else origin.rpartition(":")[2]
    source = "@".join(Path(part).name for part in (origin, weights) if part)
    return replace(network, options=network.options | {"name": name, "source": source})


def load_spec(spec: str, image_size: Size | None = None, **overrides: Any) -> LoadedModel:
    """``overrides`` are ``Classifier`` arguments that replace the weights' own, unless they are None.

    ``image_size`` becomes the input size of a timm network, unless ``usmm fit`` recorded the size it was trained at.
    """
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        network = _load_network(spec, image_size)
    module = network.module
    if getattr(module, "in_chans", None) == 1:
        module = nn.Sequential(ToGreyscale(), module)
    options = network.options | {name: value for name, value in overrides.items() if value is not None}
    classifier = Classifier(module, **options).eval()
    classifier.fit_to_classes = network.is_published and options.get("classes") is None
    return LoadedModel(classifier, network.resize, network.class_names)


def load_model(
    spec: str,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    size: int | Size | None = None,
    **options: Any,
) -> Classifier:
    """Load a model in any form that the command line accepts.

    Args:
        spec: A timm, torchvision or Hugging Face name, a checkpoint of ``usmm fit`` or of timm's training script,
            ARCHITECTURE@WEIGHTS, or FILE.py:CLASS[@WEIGHTS] (also MODULE:CLASS[@WEIGHTS]).
        mean: Replaces the weights' own normalisation, together with ``std``.
        std: See ``mean``.
        size: Replaces the weights' own input size.
        options: Other arguments of ``Classifier``, such as ``classes``.
    """
    if isinstance(size, int):
        check_count("size", size)
        size = size, size
    return load_spec(spec, size, mean=mean, std=std, size=size, **options).classifier
