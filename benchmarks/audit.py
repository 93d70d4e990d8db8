"""Strength and fitting time of ``surrogates="auto"``, beside a two-member ensemble fitted by a plain training loop.

    python benchmarks/audit.py cifar10 CIFAR      # CIFAR holds train and test directories of class directories
    python benchmarks/audit.py imagenet IMAGES    # IMAGES holds WordNet-id directories

Models and their fitting times are kept in --out, so a run resumes. Times are processor seconds.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from usmm_lightning import Classifier, Ensemble, RandomNoise, StrongTransfer, fit_surrogates, transfer_report
from usmm_lightning.freezing.network import get_native_dtype

EPS = 8 / 255
RESNET = "resnet18.tv_in1k"
MAMMAL_INDICES = {*range(101, 107), *range(147, 300), *range(330, 389)}
ANIMAL_COUNT = 398  # ImageNet-1k lists its animals first.

Images = tuple[Tensor, Tensor]


@dataclass
class Task:
    """``victims`` and ``reference`` hold functions that train a model."""

    train: Images
    test: Images
    victims: dict[str, Callable[[], Classifier]]
    reference: dict[str, Callable[[], Classifier]]


def get_or_compute(path: Path, compute: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of ``compute`` and its processor seconds."""
    if not path.exists():
        torch.manual_seed(sum(path.stem.encode()))
        start = time.process_time()
        torch.save((compute(), time.process_time() - start), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, weights_only=False)


def read_images(directory: Path, side: int) -> Images:
    dataset = ImageFolder(directory, v2.Compose([v2.Resize(side), v2.CenterCrop(side), v2.PILToTensor()]))
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    return default_collate([dataset[index] for index in order.tolist()])


def train_model(model: Classifier, data: Images, epochs: int, learning_rate: float, batch_size: int) -> Classifier:
    model.to(memory_format=torch.channels_last).train()
    loader = DataLoader(TensorDataset(*data), batch_size, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, epochs * len(loader))
    for x, y in (batch for _ in range(epochs) for batch in loader):
        x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x) / 255
        with torch.autocast("cpu", enabled=get_native_dtype(x.device) == torch.bfloat16):
            loss = F.cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.eval()


