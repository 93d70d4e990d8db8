"""Invariants of every preset, on generated inputs."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import create_generator, create_images, create_network
from usmm_lightning import make_attack

NAMES = [
    "usmm",
    "usm",
    "simmm",
    "sim",
    "admix",
    "dim",
    "tim",
    "sit",
    "bsr",
    "ops",
    "mifgsm",
    "nifgsm",
    "fgsm",
    "bim",
    "pgd",
    "randomnoise",
    "strongtransfer",
]


@st.composite
def cases(draw):
    shape = draw(st.tuples(st.sampled_from([1, 3]), st.integers(2, 12), st.integers(5, 12)))
    seed = draw(st.integers(0, 2**16))
    x, y = create_images(draw(st.integers(2, 5)), shape, seed=seed, dtype=torch.float64)
    options = {
        "eps": draw(st.floats(1e-3, 0.9)),
        "norm": draw(st.sampled_from(["linf", "l2"])),
        "steps": draw(st.integers(1, 3)),
        "copies": draw(st.integers(1, 4)),
        "targeted": draw(st.booleans()),
    }
    model, name = create_network(seed, channels=shape[0]).double(), draw(st.sampled_from(NAMES))

    def run(**overrides):
        return make_attack(name, **options, **overrides)(model, x, y, classes=y, generator=create_generator(seed))

    x = (x * draw(st.floats(1, 3)) - 0.2).clamp(0, 1)
    return run, x, options


@given(cases(), st.integers(1, 9))
def test_examples_lie_within_budget_and_range_for_any_chunk_size(case, chunk_size):
    run, x, options = case
    result = run()
    norms = (result - x).flatten(1).norm(torch.inf if options["norm"] == "linf" else 2, dim=1)
    assert norms.max() <= options["eps"] + 1e-12
    assert 0 <= result.min() <= result.max() <= 1
    torch.testing.assert_close(run(chunk_size=chunk_size), result)
