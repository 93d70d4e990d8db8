"""Reading weights files, and loading the weights that validation used into a module."""

import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path, PosixPath, WindowsPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

StateDict = Mapping[str, Any]

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights")
_AVERAGED = re.compile(r"(^|[._])(ema|swa|avg|averaged)([._]|$)", re.IGNORECASE)
_WRAPPER_NAMES = ("module", "_orig_mod")  # DataParallel and AveragedModel; torch.compile
_AVERAGING_COUNTERS = ("n_averaged", "initted", "step")


def allow_plain_data() -> AbstractContextManager[None]:
    """Let ``weights_only=True`` read the passive types that training scripts store beside their weights."""
    builders: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]  # of a scalar, and of an array
    types: list[Any] = [Namespace, PosixPath, WindowsPath, np.ndarray, np.dtype, *builders]
    types += [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # NumPy 1's names
    types += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    # On exit the context removes its entries, including any that the caller had registered.
    registered = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([entry for entry in types if entry not in registered])


def _has_legacy_format(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(512)
    return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in header[:32] or header[257:262] == b"ustar"


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"The weights file {path} does not exist.")
    message = f"{path} does not hold plain weights. Save them with torch.save(model.state_dict(), path)."
    try:
        with allow_plain_data():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, SafetensorError) as error:
        if isinstance(error, PermissionError):
            raise
        if _has_legacy_format(path):
            message = (
                f"{path} is in torch's old format, from before 1.6, and cannot be read safely. If you trust it, load "
                "it with torch.load(path, weights_only=False) and save its state dict again."
            )
        raise ValueError(message) from error
    if not isinstance(checkpoint, dict) or not _contains_tensors(checkpoint):
        raise ValueError(message)
    return checkpoint


def _contains_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_contains_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)


def get_state_dict(checkpoint: StateDict) -> StateDict:
    """The averaged weights if the checkpoint has any, because training scripts validate those.

    Lightning's ``WeightAveraging`` stores them as ``state_dict`` itself.
    """
    keys = [str(key) for key, value in checkpoint.items() if isinstance(value, Mapping) and _contains_tensors(value)]
    averaged_keys = [key for key in keys if _AVERAGED.search(key) and not re.search("optim|sched", key)]
    if len(averaged_keys) > 1:
        raise ValueError(f"The checkpoint holds several averaged models, {averaged_keys}. Save one in its own file.")
    candidates = averaged_keys or [key for key in _STATE_KEYS if key in keys]
    return get_state_dict(checkpoint[candidates[0]]) if candidates else checkpoint


def _strip_wrappers(key: str) -> str:
    return ".".join(part for part in str(key).split(".") if part not in _WRAPPER_NAMES)


def _rename_keys(state: StateDict, expected_keys: list[str]) -> StateDict:
    """``state`` under the module's own keys, or unchanged if it does not map onto them."""
    stored = {_strip_wrappers(key): value for key, value in state.items()}
    expected = {_strip_wrappers(key): key for key in expected_keys}
    if not expected or len(stored) < len(state) or len(expected) < len(expected_keys):
        return state
    # A training module stores the network under an attribute, sometimes beside an averaged copy.
    first_key = next(iter(expected))
    prefixes = [key.removesuffix(first_key) for key in stored if f".{key}".endswith(f".{first_key}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + key in stored for key in expected)]
    unused_keys = set(stored) - {prefix + key for prefix in prefixes for key in expected}
    candidates = [prefix for prefix in prefixes if _AVERAGED.search(prefix)] or prefixes
    # Any other tensor, such as a normalisation buffer, may affect the output, so it must not be dropped.
    if len(candidates) != 1 or any(key.rpartition(".")[2] not in _AVERAGING_COUNTERS for key in unused_keys):
        return state
    return {own_key: stored[candidates[0] + key] for key, own_key in expected.items()}


def load_weights(module: nn.Module, state: StateDict, description: str, remedy: str = "") -> None:
    expected_keys = list(module.state_dict())
    try:
        module.load_state_dict(state if set(state) == set(expected_keys) else _rename_keys(state, expected_keys))
    except RuntimeError as error:
        raise ValueError(f"The weights do not fit {description}: {str(error)[:300]} {remedy}".strip()) from error
