"""The default attacks call only operators that Apple GPUs have, as torch's own table of kernels lists them."""

import re
from functools import cache
from importlib.resources import files

import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import create_images, create_network
from usmm_lightning import Ensemble, make_attack
from usmm_lightning.transforms.random_source import PerImageRandomSource


@cache
def load_declarations():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


def has_mps_kernel(name):
    entry = load_declarations()[name]
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return has_mps_kernel(delegate[1])
    return "dispatch:" not in entry or bool(re.search(r"\b(MPS|Composite\w+)[,:]", entry))


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.name().removeprefix("aten::"))
        self.dtypes.update(leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_the_table_lacks_a_known_operator():
    assert has_mps_kernel("erfinv")
    assert not has_mps_kernel("special_ndtri")


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["strongtransfer", "usmm", "mifgsm", "pgd", "fgsm", "randomnoise"])
def test_every_operator_has_an_mps_kernel_and_none_is_float64(name, norm):
    model, (x, y) = Ensemble(create_network(1), create_network(2)), create_images(2)
    with OperatorRecorder() as recorder:
        make_attack(name, norm=norm, eps=0.1, steps=1)(model, x, y, generator=PerImageRandomSource(x, [1, 2], 3))
    assert not [operator for operator in recorder.names if not has_mps_kernel(operator)]
    assert torch.float64 not in recorder.dtypes


def test_normal_draws_of_each_image_are_normal():
    draws = PerImageRandomSource(create_images(2)[0], [1, 2], 3).draw_normal(2, 2000)
    assert stats.kstest(draws.flatten(), "norm").pvalue > 1e-3
