"""What the callback costs beyond its attacks and forward passes, what its cache saves, and its memory."""

import copy
import time
from dataclasses import dataclass

import lightning as L
import pandas as pd
import torch
from timing import SMALL, create_labelled_batch, describe_hardware, random_model, time_alternately
from torch.utils.data import DataLoader, Dataset, TensorDataset
from trainers import Module, create_trainer

from usmm_lightning import MIFGSM, USMM, StrongTransfer, USMMCallback
from usmm_lightning.evaluation.evaluator import Evaluator

PREDICT = Evaluator._predict


class Stopwatch(L.Callback):
    """Times each validation epoch, and the attacks and scoring inside it. The rest is checks and bookkeeping.

    Both come from the same epoch, so that drift in the machine's speed cancels.
    """

    def __init__(self) -> None:
        self.epochs: list[dict[str, float]] = []

    def timed(self, kind: str, function):
        def wrapper(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.epochs[-1][kind] += time.perf_counter() - start
            return result

        return wrapper

    def on_validation_start(self, *_) -> None:
        self.epochs.append({"attack": 0.0, "forward": 0.0, "total": -time.perf_counter()})

    def on_validation_end(self, *_) -> None:
        self.epochs[-1]["total"] += time.perf_counter()


def measure_two_epochs(name: str, images: int, batch: int) -> dict:
    model, stopwatch = random_model(name), Stopwatch()
    module, loader = Module(model), DataLoader(TensorDataset(*create_labelled_batch(model, images)), batch)
    Evaluator._predict = stopwatch.timed("forward", PREDICT)
    surrogate = copy.deepcopy(model)
    next(surrogate.parameters()).data *= 1.001  # Other weights, so that it is not white-box.
    timed = [
        type(kind.__name__, (kind,), {"__call__": stopwatch.timed("attack", kind.__call__)})()
        for kind in (USMM, StrongTransfer, MIFGSM)
    ]
    callback = USMMCallback(attack=timed, surrogates=[surrogate], max_images=None)
    create_trainer(stopwatch, callback, max_epochs=2, num_sanity_val_steps=0, limit_train_batches=1).fit(
        module, loader, loader
    )
    first, second = stopwatch.epochs
    return {
        "model": name,
        "images": images,
        "first epoch, s": first["total"],
        "% over attack and scoring": 100 * (first["total"] / (first["attack"] + first["forward"]) - 1),
        "first / second epoch": first["total"] / second["total"],
        "second / its forward passes": second["total"] / second["forward"],
    }


@dataclass
class Generated(Dataset):
    images: int

    def __len__(self) -> int:
        return self.images

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(3, 128, 128), index % 10


def create_validation(images: int):
    def run() -> int:
        model = random_model(SMALL)
        callback = USMMCallback(attack=USMM(steps=1, copies=1), surrogates=[model], cache_mb=0, max_images=None)
        create_trainer(callback).validate(Module(model), DataLoader(Generated(images), 50), verbose=False)
        return images

    return lambda: run


if __name__ == "__main__":
    print(describe_hardware())
    for images, result in time_alternately({n: create_validation(n) for n in (500, 5000)}, 1, warm_up=False).items():
        print(f"Peak memory with {images} images of 128 x 128 and no cache: {result.peak_gb:.2f} GB")
    rows = [measure_two_epochs("ResNet-18", 24, 8), measure_two_epochs(SMALL, 512, 128)]
    print(pd.DataFrame(rows).round(2).to_markdown(index=False))
