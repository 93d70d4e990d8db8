"""``usmm demo``: a transfer audit of two pretrained models, on photographs that scikit-image ships."""

import sys
from argparse import Namespace

import torch
from PIL import Image
from skimage import data
from torch.utils.data import DataLoader

from usmm_lightning.attacks import USMM, StrongTransfer
from usmm_lightning.callback import transfer_report
from usmm_lightning.data.image_files import to_tensor
from usmm_lightning.data.labels import get_imagenet_names
from usmm_lightning.reporting.figures import plot_examples

SURROGATE = "resnet18.tv_in1k"
VICTIMS = ["densenet121.tv_in1k", "inception_v3.tv_in1k"]


def run(arguments: Namespace) -> None:
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    photographs = [data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    images = torch.stack([to_tensor(Image.fromarray(photograph), (224, 224)) for photograph in photographs])
    print(f"Generating examples on {SURROGATE} and scoring {' and '.join(VICTIMS)}.", file=sys.stderr)
    loader = DataLoader(images, batch_size=len(images))  # type: ignore[arg-type,var-annotated]
    attacks = [USMM(copies=5), StrongTransfer()]  # A third of US-MM's copies keeps the demo short.
    report = transfer_report(loader, surrogates=[SURROGATE], victims=VICTIMS, attack=attacks, as_8_bit=True)
    report.class_names = get_imagenet_names()
    plot_examples(report, [example for example in report.examples if example.attack == "usmm"]).savefig(arguments.out)
    report.save(page := arguments.out.with_suffix(".html"))
    print(f"{report}\n\nSaved {arguments.out} and {page}.")