def fine_tune(name: str, data: Images, side: int, epochs: int, learning_rate: float) -> Classifier:
    """Fit a linear head on up to 2,000 images, and then all weights."""
    x, y = data
    network = timm.create_model(name, True, num_classes=0, **({"img_size": side} if "patch" in name else {})).eval()
    mean, std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    with torch.no_grad():
        extractor = Classifier(network, mean, std, side).frozen()
        features = torch.cat([extractor(part / 255) for part in x[:2000].split(32)]).float()
    head = nn.Linear(features.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3)
    for _ in range(100):
        F.cross_entropy(head(features), y[:2000]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model = Classifier(nn.Sequential(network, head), mean, std, side)
    return train_model(model, data, epochs, learning_rate, 64 if side <= 64 else 16)


def train_cnn(stages: list[tuple[int, int, str]], activation: type, data: Images, epochs: int) -> Classifier:
    """Each stage is (width, kernel size, downsampling)."""
    layers, channel_count = [], 3
    for width, kernel_size, downsampling in stages:
        stride = 2 if downsampling == "stride" else 1
        layers += [nn.Conv2d(channel_count, width, kernel_size, stride, kernel_size // 2, bias=False)]
        layers += [nn.BatchNorm2d(width), activation()]
        layers += {"max": [nn.MaxPool2d(2)], "mean": [nn.AvgPool2d(2)]}.get(downsampling, [])
        channel_count = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channel_count, int(data[1].max()) + 1)
    model = Classifier(nn.Sequential(*layers, *head), 0.5, 0.25, min(64, data[0].shape[2]))
    return train_model(model, data, epochs, 5e-3, min(128, len(data[1]) // 10))


train_pooling_cnn = partial(train_cnn, [(16, 3, "max"), (32, 3, "max"), (64, 3, ""), (64, 3, "max"), (128, 3, "")])
train_strided_cnn = partial(train_cnn, [(32, 5, "stride"), (48, 3, "mean"), (96, 3, "stride"), (96, 3, "")])


def create_cifar_task(directory: Path, output_directory: Path, split: str, train_count: int | None) -> Task:
    """The splits share neither test images nor victims."""
    train, test = (
        get_or_compute(output_directory / f"{name}.pt", partial(read_images, directory / name, 32))[0]
        for name in ("train", "test")
    )
    train = x, y = train[0][:train_count], train[1][:train_count]
    last_images = x[-6000:], y[-6000:]
    victims = {"resnet18": partial(fine_tune, RESNET, last_images, 64, 1, 5e-4)}
    victims |= {"pooling_cnn": partial(train_pooling_cnn, nn.ReLU, train, 1)}
    if split == "report":
        victims |= {"mobilenetv2": partial(fine_tune, "mobilenetv2_100.ra_in1k", last_images, 64, 1, 1e-3)}
        victims |= {"strided_cnn": partial(train_strided_cnn, nn.GELU, train, 2)}
    reference = {"resnet18": partial(fine_tune, RESNET, (x[:10_000], y[:10_000]), 64, 2, 7e-4)}
    reference |= {"cnn": partial(train_pooling_cnn, nn.ReLU, train, 3)}
    rows = slice(split == "report", None, 2)
    return Task(train, (test[0][rows], test[1][rows]), victims, reference)


def create_imagenet_task(directory: Path, output_directory: Path, split: str, train_count: int | None) -> Task:
    """Mammal, other animal or no animal, at 224 pixels: 100 test images, and the rest for training."""
    x, directory_indices = read_images(directory, 224)
    indices = torch.tensor([ImageNetInfo().label_names().index(name) for name in ImageFolder(directory).classes])
    indices = indices[directory_indices]
    y = torch.where(indices >= ANIMAL_COUNT, 2, torch.isin(indices, torch.tensor([*MAMMAL_INDICES])).long())
    is_selected = (y < 2) | ((y == 2).cumsum(0) <= (y < 2).sum() // 2)
    order = is_selected.nonzero()[torch.randperm(int(is_selected.sum()), generator=torch.Generator().manual_seed(0)), 0]
    test, train = ((x[rows], y[rows]) for rows in (order[:100], order[100:][:train_count]))
    victims = {"mobilenetv2": partial(fine_tune, "mobilenetv2_100.ra_in1k", train, 224, 1, 1e-4)}
    victims |= {"vit_tiny": partial(fine_tune, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", train, 224, 1, 2e-5)}
    reference = {"resnet18": partial(fine_tune, RESNET, train, 224, 2, 2e-4)}
    reference |= {"cnn": partial(train_pooling_cnn, nn.ReLU, train, 30)}
    return Task(train, test, victims, reference)


def create_loader(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x / 255, y), 100)


def main() -> None:
    tasks = {"cifar10": create_cifar_task, "imagenet": create_imagenet_task}
    row_names = ["noise", "reference", "auto", "named"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["tune", "report"], default="report")
    parser.add_argument("--images", type=int, default=500, help="the maximum number of test images")
    parser.add_argument("--train-images", type=int, help="the maximum number of training images")
    parser.add_argument("--copies", type=int, help="StrongTransfer's copies per step")
    parser.add_argument("--rows", nargs="+", choices=row_names, default=row_names)
    parser.add_argument("--out", type=Path, default=Path("runs/audit-benchmark"))
    arguments = parser.parse_args()
    output_directory = arguments.out / arguments.task
    output_directory.mkdir(parents=True, exist_ok=True)
    os.environ["USMM_CACHE_DIR"] = str(output_directory)
    task = tasks[arguments.task](arguments.data, output_directory, arguments.split, arguments.train_images)
    train_loader, test_loader = create_loader(*task.train), create_loader(*(t[: arguments.images] for t in task.test))

    members = [get_or_compute(output_directory / f"reference-{name}.pt", fit) for name, fit in task.reference.items()]
    reference = Ensemble([model for model, _ in members])
    seconds = {"reference": sum(member_seconds for _, member_seconds in members)}
    seconds["auto"] = get_or_compute(output_directory / "auto.pt", lambda: list(fit_surrogates(train_loader)))[1]
    victims = {n: get_or_compute(output_directory / f"victim-{n}.pt", fit)[0] for n, fit in task.victims.items()}

    table = pd.DataFrame(columns=[*victims, "fitting seconds"], dtype=float)
    for row in arguments.rows:
        report = transfer_report(
            test_loader,
            surrogates={"auto": "auto", "named": [RESNET]}.get(row, [reference]),
            surrogate_data=train_loader,
            victims=victims,
            attack=RandomNoise(eps=EPS) if row == "noise" else StrongTransfer(eps=EPS, copies=arguments.copies),
            resume_dir=output_directory / "scores",
        )
        report.save(output_directory / f"{row}-{arguments.split}.json")
        for name, counts in report.worst_case.items():
            table.loc["clean", name] = 100 * counts.rate("clean_acc")
            table.loc[row, name] = 100 * counts.rate("robust_acc")
        table.loc[row, "fitting seconds"] = seconds.get(row)
    print(f"Accuracy in %, n = {len(test_loader.dataset)}\n{table.round(1).to_markdown()}")


if __name__ == "__main__":
    main()
