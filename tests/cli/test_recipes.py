import runpy
import shutil
import zlib
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pandas as pd
import pytest
import torch
from scipy.stats import ttest_rel
from timm.data import ImageNetInfo
from torch import nn

from usmm_lightning import PGD, Classifier, TransferReport
from usmm_lightning.attacks.runner import AttackRunner
from usmm_lightning.cli import main
from usmm_lightning.training import timm_module

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "recipes"
TINY = "--data.root data --data.size 32 --data.num_workers 0 --model.name test_resnet --model.pretrained false"


def run_fit(*recipes, options):
    configs = [f"--config={RECIPES / recipe}" for recipe in recipes]
    main(["fit", *configs, *f"{TINY} --trainer.accelerator cpu --data.val_fraction 0.5 {options}".split()])


@pytest.mark.usefixtures("data")
def test_finetune_select_resume_and_audit(weights, monkeypatch):
    run_fit("finetune.yaml", "select.yaml", options="--trainer.max_epochs 1")
    run_fit("finetune.yaml", "select.yaml", options="--trainer.max_epochs 2 --ckpt_path runs/finetune/last.ckpt")
    assert torch.load("runs/finetune/last.ckpt")["epoch"] == 1
    arguments = ["runs/finetune/best.ckpt", "data", "--surrogates", weights["a"], "--size", "32", "--steps", "1"]
    run_script(monkeypatch, "audit.py", *arguments)
    frames = [TransferReport.load(f"runs/audit/{name}/report.json").to_frame() for name in ("transfer", "white-box")]
    assert [list(frame.white_box) for frame in frames] == [[False] * 3, [True]]


@pytest.mark.usefixtures("data")
def test_surrogates_are_trained_and_then_mixed_with_the_live_model():
    for seed, name in enumerate(("a", "b", "unseen")):
        options = f"--seed_everything {seed} --trainer.max_epochs 1 --trainer.callbacks.dirpath runs/{name}"
        run_fit("surrogate.yaml", options=options)
    run_fit(
        "finetune.yaml", "pool.yaml", options="--trainer.max_epochs 3 --data.batch_size 2 --usmm.report_path r.json"
    )
    assert set(TransferReport.load("r.json").to_frame().surrogate) == {"unseen"}
    (state,) = (s for key, s in torch.load("runs/finetune/last.ckpt")["callbacks"].items() if "USMM" in key)
    assert len(state["trained_on"]) == 3
    assert "live" in state["trained_on"]


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize(("loss", "attack_loss"), [("trades", "kl"), ("mart", None)])
def test_one_flag_selects_the_loss_and_its_attack(loss, attack_loss, monkeypatch):
    compute_loss = Mock(wraps=timm_module.PAIRED_LOSSES[loss])
    generate = create_autospec(AttackRunner.generate, side_effect=AttackRunner.generate)
    monkeypatch.setitem(timm_module.PAIRED_LOSSES, loss, compute_loss)
    monkeypatch.setattr(AttackRunner, "generate", generate)
    run_fit(options=f"--model.loss {loss} --usmm.eps 4/255 --trainer.max_epochs 1 --trainer.limit_val_batches 0")
    runner, surrogate, x, *_ = generate.call_args.args
    clean_logits, adversarial_logits, labels, _ = compute_loss.call_args.args
    assert runner.settings == PGD(eps=4 / 255, loss=attack_loss).settings()
    assert surrogate.name == "live"
    assert len(x) == len(labels)
    assert not torch.equal(clean_logits, adversarial_logits)


@pytest.mark.usefixtures("data")
def test_the_gpu_settings_load():
    run_fit(
        "finetune.yaml",
        "gpu.yaml",
        options="--trainer.max_epochs 1 --trainer.precision 32 --data.size 16 --usmm.report_path r.json",
    )
    assert list(TransferReport.load("r.json").attacks) == ["usmm", "mifgsm", "strongtransfer"]


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr("sys.argv", [script, *arguments])
    monkeypatch.syspath_prepend((RECIPES / script).parent)
    runpy.run_path(str(RECIPES / script), run_name="__main__")


