"""The manual's Python examples run, in order, on each page."""

import re
from pathlib import Path

import pytest
import timm

from tests.support import MEAN, STD, Module, create_data_loader, create_learnable_images, normalise, train_network

ROOT = Path(__file__).parents[1]


def run_examples(path, request):
    blocks = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    create_model = timm.create_model
    request.getfixturevalue("monkeypatch").setattr(  # Examples name pretrained weights, which tests do not download.
        timm, "create_model", lambda name, pretrained=False, **options: create_model("test_resnet", **options)
    )
    x, y = create_learnable_images(32)
    names = {
        "module": Module(train_network()),
        "model": train_network(),
        "x": x[::4],
        "y": y[::4],
        "__name__": "__main__",
    }
    names |= {name: train_network(seed) for seed, name in enumerate(("model_a", "model_b", "model_c"), 1)}
    names |= {"train_loader": create_data_loader(x[::4], y[::4]), "val_loader": create_data_loader(x[::4], y[::4])}
    names |= {"MEAN": MEAN, "STD": STD, "loader": create_data_loader(normalise(x[::16]), y[::16])}
    for block in blocks:
        if "import torchattack" in block:
            request.getfixturevalue("torchattack")
        exec(block, names)


@pytest.mark.parametrize("page", ["docs/attacks.md", "docs/callback.md", "docs/metrics.md"])
def test_examples_run(page, request):
    run_examples(ROOT / page, request)
