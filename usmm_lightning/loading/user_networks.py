"""Building a network from the user's class or function."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from usmm_lightning.loading.checkpoints import allow_plain_data, get_state_dict, load_weights
from usmm_lightning.loading.loaded_network import LoadedNetwork


@contextmanager
def _search_directory(directory: str) -> Iterator[None]:
    sys.path.insert(0, directory)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(directory)


def _import_with_siblings(directory: str, name: str) -> ModuleType:
    """Also import the files in ``directory`` that the module's methods import, which they could not find later."""
    with _search_directory(directory):
        module = import_module(name)
        path = Path(getattr(module, "__file__", None) or "")
        is_local = path.suffix == ".py" and path.is_relative_to(directory)
        classes = [n for n in ast.parse(path.read_bytes() if is_local else "").body if isinstance(n, ast.ClassDef)]
        for node in (node for definition in classes for node in ast.walk(definition)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for sibling in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
                if PathFinder.find_spec(sibling.partition(".")[0], [directory]):
                    with suppress(ImportError):
                        import_module(sibling)
    return module


@dataclass(frozen=True)
class UserImport:
    """Unpickling it imports the user's module, so that a spawned process finds the classes that follow it."""

    directory: str
    name: str

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update(state)
        if self.name not in sys.modules:
            _import_with_siblings(self.directory, self.name)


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


def load_user_network(origin: str, checkpoint: dict[str, Any], path: str) -> LoadedNetwork:
    """``origin`` is FILE.py:NAME or MODULE:NAME. ``checkpoint`` is empty if it builds the weights itself."""
    location, _, attribute = origin.rpartition(":")
    file = Path(location).resolve() if location.endswith(".py") else None
    directory, name = (str(file.parent), file.stem) if file else (str(Path.cwd()), location)
    try:
        module = _import_with_siblings(directory, name)
        if file and Path(module.__file__ or "").resolve() != file:
            raise ValueError(f"Cannot import {location}: {module.__file__} has the same module name. Rename one file.")
        with _search_directory(directory):
            network = _build_network(getattr(module, attribute), checkpoint, path, origin)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Cannot build {origin}: {error}. Name a class or function that needs no arguments."
        ) from error
    return LoadedNetwork(network, {}, user_import=UserImport(directory, name))
