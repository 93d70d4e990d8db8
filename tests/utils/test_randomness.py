import random

import numpy as np
import pytest
import torch

from usmm_lightning.utils.randomness import get_global_state_hash, seed_global_generators


def test_global_generators_are_seeded_and_restored_after_an_exception(device):
    def draw_and_fail():
        with seed_global_generators(3, device):
            draws.append((random.random(), np.random.random(), torch.rand((), device=device).item()))
            raise KeyError

    draws, expected_state = [], get_global_state_hash(device)
    with pytest.raises(KeyError):
        draw_and_fail()
    assert get_global_state_hash(device) == expected_state
    torch_draw = torch.rand((), device=device, generator=torch.Generator(device).manual_seed(3)).item()
    assert draws == [(random.Random(3).random(), np.random.RandomState(3).random(), torch_draw)]
