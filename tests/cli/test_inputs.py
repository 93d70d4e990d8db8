"""The size, normalisation and classes with which the commands run a model."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from tests.data.test_files import create_swapped_profile
from usmm_lightning import TransferReport
from usmm_lightning.cli import main, transfer_run
from usmm_lightning.cli.arguments import build_parser
from usmm_lightning.loading.fit_checkpoint import DATA_KEY
from usmm_lightning.models import Classifier

FIT_OPTIONS = "--data.root data --trainer.accelerator cpu --usmm.attack fgsm"


def prepare_run(options):
    return transfer_run.TransferRun.prepare(
        build_parser().parse_args(f"transfer --data data --out out {options}".split())
    )


def resize_files(paths, size):
    for path in paths:
        Image.open(path).resize(size, Image.Resampling.BICUBIC).save(path)


def test_one_odd_sized_file_gets_the_common_size(weights, data):
    resize_files([data / "class 0/é0.bmp"], (9, 8))
    assert prepare_run(f"--surrogates {weights['a']}").resize.size == (8, 8)


def test_files_without_a_common_size_need_a_size(weights, data):
    for index, path in enumerate(data.glob("*/*")):
        resize_files([path], (8 + index, 8))
    with pytest.raises(ValueError, match="Pass --size"):
        prepare_run(f"--surrogates {weights['a']}")


@pytest.mark.parametrize(("options", "side"), [("", 160), ("--size 32", 32)])
def test_the_victim_receives_timms_evaluation_crop(run_usmm, data, options, side):
    resize_files(data.glob("*/*"), (240, 200))
    network = timm.create_model("test_resnet", num_classes=4)
    torch.save(network.state_dict(), "timm.pt")
    prepared = prepare_run(f"--surrogates test_resnet@timm.pt --attacks fgsm --limit 2 {options}")
    config = timm.data.resolve_data_config({"img_size": side}, model=network)
    expected = timm.data.create_transform(**config, normalize=False)(Image.open(prepared.records[0].path)) / 255
    assert torch.equal(prepared.run().examples[0].clean, expected)
    assert prepared.victims["timm"].size == (side, side)


@pytest.mark.parametrize(("scope", "expected"), [("{a}", [True, False]), ("all", [True, True])])
@pytest.mark.usefixtures("data")
def test_mean_and_std_reach_the_named_models(weights, scope, expected):
    options = f"--surrogates {{a}} --victims {{b}} --mean {scope} 0.2 --std {scope} 0.1".format(**weights)
    prepared = prepare_run(options)
    assert [model.mean is not None for model in (prepared.surrogates["a"], prepared.victims["b"])] == expected


@pytest.mark.usefixtures("data")
def test_mean_and_std_without_a_model_need_a_single_candidate(weights):
    assert float(prepare_run(f"--surrogates {weights['a']} --mean 0.25 --std 0.5").victims["a"].mean) == 0.25
    with pytest.raises(ValueError, match="--mean could describe"):
        prepare_run(f"--surrogates {weights['a']} {weights['b']} --mean 0.25 --std 0.5")


@pytest.fixture
def checkpoint(data):
    model_options = "--model.name test_resnet --model.pretrained false"
    main(f"fit {FIT_OPTIONS} {model_options} --data.size 16 --trainer.max_epochs 1".split())
    return next(Path().rglob("*.ckpt"))


def test_a_fit_checkpoint_carries_its_size_and_class_names(checkpoint, data, capsys):
    shutil.move(checkpoint, "moved.ckpt")
    shutil.rmtree(data / "class 0")
    prepared = prepare_run("--surrogates moved.ckpt")
    assert prepared.resize.size == prepared.victims["moved"].size == (16, 16)
    assert {record.name[6] for record in prepared.records if record.label == 1} == {"1"}
    assert prepare_run("--surrogates moved.ckpt --size 64").victims["moved"].size == (16, 16)
    main(f"fit {FIT_OPTIONS} --ckpt_path moved.ckpt --trainer.max_epochs 2".split())
    resumed = torch.load(next(Path("lightning_logs").rglob("*.ckpt")))
    assert resumed[DATA_KEY] == {"size": (16, 16), "class_names": [f"class {label}" for label in range(4)]}
    assert not {"\r", "\x1b"} & set("".join(capsys.readouterr()))


def test_a_checkpoint_without_a_size_takes_it_from_its_configuration(checkpoint):
    contents = torch.load(checkpoint)
    del contents[DATA_KEY]
    for path in (checkpoint, "moved.ckpt"):
        torch.save(contents, path)
    assert Classifier.pretrained(str(checkpoint)).size == (16, 16)
    assert prepare_run("--surrogates moved.ckpt --size 16").victims["moved"].size == (16, 16)
    with pytest.raises(ValueError, match="as --size"):
        Classifier.pretrained("moved.ckpt")
    with pytest.raises(SystemExit, match=r"--data\.size"):
        main(f"validate {FIT_OPTIONS} --ckpt_path moved.ckpt".split())


@pytest.mark.usefixtures("data")
def test_a_single_attack_class_is_not_a_dict_of_names():
    options = "--model.name test_vit --model.pretrained false --data.size 16 --trainer.max_epochs 1"
    attack = "{class_path: usmm_lightning.USMM, init_args: {steps: 1, copies: 1}}"
    main([*f"fit {FIT_OPTIONS} {options} --usmm.report_path report.json --usmm.attack".split(), attack])
    assert {name: settings["steps"] for name, settings in TransferReport.load("report.json").attacks.items()} == {
        "usmm": 1
    }


@pytest.mark.parametrize("box", [None, (8, 0, 24, 16)], ids=["squashed", "cropped"])
@pytest.mark.parametrize("resampling", [Image.Resampling.NEAREST, Image.Resampling.BILINEAR])
def test_unperturbed_resized_copies_change_nothing(run_usmm, data, box, resampling):
    resize_files(data.glob("*/*"), (32, 16))
    Path("copies").mkdir()
    for path in data.glob("*/*"):
        Image.open(path).resize((8, 8), resampling, box).save(f"copies/{path.stem}.png")
    report = run_usmm("score --adversarial copies --victims {a} --no-labels")
    assert report.to_frame().success_rate[0] == 0
    assert "is 0/255" in str(report)


def test_examples_that_no_resize_aligns_are_named(run_usmm, data):
    Path("copies").mkdir()
    Image.open(data / "class 0/é0.bmp").crop((0, 0, 6, 6)).save("copies/é0.png")
    with pytest.raises(SystemExit, match=r"é0\.png has another size"):
        run_usmm("score --adversarial copies --victims {a}")


def test_resized_crafted_examples_score_as_reported(run_usmm):
    crafted = run_usmm("craft --surrogates {a} --attacks fgsm --eps 96/255 --size 12")
    assert run_usmm("score --adversarial out --victims {a}", "scored").cells == crafted.cells


@pytest.mark.parametrize("keeps_profile", [False, True])
def test_an_icc_profile_is_not_scored_as_a_perturbation(run_usmm, data, keeps_profile):
    image, profile = Image.open(data / "class 0/é1.PNG").convert("RGBA"), create_swapped_profile()
    image.save(data / "class 0/é1.PNG", icc_profile=profile)
    Path("copies").mkdir()
    image.save("copies/é1.png", icc_profile=profile if keeps_profile else None)
    assert "is 0/255" in str(run_usmm("score --adversarial copies --victims {a}"))
