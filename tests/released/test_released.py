"""Files that each release wrote. Never regenerate them. ``test_docs.py`` runs the examples stored beside them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.released.fixture_model import save_images
from tests.support import create_network, run_validation
from usmm_lightning import TransferReport, USMMCallback
from usmm_lightning.cli import main

DIRECTORY = Path(__file__).parent


@pytest.fixture(params=["c88ed85", "115893c"])
def release_directory(request):
    save_images("data")
    for name in ("config.yaml", "fit.ckpt"):
        shutil.copy(DIRECTORY / request.param / name, name)
    return DIRECTORY / request.param


@pytest.mark.usefixtures("release_directory")
def test_checkpoint_and_config_resume():
    main(["fit", "--config", "config.yaml", "--ckpt_path", "fit.ckpt", "--trainer.max_epochs", "4"])
    stored, resumed = torch.load("fit.ckpt"), torch.load(next(Path("lightning_logs").rglob("*.ckpt")))
    assert (stored["epoch"], resumed["epoch"]) == (2, 3)
    assert resumed["global_step"] == stored["global_step"] * 4 // 3
    key = "USMMCallback{'name': 'usmm'}"
    assert resumed["callbacks"][key]["trained_on"] == stored["callbacks"][key]["trained_on"] == ["live"]


def test_checkpoint_keeps_its_predictions_and_hash(release_directory):
    main(["transfer", "--data", "data", "--surrogates", "fit.ckpt", "--attacks", "fgsm", "--out", "out"])
    expected, actual = map(TransferReport.load, (release_directory / "fit_report.json", "out/report.json"))
    assert actual.cells[0].counts.clean_correct == expected.cells[0].counts.clean_correct
    assert actual.models["fit"]["sha256"] == expected.models["fit"]["sha256"]


def test_callback_state_identifies_the_surrogate_that_training_used():
    callback = USMMCallback(attack="fgsm", surrogates={"seen": create_network(1), "unseen": create_network(2)})
    callback.load_state_dict(json.loads((DIRECTORY / "115893c/callback_state.json").read_text()))
    run_validation(callback)
    assert {cell.surrogate: cell.seen_in_training for cell in callback.report.cells} == {"seen": True, "unseen": False}


def select_stored_keys(migrated, stored):
    """``migrated`` without the keys that a migration added."""
    if isinstance(stored, dict):
        return {key: select_stored_keys(migrated[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_keys(*pair) for pair in zip(migrated, stored, strict=True)]
    return migrated


@pytest.mark.parametrize("name", sorted(str(path.relative_to(DIRECTORY)) for path in DIRECTORY.glob("*/*report.json")))
def test_report_opens_whole_and_saves_in_every_format(name):
    report, stored = TransferReport.load(DIRECTORY / name), json.loads((DIRECTORY / name).read_text())
    del stored["format_version"]
    assert select_stored_keys(json.loads(report.to_json()), stored) == stored
    for suffix in ("csv", "md", "tex", "html", "json"):
        report.save(f"report.{suffix}")
        assert report.cells[0].attack in Path(f"report.{suffix}").read_text(encoding="utf-8")
    assert TransferReport.load("report.json") == report


def test_format_version_1_is_inconclusive_because_it_has_no_checks():
    report = TransferReport.load(DIRECTORY / "c88ed85/fit_report.json")
    assert report.headlines[0].counts.n == 32
    assert not report.is_conclusive
    assert "no checks were run" in str(report)


def test_format_version_2_gains_the_pool_and_targeted():
    report, targeted = (
        TransferReport.load(DIRECTORY / f"115893c/{name}.json") for name in ("report", "targeted_report")
    )
    pool = [name for name, model in report.models.items() if model.get("pool") == "auto"]
    assert pool == ["auto_ensemble", "auto_scratch", "auto_adversarial"]
    assert [headline.targeted for headline in report.headlines + targeted.headlines] == [False] * 4 + [True]
    assert not report.is_conclusive


def test_format_version_2_gains_the_mean_over_unequal_classes():
    document = json.loads((DIRECTORY / "115893c/targeted_report.json").read_text())
    document["predictions"] |= {"labels": [0] * 6 + [1] * 2, "clean": [[0] * 8], "adversarial": [[[0] * 5 + [1] * 3]]}
    Path("report.json").write_text(json.dumps(document))
    assert TransferReport.load("report.json").headlines[0].mean_class_accuracy == pytest.approx((5 / 6 + 0) / 2)


def test_format_version_1_gains_headlines_but_no_per_image_results():
    report = TransferReport.load(DIRECTORY / "c88ed85/report.json")
    assert [(h.victim, h.threat_model, h.counts.n, h.counts.robust_correct) for h in report.headlines] == [
        ("a", "white-box", 0, 0),
        ("b", "transfer", 8, 5),
    ]
    with pytest.raises(ValueError, match="per-image"):
        report.to_frame(level="image")
