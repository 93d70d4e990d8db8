"""Programs and files of release c88ed85. Never regenerate the files in this directory."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.released.fixture_model import save_images
from tests.test_docs import run_examples
from usmm_lightning import TransferReport
from usmm_lightning.cli import main

DIRECTORY = Path(__file__).parent


@pytest.fixture
def run_directory():
    save_images("data")
    for name in ("config.yaml", "fit.ckpt"):
        shutil.copy(DIRECTORY / name, name)


@pytest.mark.parametrize("page", ["attacks", "callback", "metrics", "readme"])
def test_documented_examples_run(page, request):
    run_examples(DIRECTORY / f"{page}_examples.md", request)


@pytest.mark.usefixtures("run_directory")
def test_checkpoint_and_config_resume():
    main(["fit", "--config", "config.yaml", "--ckpt_path", "fit.ckpt", "--trainer.max_epochs", "4"])
    stored, resumed = torch.load("fit.ckpt"), torch.load(next(Path("lightning_logs").rglob("*.ckpt")))
    assert (stored["epoch"], resumed["epoch"]) == (2, 3)
    assert resumed["global_step"] == stored["global_step"] * 4 // 3
    key = "USMMCallback{'name': 'usmm'}"
    assert resumed["callbacks"][key]["trained_on"] == stored["callbacks"][key]["trained_on"] == ["live"]


@pytest.mark.usefixtures("run_directory")
def test_checkpoint_keeps_its_predictions_and_hash():
    main(["transfer", "--data", "data", "--surrogates", "fit.ckpt", "--attacks", "fgsm", "--out", "out"])
    expected, actual = TransferReport.load(DIRECTORY / "fit_report.json"), TransferReport.load("out/report.json")
    assert actual.cells[0].counts.clean_correct == expected.cells[0].counts.clean_correct
    assert actual.models["fit"]["sha256"] == expected.models["fit"]["sha256"]
