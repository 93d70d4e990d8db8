"""Loading published networks by name, with the preprocessing that their weights were trained with."""

import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import nn

from usmm_lightning.loading.loaded_network import LoadedNetwork, Size
from usmm_lightning.loading.preprocessing import measure_preprocessing

TIMM_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")


def get_timm_preprocessing(module: nn.Module) -> dict[str, Any]:
    """The ``mean``, ``std`` and ``size`` of a timm network, following its ``img_size`` and ``in_chans``."""
    from usmm_lightning.loading.timm_networks import get_preprocessing  # timm is slow to import.

    return get_preprocessing(module)[0]


def is_headless(module: nn.Module) -> bool:
    """Whether it is a timm network that returns features or embeddings."""
    config, class_count = getattr(module, "pretrained_cfg", {}), getattr(module, "num_classes", None)
    # timm stores the projection of an image-text model as if it were a head.
    is_projection = (
        re.search("clip|pe_core", f"{config.get('architecture')}.{config.get('tag')}")
        and class_count == config["num_classes"]
        and class_count in (384, 512, 640, 768, 1024, 1152, 1280)
    )
    return class_count == 0 or bool(is_projection)


def check_has_head(module: nn.Module, name: str, needs_head: bool = False) -> None:
    if needs_head or is_headless(module):
        raise ValueError(
            f"{name} has no classification head, so its outputs are features and not logits. "
            "Choose fine-tuned weights, or train a head with `usmm fit`."
        )


def _load_timm(name: str, size: Size | None) -> LoadedNetwork:
    import timm

    from usmm_lightning.loading.timm_networks import describe_network, get_size_arguments

    try:
        architecture = name
        if size and name.startswith(TIMM_PREFIXES):
            hub_config: Any = timm.create_model(name).pretrained_cfg
            architecture = hub_config["architecture"]
        module = timm.create_model(name, pretrained=True, **get_size_arguments(architecture, size))
    except RuntimeError as error:
        known_names = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise ValueError(f"Cannot load {name!r}: {error} Weights of that architecture: {known_names}.") from error
    config: Any = module.pretrained_cfg
    network = describe_network(module, size)
    source = f"timm/{config['architecture']}.{config.get('tag', '')}"
    return replace(network, options=network.options | {"source": source}, class_names=config.get("label_names"))


def _load_torchvision(architecture: str, tag: str, name: str) -> LoadedNetwork:
    import timm
    import torchvision.models as torchvision

    if architecture not in torchvision.list_models(torchvision):
        suggestions = ", ".join(get_close_matches(architecture, timm.list_models())) or "resnet50.tv_in1k"
        raise ValueError(f"{name!r} is not a timm or torchvision classifier. Did you mean {suggestions}?")
    versions = torchvision.get_model_weights(architecture).__members__
    if tag not in versions:
        raise ValueError(f"torchvision's {architecture} has no weights {tag!r}. Choose from {', '.join(versions)}.")
    weights = versions[tag]
    options, resize = measure_preprocessing(weights.transforms(), name)
    options["source"] = f"torchvision/{architecture}.{weights.name}"
    return LoadedNetwork(torchvision.get_model(architecture, weights=weights), options, resize)


def load_published(name: str, timm_size: Size | None, allows_headless: bool) -> LoadedNetwork:
    """A timm, torchvision or Hugging Face network. ``torchvision/NAME[.WEIGHTS]`` forces torchvision's."""
    import timm

    timm_name = name.removeprefix("timm/")
    architecture, _, tag = name.removeprefix("torchvision/").partition(".")
    if name.startswith(TIMM_PREFIXES) or (timm.is_model(timm_name) and not tag.startswith("IMAGENET")):
        network = _load_timm(timm_name, timm_size)
    elif ("/" in name and not name.startswith("torchvision/")) or Path(name, "config.json").is_file():
        from usmm_lightning.loading.huggingface import load_huggingface

        network = load_huggingface(name)
    else:
        network = _load_torchvision(architecture, tag or "DEFAULT", name)
    if not allows_headless:
        check_has_head(network.module, name, network.needs_head)
    elif is_headless(network.module):
        network.module.reset_classifier(2)  # type: ignore[operator]
        network = replace(network, needs_head=True, class_names=None)
    return replace(network, options=network.options | {"name": name}, is_published=True)
