"""Seeds that depend only on what they are made from, and leave the global random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from usmm_lightning.utils.hashing import compute_hash


def derive_seed(*parts: object) -> int:
    return int(compute_hash([], *parts)[:15], 16)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """For code of the user's, which draws from the global generators: seed them, and put them back afterwards."""
    with isolate_rng(include_cuda=device.type == "cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def get_global_state_hash(device: torch.device) -> str:
    """Changes whenever anything draws from a global generator."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return compute_hash(states, hash(random.getstate()), np.random.get_state()[2:])  # type: ignore[index]
