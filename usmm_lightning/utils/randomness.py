"""Seeds that depend only on what they are made from, and leave the global random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from usmm_lightning.utils.hashing import compute_hash


def derive_seed(*parts: object) -> int:
    return int(compute_hash([], *parts)[:15], 16)


def _get_torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        index = torch.cuda.current_device()  # It also initialises CUDA, which creates the generators.
        return [torch.default_generator, torch.cuda.default_generators[index if device.index is None else device.index]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which the user's code draws from, and restore them on exit or on an exception."""
    torch_states = [(generator, generator.get_state()) for generator in _get_torch_generators(device)]
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator, _ in torch_states:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


def get_global_state_hash(device: torch.device) -> str:
    """Changes whenever anything draws from a global generator."""
    states = [generator.get_state() for generator in _get_torch_generators(device)]
    return compute_hash(states, hash(random.getstate()), np.random.get_state()[2:])  # type: ignore[index]
