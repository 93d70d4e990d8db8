"""Transfer success at 32 x 32. Trains two surrogates and two victims on CIFAR-10, and caches them in --work."""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from audit import EPS, RESNET, Images, fine_tune, get_or_compute, read_images, train_pooling_cnn, train_strided_cnn
from torch import Tensor, nn

from usmm_lightning import MIFGSM, USMM, Attack, Classifier, StrongTransfer
from usmm_lightning.models.chunks import compute_logits

ATTACKS = {
    "MIFGSM": MIFGSM(eps=EPS),
    "USMM(copies=3)": USMM(eps=EPS, copies=3),
    "StrongTransfer": StrongTransfer(eps=EPS),
    "StrongTransfer, large-image warp": StrongTransfer(eps=EPS, shift_chance=0.5, degrees=24, zoom=0.25),
}

Models = dict[str, Classifier]


def load_task(data_directory: Path, work_directory: Path, image_count: int) -> tuple[Models, Models, Images]:
    """Return surrogates, victims trained on other images, and test images that no default was chosen on."""
    work_directory.mkdir(parents=True, exist_ok=True)
    (x, y), (test_x, test_y) = (
        get_or_compute(work_directory / f"{split}.pt", partial(read_images, data_directory / split, 32))[0]
        for split in ("train", "test")
    )
    surrogates = {
        "cnn": partial(train_pooling_cnn, nn.ReLU, (x[:25_000], y[:25_000]), 2),
        "resnet18": partial(fine_tune, RESNET, (x[:3000], y[:3000]), 64, 1, 5e-4),
    }
    victims = {
        "strided_cnn": partial(train_strided_cnn, nn.GELU, (x[25_000:], y[25_000:]), 2),
        "mobilenetv2": partial(fine_tune, "mobilenetv2_100.ra_in1k", (x[-3000:], y[-3000:]), 64, 1, 1e-3),
    }
    surrogates, victims = (
        {name: get_or_compute(work_directory / f"{name}.pt", fit)[0].frozen() for name, fit in group.items()}
        for group in (surrogates, victims)
    )
    return surrogates, victims, (test_x[1::2][:image_count] / 255, test_y[1::2][:image_count])


def compute_successes(attack: Attack | None, surrogate: Classifier, victims: Models, images: Images) -> Tensor:
    """Return whether the prediction is wrong, for each (image, victim)."""
    x, y = images
    examples = attack(surrogate, x, y, generator=torch.Generator().manual_seed(0)) if attack else x
    return torch.stack([compute_logits(victim, examples).argmax(1) != y for victim in victims.values()], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as train and test directories of class directories")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--work", type=Path, default=Path("runs/small_images"))
    arguments = parser.parse_args()
    surrogates, victims, images = load_task(arguments.data, arguments.work, arguments.images)
    table = pd.DataFrame(columns=list(surrogates), dtype=float)
    for attack_name, attack in {"clean": None, **ATTACKS}.items():
        for name, surrogate in surrogates.items():
            successes = compute_successes(attack, surrogate, victims, images)
            table.loc[attack_name, name] = 100 * float(successes.float().mean())
    print(f"Mean success in %, n = {len(images[0])}\n{table.round(1).to_markdown()}")


if __name__ == "__main__":
    main()