@pytest.fixture
def imagenet(data, monkeypatch):
    """WordNet-id directories, and tiny networks in place of downloads."""

    def create_tiny_model(name, **_):
        torch.manual_seed(zlib.crc32(name.encode()))
        return Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 1000)))

    monkeypatch.setattr(Classifier, "pretrained", create_tiny_model)
    for directory, name in zip(sorted(data.iterdir()), ImageNetInfo().label_names()[::7], strict=False):
        directory.rename(data / name)


@pytest.mark.usefixtures("imagenet")
def test_the_papers_table_grows_without_redoing_batches(monkeypatch):
    def list_batches_after(images):
        options = "--surrogates Res50 VGG16 --size 16 --batch-size 2 --images"
        run_script(monkeypatch, "paper.py", "table", "data", *options.split(), images)
        return set(Path("runs/paper/batches").iterdir())

    few, more = list_batches_after("2"), list_batches_after("4")
    assert len(more) == 2 * len(few)
    table = pd.read_csv("runs/paper/table.csv")
    assert list(table.method) == ["DIM", "TIM", "SIM", "SIT", "Admix", "US-MM"] * 2
    assert set(table.n) == {4}


def test_the_papers_intervals_are_paired_and_leave_out_the_white_box():
    success = {"weak": [10, 40, 30], "strong": [30, 50, 60]}
    cells = pd.DataFrame(
        {"method": method, "batch": batch, "victim": victim, "white_box": victim == "self", "success": rate}
        for method, rates in success.items()
        for batch, transferred in enumerate(rates)
        for victim, rate in (("self", 100), ("other", transferred))
    ).assign(surrogate="self", group="table", setting="default", n=10)
    weak, strong = runpy.run_path(str(RECIPES / "paper.py"))["summarise_cells"](cells).to_dict("records")
    interval = ttest_rel(success["weak"], success["strong"]).confidence_interval()
    assert (weak["gap"] - weak["± gap"], weak["gap"] + weak["± gap"]) == pytest.approx(interval)
    assert (strong["mean"], strong["gap"], strong["self"], strong["n"]) == pytest.approx((140 / 3, 0, 100, 30))


@pytest.mark.usefixtures("imagenet")
def test_the_papers_figures(monkeypatch):
    run_script(monkeypatch, "paper.py", "figures", "data", "--size", "16", "--images", "2", "--batch-size", "2")
    figures = pd.read_csv("runs/paper/figures.csv")
    assert set(figures.group) == {"4", "5", "6", "7", "8", "gradient"}
    assert list(figures.setting[figures.group == "7"]) == ["0", "0.25", "0.5", "0.8"]
    assert Path("runs/paper/figures.png").stat().st_size


def test_cifar_comparison_runs_offline_and_resumes(data, monkeypatch):
    for split in ("train", "test"):
        shutil.copytree(data, Path("cifar", split))
    monkeypatch.setattr("timm.create_model", None)
    monkeypatch.setattr("usmm_lightning.surrogates.collection.MIN_IMAGES", 8)
    monkeypatch.setattr("usmm_lightning.surrogates.fitting.MIN_BATCH_SIZE", 4)

    def run_comparison():
        options = "--preset gpu --seconds 0.05 --initial-seconds 0.02 --effort 0.01 --width 4 --batch-size 4 --seeds 0"
        defences = "--defences fast-fgsm default-pool"
        run_script(monkeypatch, "cifar10/compare.py", "cifar", *options.split(), *defences.split())
        return pd.read_csv("runs/cifar10/results-gpu.csv", index_col=0)

    first = run_comparison()
    assert list(first["pool seconds"] > 0) == [True, False]
    assert (first["worst case"] <= first[["clean", "dense", "residual-eps3", "smooth-eps8"]].min(axis=1)).all()
    assert (first.epochs > 0).all()
    monkeypatch.setattr("training.fit_module", lambda *_: pytest.fail("A network was trained again."))
    assert run_comparison().equals(first)
