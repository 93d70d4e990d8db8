"""Finished results on disk: the batches of a resumable audit, and the weights of fitted surrogates."""

import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from usmm_lightning.utils.files import write_atomically
from usmm_lightning.utils.hashing import compute_hash


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read_result(path: Path) -> dict[str, Any] | None:
    if not os.path.isfile(path):
        return None
    checksum, _, content = path.read_bytes().partition(b"\n")
    return dict(torch.load(io.BytesIO(content), weights_only=True)) if checksum == _compute_checksum(content) else None


@dataclass(frozen=True)
class ResultStore:
    """Results by key, each written atomically with a checksum and read without executing code.

    Args:
        directory: Holds one file per result. If it is None, nothing is stored.
        unwritable_warning: If given, a directory that cannot be written causes this warning instead of an ``OSError``.
    """

    directory: Path | None = None
    unwritable_warning: str | None = None

    @contextmanager
    def _handle_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.unwritable_warning is None:
                raise
            message = f"Cannot write to {self.directory} ({error.strerror}). {self.unwritable_warning}"
            warnings.warn(message, stacklevel=2)

    def get_or_compute(self, get_key: Callable[[], object], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the stored result. If there is none, one process calls ``compute`` while the others wait.

        The key's ``repr`` must determine the result. A key of None is never stored.
        """
        if self.directory is None or (key := get_key()) is None:
            return compute()
        path = self.directory / f"{compute_hash([], key)}.result"
        if (result := _read_result(path)) is not None:
            return result
        with ExitStack() as stack:
            with self._handle_write_error():
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            if (result := _read_result(path)) is None:  # Another process may have held the lock.
                if os.path.isfile(path):
                    warnings.warn(f"The stored result {path} is corrupt, so it is computed again.", stacklevel=2)
                torch.save(result := compute(), buffer := io.BytesIO())
                with self._handle_write_error():
                    write_atomically(path, _compute_checksum(buffer.getvalue()) + b"\n" + buffer.getvalue())
            return result
