"""The share of time outside the model, for every preset through every interface.

Each run attacks three batches. The share is that of the second, from its attack's start to the next one's, so it holds
loading, scoring and bookkeeping but no start-up. A backward modifier's own arithmetic runs inside the model.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import pandas as pd
import timm
import torch
from timing import describe_hardware
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image
from trainers import Module, create_trainer

from usmm_lightning import PRESETS, AdversarialTransform, Attack, Classifier, USMMCallback, make_attack
from usmm_lightning.cli import main

ATTENTION_PRESETS = {"pna", "tgr", "fpr"}
PASSES_PER_BATCH = {32: 256, 224: 12}
MAX_BATCH_SIZE = {32: 64, 224: 8}


def create_cnn() -> torch.nn.Module:
    return timm.create_model("resnet34", num_classes=2, zero_init_last=False)


def create_transformer_32() -> torch.nn.Module:
    return timm.create_model("vit_tiny_patch16_224", num_classes=2, img_size=32, patch_size=8)


def create_transformer_224() -> torch.nn.Module:
    return timm.create_model("vit_tiny_patch16_224", num_classes=2)


class Stopwatch:
    """Sums the time in networks' forward and backward passes, and reads it whenever an attack starts."""

    def __init__(self) -> None:
        self.model_seconds, self.start, self.readings = 0.0, 0.0, []
        run, call, grad = Classifier._run, Attack.__call__, torch.autograd.grad

        def timed_run(classifier, x):
            if x.requires_grad:
                x = x.view_as(x)
                x.register_hook(self.stop)  # What remains of the backward pass belongs to the transforms.
            self.start = time.perf_counter()
            output = run(classifier, x)
            self.stop()
            return output

        def timed_grad(*args, **kwargs):
            self.start = time.perf_counter()
            gradients = grad(*args, **kwargs)
            self.stop()  # A backward pass to a layer's features never reaches the input.
            return gradients

        def timed_call(*args, **kwargs):
            self.readings.append((time.perf_counter(), self.model_seconds))
            return call(*args, **kwargs)

        Classifier._run, Attack.__call__, torch.autograd.grad = timed_run, timed_call, timed_grad

    def stop(self, _gradient=None) -> None:
        self.model_seconds += time.perf_counter() - self.start if self.start else 0
        self.start = 0.0

    def measure(self, run) -> float:
        self.readings.clear()
        run()
        (start, model_start), (end, model_end) = self.readings[1:3]
        return 100 * (1 - (model_end - model_start) / (end - start))


def measure_preset(name: str, side: int, stopwatch: Stopwatch, directory: Path) -> dict[str, float]:
    default = make_attack(name)
    options = {"copies": min(default.build_step(Classifier(torch.nn.Identity())).kernel.copies, 4)}
    options["steps"] = max(
        1, min(default.steps, PASSES_PER_BATCH[side] // make_attack(name, steps=1, **options).passes)
    )
    attack = make_attack(name, **options)
    batch_size = max(2, min(MAX_BATCH_SIZE[side], PASSES_PER_BATCH[side] // attack.passes))
    factory = f"create_transformer_{side}" if name in ATTENTION_PRESETS else "create_cnn"
    model = Classifier(globals()[factory]()).eval()
    x, y = torch.rand(3 * batch_size, 3, side, side), torch.arange(3 * batch_size) % 2
    loader, transform = DataLoader(TensorDataset(x, y), batch_size), AdversarialTransform(attack, model)
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (class_directory := directory / "data" / str(int(label))).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(class_directory / f"{index}.png")
    flags = {"data": directory / "data", "out": directory / "out", "surrogates": f"overhead:{factory}", "attacks": name}
    flags |= options | {"batch-size": batch_size, "accelerator": "cpu"}
    callback = USMMCallback(attack=attack, surrogates=[transform.surrogate])
    runs = {
        "call": lambda: [attack(transform.surrogate, *batch) for batch in loader],
        "transform": lambda: [transform(*batch) for batch in loader],
        "callback": lambda: create_trainer(callback).validate(Module(model), loader, verbose=False),
        "command": lambda: main(["transfer", *(f"--{key}={value}" for key, value in flags.items())]),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return {f"{side}: {interface}": stopwatch.measure(run) for interface, run in runs.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=sorted(set(PRESETS) - {"randomnoise"}))
    parser.add_argument("--sides", nargs="+", type=int, default=[32, 224], choices=[32, 224])
    arguments, stopwatch, rows = parser.parse_args(), Stopwatch(), {}
    for name in arguments.presets:
        for side in arguments.sides:
            with tempfile.TemporaryDirectory() as directory:
                rows.setdefault(name, {}).update(measure_preset(name, side, stopwatch, Path(directory)))
        print(name, *(f"{value:.0f}" for value in rows[name].values()), flush=True)
    print(describe_hardware(), pd.DataFrame(rows).T.round().to_markdown(), sep="\n")
