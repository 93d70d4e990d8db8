"""Time per pass on the live module over that on a frozen surrogate, through real Trainers on the CPU."""

import argparse
import statistics

import pandas as pd
import torch
from timing import MODELS, SMALL, create_labelled_batch, describe_hardware, random_model
from torch.utils.data import DataLoader
from trainers import Module, create_trainer

from usmm_lightning import USMM, USMMCallback


def measure_training(model: torch.nn.Module, batch: list[torch.Tensor], surrogates) -> float:
    """Seconds per step with the default attacks. The first step, which builds the fast copy, is left out."""
    step_count, module = 30 if batch[0].shape[-1] == 32 else 3, Module(model)
    trainer = create_trainer(USMMCallback(train_fraction=0.5, surrogates=surrogates), limit_val_batches=0)
    trainer.fit(module, DataLoader([batch] * (1 + step_count), batch_size=None))
    return (module.end_times[-1] - module.end_times[0]) / step_count


def measure_validation(model: torch.nn.Module, batch: list[torch.Tensor], surrogates) -> float:
    """Seconds for a second batch, with scoring."""
    module, count = Module(model), 32 if batch[0].shape[-1] == 32 else 2
    batches = [[tensor[start : start + count] for tensor in batch] for start in (0, count)]
    callback = USMMCallback(attack=USMM(steps=1), surrogates=surrogates, max_images=None)
    create_trainer(callback).validate(module, DataLoader(batches, batch_size=None), verbose=False)
    return module.end_times[1] - module.end_times[0]


def measure_model(name: str, batch_size: int, round_count: int) -> dict[str, str]:
    model, row = random_model(name), {"model": name}
    batch = list(create_labelled_batch(model, batch_size))
    for label, measure in (("training", measure_training), ("validation", measure_validation)):
        ratios = [measure(model, batch, "live") / measure(model, batch, [model]) for _ in range(round_count)]
        row[label] = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[SMALL, "ResNet-18", "ResNet-50"])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows = [measure_model(name, arguments.batch_size, arguments.rounds) for name in arguments.models]
    print(describe_hardware(), pd.DataFrame(rows).to_markdown(index=False), sep="\n")
