"""Atomic file writes."""

import os
from pathlib import Path
from uuid import uuid4


def write_atomically(path: Path, content: bytes) -> None:
    """After an interruption, ``path`` holds either its previous content or all of ``content``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power failure can leave the renamed file empty.
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
