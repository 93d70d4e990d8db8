"""Loading a model from its specification on the command line."""

from dataclasses import replace
from pathlib import Path

import torch

from usmm_lightning.loading.checkpoints import read_checkpoint
from usmm_lightning.loading.loaded_network import LoadedNetwork, Size
from usmm_lightning.loading.pretrained import TIMM_PREFIXES, check_has_head, load_published
from usmm_lightning.loading.user_networks import load_user_network

_WEIGHTS_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar")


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


def _load_any_form(spec: str, size: Size | None, allows_headless: bool) -> LoadedNetwork:
    origin, weights = split_spec(spec)
    if ":" in origin and not origin.startswith(TIMM_PREFIXES):
        checkpoint = read_checkpoint(Path(weights)) if weights else {}
        network = load_user_network(origin, checkpoint, weights)
    elif weights:
        network = _load_checkpoint(origin, weights, size)
    else:
        return load_published(spec, size, allows_headless)
    check_has_head(network.module, spec)
    name = Path(weights).stem if weights else origin.rpartition(":")[2]
    source = "@".join(Path(part).name for part in (origin, weights) if part)
    return replace(network, options=network.options | {"name": name, "source": source})


def load_network(spec: str, size: Size | None = None, allows_headless: bool = False) -> LoadedNetwork:
    """``size`` becomes the input size of a timm network, unless ``usmm fit`` recorded the size it was trained at."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        network = _load_any_form(spec, size, allows_headless)
    return replace(network, channel_count=1) if getattr(network.module, "in_chans", None) == 1 else network
