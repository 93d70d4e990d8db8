"""Speed on a CUDA GPU beside torchattack, and an audit from an empty cache. `--device cpu --quick` rehearses it."""

import argparse
import copy
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torchattack
from peers import peer_attack
from timing import SMALL, create_labelled_batch, random_batch, random_model
from torch.utils.data import DataLoader, TensorDataset
from trainers import Module, create_trainer, synchronize

from usmm_lightning import USMM, Classifier, StrongTransfer, USMMCallback, fit_surrogates, transfer_report
from usmm_lightning.data.image_files import load_images
from usmm_lightning.data.listing import list_images

BATCH_SIZE = 64
PEER_BATCH_SIZES = {"ResNet-50": (4, 16), "ViT-B": (4, 16), SMALL: (64, 512)}


def measure_seconds(run, device: torch.device) -> tuple[float, float]:
    """The first call's time, and the median of later calls."""
    times = []
    while len(times) < 3 or sum(times[1:]) < 0.3:
        start = synchronize(device)
        run()
        times.append(synchronize(device) - start)
    return times[0], statistics.median(times[1:])


def measure_peer(name: str, batch_size: int, autocast: bool, steps: int, device: torch.device) -> float:
    """Seconds per pass of torchattack's Admix, which also makes 15 copies."""
    model = random_model(name).to(device)
    x, y = (tensor.to(device) for tensor in random_batch(model, batch_size))
    attack = peer_attack(torchattack.Admix, model, steps=steps, num_classes=model(x[:1]).shape[1])
    if autocast:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        return measure_seconds(partial(attack, x, y), device)[1] / (batch_size * steps * 15)


def measure_passes(arguments):
    """Speed per pass of US-MM at batch 64, over torchattack's Admix."""
    device = arguments.device
    for name, peer_batch_sizes in PEER_BATCH_SIZES.items():
        if arguments.quick and name != SMALL:
            continue
        model, attack = random_model(name), USMM(steps=10 if name == SMALL and not arguments.quick else 2)
        x, y = (tensor.to(device) for tensor in random_batch(model, BATCH_SIZE))
        surrogate = model.frozen()
        first, seconds = measure_seconds(partial(attack, surrogate, x, y), device)
        own = seconds / (BATCH_SIZE * attack.passes)
        row = {"model": name, "us per pass": 1e6 * own, "warm-up s": first - seconds}
        for label, autocast in (("as shipped", False), ("autocast", True)):
            sizes = peer_batch_sizes[: 1 if arguments.quick else None]
            times = {size: measure_peer(name, size, autocast, attack.steps, device) for size in sizes}
            row |= {f"x {label}": min(times.values()) / own}
            row |= {f"x {label}, batch 64": times[BATCH_SIZE] / own} if BATCH_SIZE in times else {}
        yield row


class Training(Module):
    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)


def measure_step(name: str, step_count: int, device: torch.device, surrogate_kind: str | None = None) -> float:
    """Mean seconds per step over the second half of an epoch, with the batches already on the device."""
    model = random_model(name).to(device)
    batch = list(create_labelled_batch(model, BATCH_SIZE))
    surrogates = [copy.deepcopy(model)] if surrogate_kind == "frozen" else "live"
    callbacks = [USMMCallback(train_fraction=0.5, surrogates=surrogates)] if surrogate_kind else []
    module = Training(model.train())
    loader = DataLoader([batch] * step_count, batch_size=None)
    options = {"accelerator": device.type, "devices": 1, "precision": "bf16-mixed", "limit_val_batches": 0}
    create_trainer(*callbacks, **options).fit(module, loader)
    return (module.end_times[-1] - module.end_times[step_count // 2 - 1]) / (step_count // 2)


def measure_training(arguments):
    """A training step's cost with the default attack on half of each batch of 64, over a plain step's."""
    for name in [SMALL] if arguments.quick else ["ResNet-50", "ViT-B", SMALL]:
        measure = partial(measure_step, name, 6 if arguments.quick else 120 if name == SMALL else 36, arguments.device)
        plain = measure()
        yield {"model": name, "plain step, ms": 1e3 * plain} | {
            f"x, {kind}": measure(kind) / plain for kind in ("live", "frozen")
        }


def load_split(directory: Path, count: int) -> TensorDataset:
    """At most ``count`` images, spread evenly over the classes."""
    records = list_images(directory, 10).records
    records = records[:: max(1, len(records) // count)][:count]
    images = load_images([record.path for record in records], (32, 32))
    return TensorDataset(images, torch.tensor([record.label for record in records]))


def measure_audit(arguments):
    """The default audit at 4/255 from an empty cache, then transfer success in % from its pool, by search dtype."""
    if arguments.data is None or arguments.victim is None:
        yield {"skipped": "it needs --data and --victim"}
        return
    device, victim = arguments.device, Classifier.pretrained(arguments.victim)
    train_loader = DataLoader(load_split(arguments.data / "train", 50 if arguments.quick else 50_000), 500)
    test_loader = DataLoader(load_split(arguments.data / "test", 10 if arguments.quick else 1000), 250)
    options = {"surrogate_data": train_loader, "eps": "4/255", "accelerator": device.type, "progress": False}
    if arguments.quick:
        options["attack"] = "fgsm"
    for cache in ("empty", "filled"):
        start = synchronize(device)
        headline = transfer_report(test_loader, surrogates="auto", victims={"victim": victim}, **options).headlines[0]
        row = {"cache": cache, "n": len(test_loader.dataset), "seconds": synchronize(device) - start}
        yield row | {"clean %": 100 * headline.clean_accuracy, "robust %": 100 * headline.robust_accuracy}
    surrogate = fit_surrogates(train_loader, device=device, progress=False)["auto_ensemble"]
    x, y = (t.to(device) for t in load_split(arguments.data / "test", 10 if arguments.quick else 5000).tensors)
    for preset in (USMM, StrongTransfer):
        attack = preset(eps="4/255", steps=1 if arguments.quick else 10, copies=3)
        row = {"attack": preset.__name__, "n": len(x)}
        for dtype in (torch.float32, torch.bfloat16):
            examples = attack(surrogate.frozen(dtype), x, y)
            with torch.no_grad():
                row[str(dtype)] = 100 * (victim.to(device)(examples).argmax(1) != y).float().mean().item()
        yield row


def format_row(row: dict[str, object]) -> str:
    return " | ".join(
        f"{name}: {round(value, 2) if isinstance(value, float) else value}" for name, value in row.items()
    )


TABLES = {"passes": measure_passes, "training": measure_training, "audit": measure_audit}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(TABLES), help="all by default")
    parser.add_argument("--data", type=Path, help="the directory of CIFAR-10's train and test directories")
    parser.add_argument("--victim", help="the audited model, in any form of the command line, such as FILE.py:NAME")
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda"))
    parser.add_argument("--quick", action="store_true", help="only the small network, at small sizes")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if arguments.device.type == "cuda" else "CPU", "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["USMM_CACHE_DIR"] = cache_directory
        for table in arguments.tables or TABLES:
            print(TABLES[table].__doc__, flush=True)
            for row in TABLES[table](arguments):
                print(format_row(row), flush=True)
