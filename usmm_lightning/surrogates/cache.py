"""Fitted weights on disk."""

import io
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from usmm_lightning.utils.files import write_atomically
from usmm_lightning.utils.hashing import compute_hash

Weights = dict[str, Tensor]


def get_cache_directory(cache_directory: str | os.PathLike[str] | None) -> Path:
    root = cache_directory or os.environ.get("USMM_CACHE_DIR") or user_cache_path("usmm_lightning", appauthor=False)
    return Path(root).expanduser() / "surrogates"


def _compute_checksum(weights: Weights, key: str) -> str:
    return compute_hash(weights.values(), list(weights), key)


def _read_entry(path: Path) -> Weights | None:
    if not os.path.isfile(path):
        return None
    try:
        entry = torch.load(path, map_location="cpu", weights_only=True)
        weights: Weights = entry["weights"]
        if entry["checksum"] != _compute_checksum(weights, path.stem):
            raise ValueError("checksum mismatch")
    except Exception as error:  # The type of a deserialisation error depends on which bytes are corrupt.
        warnings.warn(f"The cache entry {path} is corrupt ({type(error).__name__}), so it is refitted.", stacklevel=2)
        return None
    return weights


def _write_entry(path: Path, weights: Weights) -> None:
    buffer = io.BytesIO()
    torch.save({"weights": weights, "checksum": _compute_checksum(weights, path.stem)}, buffer)
    write_atomically(path, buffer.getvalue())


def _warn_unwritable(directory: Path, error: OSError) -> None:
    warnings.warn(
        f"Cannot write to the surrogate cache {directory} ({error}), so every run and rank fits again. Set "
        "USMM_CACHE_DIR or cache_directory to a writable directory.",
        stacklevel=2,
    )


def get_or_fit(directory: Path, key: str, fit: Callable[[], Weights]) -> Weights:
    """Return the entry ``key``. If it is absent or corrupt, one process calls ``fit`` while the others wait."""
    path = directory / f"{key}.pt"
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:  # A read-only cache may still hold the entry.
            if (weights := _read_entry(path)) is not None:
                return weights
            _warn_unwritable(directory, error)
            return fit()
        if (weights := _read_entry(path)) is None:
            weights = fit()
            try:
                _write_entry(path, weights)
            except OSError as error:
                _warn_unwritable(directory, error)
        return weights
