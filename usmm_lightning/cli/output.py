"""An output directory, which belongs to one set of settings and to one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import usmm_lightning.reporting.html  # noqa: F401 (a missing extra must fail before the run, not after it)
from usmm_lightning.data.image_files import is_hidden
from usmm_lightning.reporting import TransferReport
from usmm_lightning.utils.files import write_atomically

FORMATS = ("json", "html", "csv", "md", "tex")
SETTINGS, PROGRESS, LOCK = "settings.json", ".progress", ".lock"


def check_outside(output_directory: Path, *input_directories: Path | None) -> None:
    for directory in filter(None, input_directories):
        if output_directory.resolve().is_relative_to(directory.resolve()):
            raise ValueError(
                f"--out {output_directory} is inside {directory}, where it would be read as data. "
                "Choose a directory outside it."
            )


def read_settings(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / SETTINGS).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{directory / SETTINGS} is corrupt ({error}), so the results beside it cannot be identified. "
            "Delete that directory and run its command again."
        ) from error


def _check_reusable(directory: Path, settings: dict[str, Any]) -> None:
    names = sorted(path.name for path in directory.glob("*") if not is_hidden(path.name) or path.name == PROGRESS)
    if not set(names) - {SETTINGS}:
        return
    if SETTINGS not in names:
        raise ValueError(f"{directory} already holds other files, such as {names[0]}. Choose an empty or new --out.")
    remedy = "Choose another --out, or delete that directory."
    stored = read_settings(directory)
    if changed_keys := [key for key in settings if settings[key] != stored.get(key)]:
        raise ValueError(f"{directory} holds results for other {', '.join(changed_keys)}. {remedy}")
    for role in ("surrogates", "victims"):
        for name, identity in settings.get(role, {}).items():
            if identity is None:
                raise ValueError(f"{directory} holds results, and {name} has no identity to match them by. {remedy}")


@contextmanager
def lock_directory(directory: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold ``directory`` for a run with ``settings``, unless another run is using it or has written to it."""
    settings = json.loads(json.dumps(settings))
    if not (directory / LOCK).exists():  # Before the lock file is created in a directory of other files.
        _check_reusable(directory, settings)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another run is using --out {directory}. Wait for it, or choose another --out.") from None
    with lock:
        _check_reusable(directory, settings)
        write_atomically(directory / SETTINGS, json.dumps(settings, indent=1).encode())
        yield


def publish_report(report: TransferReport, directory: Path) -> None:
    for suffix in FORMATS:
        report.save(directory / f"report.{suffix}")
    other_formats = ", ".join(suffix for suffix in FORMATS if suffix != "html")
    print(f"{report}\n\nSaved {directory / 'report.html'}, and the same as {other_formats}.")
