"""Creating timm networks with the input size, channel count and head that their weights need."""

from dataclasses import replace
from typing import Any

import timm
from timm.data.config import resolve_data_config
from torch import nn

from usmm_lightning.loading.checkpoints import StateDict, get_state_dict, load_weights
from usmm_lightning.loading.loaded_network import LoadedNetwork, ResizeRecipe, Size


def get_size_arguments(name: str, size: Size | None) -> dict[str, Any]:
    """The ``timm.create_model`` arguments for input of ``size``. Most convolutional networks accept none."""
    is_fixed_size = getattr(timm.get_pretrained_cfg(name.partition(".")[0]), "fixed_input_size", False)
    return {"img_size": size} if size and is_fixed_size else {}


def get_preprocessing(
    module: nn.Module, overrides: dict[str, Any] | None = None
) -> tuple[dict[str, Any], ResizeRecipe]:
    """``Classifier`` arguments and the evaluation resize. ``overrides`` are arguments of timm's training script."""
    # pretrained_cfg describes the published weights; it does not follow img_size= or in_chans=.
    input_size = timm.models.get_model_input_config(module)["input_size"]
    config = resolve_data_config({**(overrides or {}), "input_size": input_size}, model=module)
    channel_count, size = input_size[0], tuple(input_size[1:])
    statistics = {
        name: values if len(values) == channel_count else (sum(values) / len(values),) * channel_count
        for name, values in (("mean", config["mean"]), ("std", config["std"]))
    }
    interpolation = "bilinear" if config["interpolation"] == "random" else config["interpolation"]
    return {**statistics, "size": size}, ResizeRecipe(size, config["crop_mode"], config["crop_pct"], interpolation)


def describe_network(module: nn.Module, size: Size | None, overrides: dict[str, Any] | None = None) -> LoadedNetwork:
    options, resize = get_preprocessing(module, overrides)
    size = size or resize.size
    return LoadedNetwork(module, options | {"size": size}, replace(resize, size=size))


def _get_layer_shape(state: StateDict, layer: str | tuple[str, ...] | None) -> tuple[int, ...] | None:
    suffix = f".{layer[0] if isinstance(layer, tuple | list) else layer}.weight"
    # The shortest key, because an inner layer may have the same name.
    key = min((key for key in state if f".{key}".endswith(suffix)), key=len, default=None)
    return None if key is None else tuple(state[key].shape)


def load_timm_weights(architecture: str, checkpoint: dict[str, Any], path: str, size: Size | None) -> LoadedNetwork:
    """``architecture`` with a state dict or a checkpoint of timm's training script."""
    if not timm.is_model(architecture):
        raise ValueError(f"{architecture!r} is not a timm architecture. For your own, write FILE.py:CLASS@{path}.")
    state, config = get_state_dict(checkpoint), timm.get_pretrained_cfg(architecture)
    training_arguments = getattr(checkpoint.get("args"), "__dict__", {})
    if input_size := training_arguments.get("input_size"):
        size = size or (input_size[1], input_size[2])
    elif side := training_arguments.get("img_size"):
        size = size or (side, side)
    head_shape = _get_layer_shape(state, getattr(config, "classifier", None))
    stem_shape = _get_layer_shape(state, getattr(config, "first_conv", None))
    arguments = {
        "global_pool": training_arguments.get("gp"),
        **training_arguments.get("model_kwargs", {}),
        **get_size_arguments(architecture, size),
        "in_chans": 1 if stem_shape and stem_shape[1] == 1 else None,
        "num_classes": head_shape[0] if head_shape else 0,
    }
    module = timm.create_model(architecture, pretrained=False, checkpoint_path=None, **arguments)
    load_weights(module, state, architecture, "If they were trained at another input size, pass --size.")
    return describe_network(module, size, training_arguments)
