"""Building a network from the user's class or function."""

import inspect
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from usmm_lightning.loading.checkpoints import allow_plain_data, get_state_dict, load_weights


def _import_factory(origin: str) -> Any:
    location, _, attribute = origin.rpartition(":")
    path = Path(location).resolve() if location.endswith(".py") else None
    # Imported through sys.path, so that spawned processes can import it too.
    sys.path.insert(0, str(path.parent if path else Path.cwd()))
    module = import_module(path.stem if path else location)
    if path and Path(module.__file__ or "").resolve() != path:
        raise ValueError(f"Cannot import {location}: {module.__file__} has the same module name. Rename one file.")
    return getattr(module, attribute)


def _get_factory_arguments(factory: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    accepts_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    hyperparameters = checkpoint.get("hyper_parameters", {}).items()
    return {name: value for name, value in hyperparameters if name in parameters or (accepts_any and name[0] != "_")}


def _build_network(factory: Any, checkpoint: dict[str, Any], path: str, origin: str) -> nn.Module:
    state = get_state_dict(checkpoint)
    is_lightning = hasattr(factory, "load_from_checkpoint") and "pytorch-lightning_version" in checkpoint
    if is_lightning:
        # Lightning instantiates LightningCLI's nested classes and runs the module's loading hooks. It raises
        # RuntimeError for keys that a wrapper has renamed, which load_weights resolves below.
        with suppress(RuntimeError), allow_plain_data():
            restored: nn.Module = factory.load_from_checkpoint(path, map_location="cpu", weights_only=True)
            if state is not checkpoint["state_dict"]:
                load_weights(restored, state, origin)
            return restored
    module = factory(**_get_factory_arguments(factory, checkpoint))
    if not isinstance(module, nn.Module):
        raise ValueError(f"{origin} returned a {type(module).__name__}, not an nn.Module.")
    if checkpoint:
        load_weights(module, state, origin)
    return module


def load_user_network(origin: str, checkpoint: dict[str, Any], path: str) -> nn.Module:
    """``origin`` is FILE.py:NAME or MODULE:NAME. ``checkpoint`` is empty if it builds the weights itself."""
    try:
        return _build_network(_import_factory(origin), checkpoint, path, origin)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Cannot build {origin}: {error}. Name a class or function that needs no arguments."
        ) from error
