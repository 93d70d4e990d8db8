"""Checkpoints of ``usmm fit``."""

from pathlib import Path
from typing import Any

import timm
import yaml

from usmm_lightning.loading.checkpoints import load_weights
from usmm_lightning.loading.loaded_network import LoadedNetwork, ResizeRecipe, Size
from usmm_lightning.loading.timm_networks import get_size_arguments

# The checkpoint entry that holds the training images' "size" and "class_names".
DATA_KEY = "usmm_data"


def is_fit_checkpoint(checkpoint: dict[str, Any]) -> bool:
    has_settings = {"name", "pretrained", "size"} <= set(checkpoint.get("hyper_parameters", ()))
    return has_settings and "mean" in checkpoint.get("state_dict", ())


def get_training_size(checkpoint: dict[str, Any], path: Path) -> Size | None:
    """The size of the training images. A checkpoint without ``DATA_KEY`` has it in its run's config.yaml."""
    if size := checkpoint.get(DATA_KEY, {}).get("size"):
        return size[0], size[1]
    directory = path.resolve().parent
    config_path = (directory.parent if directory.name == "checkpoints" else directory) / "config.yaml"
    if not config_path.is_file():
        return None
    try:
        config = yaml.safe_load(config_path.read_bytes())
        is_same_run = config["model"]["name"] == checkpoint["hyper_parameters"]["name"]
        return (int(config["data"]["size"]),) * 2 if is_same_run else None
    except (yaml.YAMLError, KeyError, TypeError):
        return None


def load_fit_checkpoint(checkpoint: dict[str, Any], path: Path, default_size: Size | None) -> LoadedNetwork:
    """``default_size`` applies if the training size is not recorded."""
    settings, state = checkpoint["hyper_parameters"], checkpoint["state_dict"]
    network_size = (settings["size"],) * 2 if settings["size"] else None
    image_size = get_training_size(checkpoint, path) or default_size or network_size
    if image_size is None:
        raise ValueError(
            f"{path} does not record its image size, and its run's config.yaml is not beside it. "
            "Pass the --data.size that it was trained with as --size."
        )
    size_arguments = get_size_arguments(settings["name"], network_size)
    module = timm.create_model(settings["name"], num_classes=settings["num_classes"], **size_arguments)
    load_weights(module, {key: value for key, value in state.items() if key not in ("mean", "std")}, settings["name"])
    options = {"mean": state["mean"], "std": state["std"], "size": network_size or image_size}
    return LoadedNetwork(module, options, ResizeRecipe(image_size), checkpoint.get(DATA_KEY, {}).get("class_names"))
