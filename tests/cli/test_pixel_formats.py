"""The depth and the channels of files, through each command."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from torch import nn

from usmm_lightning import TransferReport
from usmm_lightning.cli import main, output
from usmm_lightning.cli.arguments import build_parser
from usmm_lightning.cli.transfer_run import TransferRun

DEEP_LEVELS, SHALLOW_LEVELS = (2000, 2112), (120, 136)


class ThresholdNetwork(nn.Module):
    """Predicts class 1 if the image's mean exceeds ``threshold``."""

    def __init__(self, channel_count, threshold):
        super().__init__()
        self.convolution = nn.Conv2d(channel_count, 1, 1)
        nn.init.constant_(self.convolution.weight, 100 / channel_count)
        nn.init.constant_(self.convolution.bias, -100 * threshold)

    def forward(self, x):
        score = self.convolution(x).mean((1, 2, 3))
        return torch.stack([-score, score], 1)


def create_spec(channel_count, threshold=128 / 255):
    arguments = {"channel_count": channel_count, "threshold": threshold}
    checkpoint = {"state_dict": ThresholdNetwork(**arguments).state_dict(), "hyper_parameters": arguments}
    torch.save(checkpoint, f"channels{channel_count}.ckpt")
    return f"{__name__}:ThresholdNetwork@channels{channel_count}.ckpt"


def save_images(levels, band_count, dtype=np.uint8):
    for label, level in enumerate(levels):
        Path("data", str(label)).mkdir(parents=True)
        Path(f"data/{label}/a.png").write_bytes(imagecodecs.png_encode(np.full((8, 8, band_count), level, dtype)))


def read_levels(path):
    return np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))


@pytest.fixture
def run_command(monkeypatch):
    def run(command, out):
        main(f"{command} --data data --out {out} --accelerator cpu".split())
        return TransferReport.load(Path(out, "report.json"))

    monkeypatch.setattr(output, "FORMATS", ["json"])
    return run


@pytest.mark.parametrize(("band_count", "channel_count"), [(1, 3), (3, 3), (1, 1)])
def test_deep_examples_are_rounded_to_16_bits(run_command, band_count, channel_count):
    save_images(DEEP_LEVELS, band_count, np.uint16)
    spec = create_spec(channel_count, 2056 / 65535)
    headlines = run_command(f"transfer --surrogates {spec} --attacks fgsm --eps 55/65535 57/65535", "out").headlines
    assert sorted((item.clean_accuracy, item.robust_accuracy) for item in headlines) == [(1, 0), (1, 1)]
    crafted = run_command(f"craft --surrogates {spec} --attacks fgsm --eps 57/65535", "examples")
    assert np.array_equal(read_levels("examples/0/a.png"), np.full((8, 8, band_count), 2057))
    assert run_command(f"score --adversarial examples --victims {spec}", "scores").cells == crafted.cells


@pytest.mark.parametrize(("band_count", "channel_count", "saved_count"), [(1, 3, 1), (1, 1, 1), (3, 1, 1), (4, 4, 4)])
def test_each_model_gets_the_channels_that_it_takes(run_command, band_count, channel_count, saved_count):
    save_images(SHALLOW_LEVELS, band_count)
    victim = create_spec(channel_count)
    surrogate = create_spec(max(3, channel_count))
    crafted = run_command(f"craft --surrogates {surrogate} --victims {victim} --attacks fgsm", "examples")
    assert (crafted.headlines[0].clean_accuracy, crafted.headlines[0].robust_accuracy) == (1, 0)
    levels = read_levels("examples/0/a.png")
    assert (levels.dtype, levels.tolist()) == (np.uint8, np.full((8, 8, saved_count), 120 + 16).tolist())
    assert run_command(f"score --adversarial examples --victims {victim}", "scores").cells == crafted.cells


def test_an_rgb_victim_is_attacked_in_colour_on_grey_files(run_command):
    save_images(SHALLOW_LEVELS, 1)
    command = f"transfer --surrogates {create_spec(1)} --victims {create_spec(3)} --attacks fgsm"
    assert run_command(command, "out").headlines[0].robust_accuracy == 0
    assert TransferRun.prepare(build_parser().parse_args(f"{command} --data data --out out".split())).channel_count == 3


def test_models_that_no_conversion_reconciles_are_named(run_command):
    save_images(SHALLOW_LEVELS, 4)
    with pytest.raises(SystemExit, match=r"different numbers of channels.*'channels4': 4, 'channels3': 3"):
        run_command(f"transfer --surrogates {create_spec(3)} --victims {create_spec(4)}", "out")


def test_validate_gives_a_one_channel_victim_grey_images():
    save_images(SHALLOW_LEVELS, 1)
    options = "--model.name test_resnet --model.pretrained false --model.num_classes 2 --data.size 8 --data.root data"
    options += f" --usmm.attack fgsm --usmm.victims {create_spec(1)} --usmm.report_path report.json"
    main(f"validate {options} --trainer.accelerator cpu --trainer.logger false".split())
    assert TransferReport.load("report.json").count_clean("channels1").rate("clean_acc") == 1
