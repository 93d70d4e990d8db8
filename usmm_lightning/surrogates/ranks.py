"""Waiting for other ranks to finish fitting, which can take longer than a collective's timeout."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist

POLLING_SECONDS = 0.05
_STARTED_KEY, _FINISHED_KEY = "usmm_lightning/fitting_started", "usmm_lightning/fitting_finished"
_is_active = ContextVar("_is_active", default=False)


@contextmanager
def wait_for_ranks(start_timeout: float) -> Iterator[None]:
    """On leaving the block, wait until every rank has left it. A nested block does not wait.

    The ranks count themselves in the process group's store, so they need no shared file system and no collective.

    Args:
        start_timeout: The seconds after which a rank that has not entered the block is taken to skip it.
    """
    if _is_active.get() or not (dist.is_available() and dist.is_initialized()):
        yield
        return
    assert dist.group.WORLD is not None
    store, world_size = dist.group.WORLD.get_group_store(), dist.get_world_size()
    position, deadline = store.add(_STARTED_KEY, 1), time.monotonic() + start_timeout
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)
        store.add(_FINISHED_KEY, 1)
    expected_count = math.ceil(position / world_size) * world_size
    while (finished_count := store.add(_FINISHED_KEY, 0)) < expected_count:
        if time.monotonic() > deadline and finished_count == position == store.add(_STARTED_KEY, 0):
            for key in (_STARTED_KEY, _FINISHED_KEY):  # The last rank to enter counts the absent ones.
                store.add(key, expected_count - position)
        time.sleep(POLLING_SECONDS)
