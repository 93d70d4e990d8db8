import shlex
from pathlib import Path

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

from tests.support import create_learnable_images, train_network
from usmm_lightning import TransferReport
from usmm_lightning.cli import main, output


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    for seed, name in enumerate("abc"):
        torch.save(train_network(seed).state_dict(), directory / f"{name}.pt")
    return {name: f"tests.support:create_network@{directory / name}.pt" for name in "abc"}


@pytest.fixture
def data():
    """14 images in four class directories, and a labels file for them."""
    rows = ["filename,label,targeted_label"]
    for index, (image, label) in enumerate(zip(*create_learnable_images(14), strict=True)):
        name = f"class {label}/é{index}.{'PNG' if index % 2 else 'bmp'}"
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(Path("data", name))
        rows.append(f"{name},{label},{3 - label}")
    Path("labels.csv").write_text("\n".join(rows), encoding="utf-8")
    return Path("data")


@pytest.fixture
def run_usmm(weights, data, monkeypatch):
    """Runs a command on ``data``, with {a}, {b} and {c} replaced by model specs, and returns its report."""

    def run_command(command, out="out", formats=("json",)):
        monkeypatch.setattr(output, "FORMATS", formats)  # Drawing the page's figures takes longer than the run.
        main([*shlex.split(command.format(**weights)), "--data", "data", "--out", out, "--accelerator", "cpu"])
        return TransferReport.load(Path(out, "report.json"))

    return run_command
