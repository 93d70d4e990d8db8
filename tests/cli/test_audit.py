"""Automatic surrogates on the command line."""

import shutil
from pathlib import Path

import pytest
import timm

from tests.support import train_network
from usmm_lightning import Classifier
from usmm_lightning.cli import transfer_run
from usmm_lightning.cli.lightning_cli import _load_models
from usmm_lightning.surrogates import resolution

TRANSFER = "transfer --surrogates {a} --attacks fgsm"


@pytest.fixture
def transfer_arguments(run_usmm, monkeypatch):
    """Returns the keyword arguments that a command passes to ``transfer_report``."""

    def get_arguments(command):
        recorded = {}

        def record_and_stop(loader, **arguments):
            recorded.update(arguments)
            raise ValueError("recorded")

        monkeypatch.setattr(transfer_run, "transfer_report", record_and_stop)
        with pytest.raises(SystemExit, match="recorded"):
            run_usmm(command)
        return recorded

    return get_arguments


def get_labels(loader):
    return [label for _, labels in loader for label in labels.tolist()]


def test_auto_is_fitted_on_all_the_data_despite_a_limit(transfer_arguments):
    arguments = transfer_arguments("transfer --surrogates {a} auto --victims {b} --limit 4")
    assert (list(arguments["surrogates"]), arguments["surrogates"]["auto"]) == (["a", "auto"], "auto")
    assert get_labels(arguments["surrogate_data"]) == [index * 4 // 14 for index in range(14)]


def test_surrogate_data_gets_the_labels_of_the_evaluation_data(transfer_arguments, data):
    for name in ("class 1", "class 3"):
        shutil.copytree(data / name, Path("subset", name))
    arguments = transfer_arguments("transfer --surrogates auto --victims {b} --surrogate-data subset")
    assert get_labels(arguments["surrogate_data"]) == [1] * 3 + [3] * 3


def test_the_train_split_is_the_default_surrogate_data(transfer_arguments, data):
    data.rename("images")
    shutil.copytree("images", data / "test")
    shutil.copytree("images/class 2", data / "train/class 2")
    assert get_labels(transfer_arguments("transfer --surrogates auto --victims {b}")["surrogate_data"]) == [2] * 4


def test_a_published_surrogate_with_other_classes_gets_surrogate_data(transfer_arguments, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create_model(name))
    arguments = transfer_arguments("transfer --surrogates test_resnet --victims {b}")
    assert arguments["surrogates"]["test_resnet"].fit_to_classes
    assert len(get_labels(arguments["surrogate_data"])) == 14


@pytest.mark.parametrize(("options", "message"), [("", "--victims"), ("--victims {b} --no-labels", "--surrogate-data")])
def test_auto_needs_victims_and_labels(run_usmm, options, message):
    with pytest.raises(SystemExit, match=message):
        run_usmm(f"transfer --surrogates auto {options}")


def test_craft_saves_the_examples_of_the_pools_ensemble(run_usmm, monkeypatch):
    pool = {
        name: Classifier(train_network(seed), name=name)
        for seed, name in enumerate(("auto_ensemble", "auto_adversarial"))
    }
    monkeypatch.setattr(resolution, "fit_surrogates", lambda loader, **options: pool)
    report = run_usmm("craft --surrogates auto --victims {c} --attacks fgsm")
    assert [cell.surrogate for cell in report.cells] == ["auto_ensemble"]
    assert run_usmm("score --adversarial out --victims {c}", "scored").cells == report.cells


def test_lightning_commands_pass_auto_and_live_through():
    assert _load_models(["auto", "live", "name"], str.upper) == ["auto", "live", "NAME"]
