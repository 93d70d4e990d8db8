"""Defences compared at equal training time, on CIFAR-10 at 8/255, against surrogates that none of them saw.

    python recipes/cifar10/compare.py CIFAR [--preset cpu|resnet18|gpu]

CIFAR holds train and test directories of class directories, or else torchvision downloads into it. Only the resnet18
preset needs pretrained weights. Finished networks are kept in --out, so a run resumes.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import networks
import pandas as pd
import torch
from lightning.pytorch import seed_everything
from loading import create_pixel_loader, create_training_loader, load_split
from torch import nn
from training import TimedModule, fit_module, read_clock

from usmm_lightning import MIFGSM, PGD, StrongTransfer, USMMCallback, fit_surrogates, transfer_report

EPS = 8 / 255
ATTACKS = [MIFGSM(eps=EPS), StrongTransfer(eps=EPS, copies=1)]
SCRATCH_LEARNING_RATE, PRETRAINED_LEARNING_RATE = 5e-3, 3e-4


@dataclass(frozen=True)
class Settings:
    """``seconds`` is for each defence, and ``initial_seconds`` for the undefended model and each unseen surrogate."""

    seconds: float = 240.0
    initial_seconds: float = 60.0
    width: int = 32
    batch_size: int = 64
    effort: float = 1.0
    pretrained: str = ""


PRESETS = {
    "cpu": Settings(),
    "resnet18": Settings(seconds=40.0, batch_size=32, pretrained="resnet18.tv_in1k"),
    "gpu": Settings(seconds=20.0, initial_seconds=15.0, width=128, batch_size=512, effort=4.0),
}


def create_fgsm_options(eps: float, fraction: float) -> dict[str, Any]:
    return {"train_attack": PGD(eps=eps, steps=1, step_size=1.25 * eps), "train_fraction": fraction}


# The callback's arguments. Without train_surrogates it attacks the live model.
DEFENCES: dict[str, dict[str, Any]] = {
    "none": {},
    # In a short run, a fraction under a half gives the baselines higher accuracy, both clean and under transfer.
    "fast-fgsm": create_fgsm_options(EPS, 1 / 3),
    "fast-fgsm-fifth": create_fgsm_options(EPS, 0.2),
    "pgd": {"train_attack": PGD(eps=EPS, steps=3), "train_fraction": 0.25},
    "default-live": {"train_fraction": 0.5},
    "default-pool": {"train_fraction": 0.5, "train_surrogates": "auto"},
    "default-pool-three-quarters": {"train_fraction": 0.75, "train_surrogates": "auto"},
}
UNSEEN_SURROGATES = {
    "dense": (networks.create_dense_network, {}),
    "bottleneck": (networks.create_bottleneck_network, {}),
    "residual-eps3": (networks.create_residual_network, create_fgsm_options(3 / 255, 1.0)),
    "smooth-eps8": (networks.create_smooth_network, create_fgsm_options(EPS, 1.0)),
}
UNSEEN_PRETRAINED = "resnet18.a1_in1k"


def get_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        print(f"{time.strftime('%X')} Computing {path.stem}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, map_location="cpu")


class Experiment:
    def __init__(self, data: Path, output_directory: Path, settings: Settings) -> None:
        self.settings = settings
        # Everything but the defences is shared between presets of equal width and initial_seconds.
        self.directory = output_directory / f"width{settings.width}-{settings.initial_seconds:g}s"
        self.run_directory = self.directory / "-".join(str(value) for value in asdict(settings).values() if value)
        self.train, self.test = (
            get_or_compute(output_directory / f"{split}.pt", partial(load_split, data, split))
            for split in ("train", "test")
        )
        self.loader = create_training_loader(*self.train, settings.batch_size)

    def fit(self, module: TimedModule, path: Path, options: dict[str, Any], seed: int) -> float:
        """Train ``module`` or load its weights, and return the number of epochs."""
        seed_everything(seed, verbose=False)
        callbacks = [USMMCallback(eps=EPS, seed=seed, score_module=False, **options)] if options else []
        result = get_or_compute(path, partial(fit_module, module, self.loader, *callbacks))
        module.eval().load_state_dict(result["weights"])
        return result["epochs"]

    def fit_scratch(
        self, name: str, create_network: Callable[[int], nn.Module], options: dict, seed: int
    ) -> TimedModule:
        seed_everything(seed, verbose=False)
        module = TimedModule(create_network(self.settings.width), self.settings.initial_seconds, SCRATCH_LEARNING_RATE)
        self.fit(module, self.directory / f"{name}.pt", options, seed)
        return module

    def fit_pretrained(self, name: str) -> TimedModule:
        network = networks.create_pretrained_network(name)
        module = TimedModule(network, self.settings.initial_seconds, PRETRAINED_LEARNING_RATE)
        self.fit(module, self.directory / f"{name}.pt", {}, 0)
        return module

    def fit_pool(self) -> tuple[dict[str, Any], float]:
        """Return the pool of ``train_surrogates="auto"``, which is fitted here to be timed, and its seconds."""
        options = {"role": "training", "effort": self.settings.effort, "cache_directory": self.directory}
        fit = partial(fit_surrogates, create_pixel_loader(*self.train), **options)

        def measure_seconds() -> float:
            start = read_clock()
            fit()
            return read_clock() - start

        seconds = get_or_compute(self.directory / f"pool-seconds-{self.settings.effort:g}.pt", measure_seconds)
        return fit(), seconds

    def fit_defence(self, name: str, seed: int) -> tuple[TimedModule, dict[str, float]]:
        options, pool_seconds = dict(DEFENCES[name]), 0.0
        if options.get("train_surrogates") == "auto":
            options["train_attack"] = USMMCallback(eps=EPS, **options).train_attacks  # the defaults of "auto"
            options["train_surrogates"], pool_seconds = self.fit_pool()
        if self.settings.pretrained:
            module = self.fit_pretrained(self.settings.pretrained)
        else:
            module = self.fit_scratch("plain", networks.create_plain_network, {}, 0)
        module.seconds, module.start_time = self.settings.seconds, None
        epochs = self.fit(module, self.run_directory / f"{name}-{seed}.pt", options, seed)
        return module, {"epochs": epochs, "pool seconds": pool_seconds}

    def score(self, victims: dict[str, TimedModule], image_count: int, white_box_count: int) -> pd.DataFrame:
        """Accuracy in %. Each surrogate's column, and the worst case, are per image over the attacks."""
        # With the victim's seed, layers of equal shape would share its initial weights, which is partly white-box.
        members = enumerate(UNSEEN_SURROGATES.items(), 100)
        unseen = {name: self.fit_scratch(name, *arguments, seed) for seed, (name, arguments) in members}
        if self.settings.pretrained:
            unseen["pretrained"] = self.fit_pretrained(UNSEEN_PRETRAINED)
        x, y = self.test
        run_audit = partial(transfer_report, resume_dir=self.directory / "scores")
        loader = create_pixel_loader(x[:image_count], y[:image_count])
        report = run_audit(loader, surrogates=unseen, victims=victims, attack=ATTACKS)
        if not report.is_conclusive:
            print("The figures below are inconclusive:", *(check.message for check in report.failed_checks), sep="\n")
        rows = report.to_frame(level="image")
        rows["robust"] = (rows.adversarial_prediction == rows.label) & (rows.clean_prediction == rows.label)
        robust = rows.groupby(["victim", "surrogate", "image_id"], sort=False).robust.all()
        table = robust.groupby(["victim", "surrogate"], sort=False).mean().unstack(sort=False).astype(float)
        loader = create_pixel_loader(x[:white_box_count], y[:white_box_count])
        for name, victim in victims.items():
            white_box = run_audit(loader, surrogates=[victim], attack=PGD(eps=EPS))
            table.loc[name, "clean"] = report.worst_case[name].rate("clean_acc")
            table.loc[name, "worst case"] = report.worst_case[name].rate("robust_acc")
            table.loc[name, "white-box PGD"] = white_box.to_frame().robust_acc.item()
        return 100 * table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--defences", nargs="+", choices=DEFENCES, default=list(DEFENCES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--images", type=int, default=2000, help="test images to score")
    parser.add_argument("--white-box-images", type=int, default=500)
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    for field in fields(Settings):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, help="overrides the preset")
    arguments = parser.parse_args()
    overrides = {f.name: value for f in fields(Settings) if (value := getattr(arguments, f.name)) is not None}
    experiment = Experiment(arguments.data, arguments.out, replace(PRESETS[arguments.preset], **overrides))
    runs = {
        f"{name}, seed {seed}": experiment.fit_defence(name, seed)
        for seed in arguments.seeds
        for name in arguments.defences
    }
    victims = {name: module for name, (module, _) in runs.items()}
    table = experiment.score(victims, arguments.images, arguments.white_box_images)
    table = table.join(pd.DataFrame({name: cost for name, (_, cost) in runs.items()}).T).sort_index().round(1)
    table.to_csv(arguments.out / f"results-{arguments.preset}.csv")
    print(table.to_markdown())


if __name__ == "__main__":
    main()
