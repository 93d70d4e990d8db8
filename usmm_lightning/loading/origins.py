"""The public checkpoints that a network may have started from, found without reading its weights' values."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import nn

_TORCHVISION_HEADS = ("fc.", "classifier.", "head.", "heads.", "AuxLogits.", "aux")


def _get_timm_names(config: dict[str, Any], class_count: int | None) -> list[str]:
    if config.get("num_classes") == class_count:
        return []
    if config.get("source") == "hf-hub":
        return [f"hf-hub:{config['hf_hub_id']}"]
    return timm.list_pretrained(f"{config.get('architecture')}.{config.get('tag')}")


def _get_huggingface_names(name: str, class_count: int | None) -> list[str]:
    import transformers

    if not name or Path(name).exists():  # A local directory may hold the trained weights.
        return []
    with suppress(OSError):  # Loading its weights then reports the cause.
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.num_labels == class_count and any("Classification" in kind for kind in config.architectures or ()):
            return []
    return [name]


def _get_body_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in module.named_parameters() if not name.startswith(_TORCHVISION_HEADS)}


def _get_torchvision_names(module: nn.Module, class_count: int | None) -> list[str]:
    """torchvision records no name, so the architecture is found by its shapes, and every version is returned."""
    for name in torchvision.models.list_models(torchvision.models):
        if torchvision.models.get_model_builder(name).__module__ != type(module).__module__:
            continue
        with suppress(NotImplementedError), torch.device("meta"):  # RegNet computes its widths with tensors.
            versions = torchvision.models.get_model_weights(name)
            has_other_classes = len(versions.DEFAULT.meta["categories"]) != class_count
            if has_other_classes and _get_body_shapes(torchvision.models.get_model(name)) == _get_body_shapes(module):
                return timm.list_pretrained(f"{name}.tv*") or [f"torchvision/{name}.{item.name}" for item in versions]
    return []


def find_origins(module: nn.Module, class_count: int | None) -> Iterator[tuple[str, nn.Module]]:
    """Yield a checkpoint's name with each outermost timm, transformers or torchvision network inside ``module``.

    A checkpoint that already has ``class_count`` classes is left out, since it may be the trained model itself.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if config := getattr(module, "pretrained_cfg", None):
        names = _get_timm_names(config, class_count)
    elif "transformers" in libraries and hasattr(module, "name_or_path"):
        names = _get_huggingface_names(str(module.name_or_path), class_count)
    elif "torchvision" in libraries:
        names = _get_torchvision_names(module, class_count)
    else:
        for child in module.children():
            yield from find_origins(child, class_count)
        return
    yield from ((name, module) for name in names)
