"""How often sound and broken audits of CIFAR-10 networks are inconclusive, over seeds."""

import argparse
import copy
import random
from pathlib import Path

import pandas as pd
import torch
from torch.utils.data import DataLoader, TensorDataset

from usmm_lightning import RandomNoise, fit_surrogates, transfer_report
from usmm_lightning.data.image_files import load_images
from usmm_lightning.data.listing import list_images

ADVERSARIALLY_TRAINED = ["pooling_eps3", "strided_eps8"]


def load_split(directory: Path, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    records = list_images(directory, 10).records[::step]
    return load_images([record.path for record in records], (32, 32)), torch.tensor([r.label for r in records])


def reset_weights(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for layer in model.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return model


def run_audit(kind: str, seed: int, models: dict, x: torch.Tensor, y: torch.Tensor) -> dict:
    """Draw the networks, the images, the class balance, the budget and the attack from ``seed``."""
    draws, _ = random.Random(seed), torch.manual_seed(seed)
    standard = [name for name in models if name not in ADVERSARIALLY_TRAINED]
    victim = draws.choice(ADVERSARIALLY_TRAINED if "adversarially" in kind else standard)
    surrogate = models[draws.choice([name for name in standard if name != victim])]
    weights = torch.where(y == draws.randrange(10), draws.choice([1.0, 1.0, 9.0]), 1.0)
    rows = torch.multinomial(weights, draws.choice([64, 128, 256]))
    eps, attack = draws.choice([2, 4, 8]) / 255, draws.choice(["fgsm", "mifgsm"])
    report = transfer_report(
        DataLoader(TensorDataset(x[rows], y[rows]), 64),
        surrogates=[reset_weights(surrogate) if "untrained" in kind else surrogate],
        victims=[models[victim]],
        attack=RandomNoise(eps=eps) if "noise" in kind else attack,
        eps=eps,
        seed=seed,
        progress=False,
    )
    failures = {check.name: True for check in report.checks if check.is_critical and not check.passed}
    headline = report.headlines[0]
    accuracies = {"mean clean": headline.clean_accuracy, "mean robust": headline.robust_accuracy}
    return {"kind": kind, "audits": 1, "inconclusive": not report.is_conclusive} | accuracies | failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10's train and test directories")
    parser.add_argument("--audits", type=int, default=200, help="of each sound kind; a quarter of each broken kind")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    train_loader = DataLoader(TensorDataset(*load_split(arguments.data / "train", 3)), 500)
    models = fit_surrogates(train_loader, role="training", effort=0.5)
    test_set, first, count = load_split(arguments.data / "test", 1), arguments.first_seed, arguments.audits
    kinds = dict.fromkeys(("sound", "sound, adversarially trained victim"), count)
    kinds |= dict.fromkeys(("untrained surrogate", "noise as the attack"), count // 4)
    rows = [run_audit(kind, first + seed, models, *test_set) for kind in kinds for seed in range(kinds[kind])]
    frame = pd.DataFrame(rows).fillna(False).infer_objects()
    reductions = {column: "mean" if column.startswith("mean") else "sum" for column in frame.columns[1:]}
    print(frame.groupby("kind", sort=False).agg(reductions).round(2).to_markdown())
