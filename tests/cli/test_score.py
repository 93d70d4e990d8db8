"""What ``score`` takes over from ``craft``."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from tests.support import get_check
from usmm_lightning.cli.crafted import INVALID_EXAMPLES

SCORE = "score --adversarial examples --victims {a}"


class PartlySaturatedNetwork(nn.Module):
    """It always predicts class 0, and has no gradient on an image whose first pixel is bright."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 4 * 192).view(4, 192))

    def forward(self, x):
        return x.flatten(1) @ self.weight.T * (x[:, :1, 0, 0] < 0.5) + torch.tensor([1000.0, 0, 0, 0]).to(x)


@pytest.fixture
def crafted(run_usmm):
    return run_usmm(f"craft --surrogates {__name__}:PartlySaturatedNetwork --victims {{a}} --attacks fgsm", "examples")


def test_invalid_examples_stay_invalid(run_usmm, crafted, data):
    dark_count = sum(Image.open(path).getpixel((0, 0))[0] < 128 for path in data.glob("*/*"))
    assert 0 < dark_count < 14
    scored = run_usmm(SCORE)
    assert scored.cells == crafted.cells
    assert f"for {14 - dark_count} of 14 images" in get_check(scored, "gradients").message
    assert run_usmm(f"{SCORE} --no-labels", "unlabelled").cells[0].counts.n == dark_count


def test_a_failed_check_of_the_surrogate_fails_the_gate(run_usmm, crafted):
    assert not get_check(crafted, "surrogate_accuracy").passed
    assert get_check(run_usmm(SCORE), "surrogate_accuracy") == get_check(crafted, "surrogate_accuracy")
    with pytest.raises(SystemExit, match=r"^4$"):
        run_usmm(f"{SCORE} --fail-under 0")


@pytest.mark.parametrize("name", ["report.json", INVALID_EXAMPLES])
@pytest.mark.usefixtures("crafted")
def test_an_incomplete_output_of_craft_is_refused(run_usmm, name):
    Path("examples", name).unlink()
    with pytest.raises(SystemExit, match="incomplete output of `usmm craft`"):
        run_usmm(SCORE)
