"""A bar for an attack that takes long, under whichever of Lightning's progress bars is on."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

DELAY_SECONDS = 1.0


@contextmanager
def track_progress(bar: Any, label: str, passes: int) -> Iterator[Callable[[int], object] | None]:
    """Yields a function to call with the passes just done. ``bar`` is the Trainer's progress bar callback."""
    if bar is None or not getattr(bar, "is_enabled", False):
        yield None
    elif (rich := getattr(bar, "progress", None)) is not None:
        from rich.markup import escape

        shown_from = time.monotonic() + DELAY_SECONDS
        task = rich.add_task(escape(label), total=passes, visible=False)
        try:
            yield lambda done: rich.update(task, advance=done, visible=time.monotonic() >= shown_from)
        finally:
            rich.remove_task(task)
    else:
        with tqdm(
            desc=label, total=passes, unit="pass", leave=False, delay=DELAY_SECONDS, file=sys.stdout
        ) as progress_bar:
            yield progress_bar.update
