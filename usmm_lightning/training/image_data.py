"""The stock DataModule. Its batches are plain pixels."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms import v2

from usmm_lightning.data.dataset import ImageFiles
from usmm_lightning.data.image_files import MAX_ATTACKED_SIDE, read_image, to_tensor
from usmm_lightning.data.listing import (
    Record,
    find_splits,
    get_directory_labels,
    list_class_directories,
    list_image_names,
    select_split,
)
from usmm_lightning.loading.loaded_network import ResizeRecipe

DEFAULT_SIZE = 224
_CLASS_COUNTS = {"CIFAR10": 10, "CIFAR100": 100, "MNIST": 10, "FashionMNIST": 10, "KMNIST": 10, "SVHN": 10, "STL10": 10}


def _to_rgb_tensor(image: Any, size: tuple[int, int]) -> Tensor:
    """``image`` is a file's path, or a PIL image of a torchvision data set."""
    return (
        read_image(image, 3, ResizeRecipe(size)) if isinstance(image, Path) else to_tensor(image.convert("RGB"), size)
    )


def _find_second_class_image(records: list[Record], validation: list[int], training: list[int]) -> list[int]:
    """A training index to move to validation if that has one class, because mixing attacks need two."""
    validation_labels = {records[index].label for index in validation}
    if len(validation_labels) != 1:
        return []
    class_sizes = Counter(record.label for record in records if record.label not in validation_labels)
    return [index for index in training if class_sizes[records[index].label] > 1][:1]


class ImageData(LightningDataModule):
    """Class directories, or a torchvision data set.

    Args:
        root: Holds class directories, or train, val and test directories of those; or where ``dataset`` goes.
        dataset: One of CIFAR10, CIFAR100, MNIST, FashionMNIST, KMNIST, SVHN and STL10.
        size: The side that images are resized and cropped to: by default 224, or the training size of ``--ckpt_path``.
        batch_size: Images per batch.
        num_workers: Loader processes.
        augment: Whether training images are shifted and flipped at random.
        val_fraction: The fraction of the training images held out where there is no val directory.
    """

    def __init__(
        self,
        root: str,
        dataset: str | None = None,
        size: int | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        augment: bool = True,
        val_fraction: float = 0.1,
    ) -> None:
        super().__init__()
        if dataset is not None and dataset not in _CLASS_COUNTS:
            raise ValueError(f"dataset={dataset!r} is not one of {', '.join(_CLASS_COUNTS)}.")
        if not 0 < val_fraction < 1:
            raise ValueError(f"val_fraction must lie between 0 and 1, got {val_fraction}.")
        size = DEFAULT_SIZE if size is None else size
        if not 1 <= size <= MAX_ATTACKED_SIDE:
            raise ValueError(f"size must lie between 1 and {MAX_ATTACKED_SIDE}, got {size}.")
        self.root, self.dataset, self.val_fraction = Path(root), dataset, val_fraction
        self.batch_size, self.num_workers = batch_size, num_workers
        self._eval_transform = partial(_to_rgb_tensor, size=(size, size))
        # A flip changes the class of a digit or character.
        flip = v2.RandomHorizontalFlip(0 if dataset in ("MNIST", "KMNIST", "SVHN") else 0.5)
        augmentations = [v2.RandomCrop(size, padding=size // 8, padding_mode="reflect"), flip]
        self._train_transform = v2.Compose([self._eval_transform, *augmentations]) if augment else self._eval_transform

    def _find_split_directory(self, split: str) -> Path | None:
        return (find_splits(self.root) or {"train": self.root}).get(split)

    def _list_classes(self) -> list[str]:
        return list_class_directories(select_split(self.root, ("train", "val", "test")))

    def _get_labels(self) -> tuple[dict[str, int], int]:
        """Each class directory's label, and the module's class count. A restored module's class names decide."""
        module = self.trainer and self.trainer.lightning_module
        class_count = getattr(getattr(module, "net", None), "num_classes", self.num_classes)
        class_names = getattr(module, "class_names", None)
        return get_directory_labels(self._list_classes(), class_count, self.root, class_names), class_count

    @property
    def class_names(self) -> list[str] | None:
        """The name of each of the module's outputs; an output without a directory is named by its index."""
        if self.dataset:
            names = getattr(self._create_dataset("test", None), "classes", None)
            return names and list(names)
        labels, class_count = self._get_labels()
        names_by_label = {label: name for name, label in labels.items()}
        restored_names = getattr(self.trainer and self.trainer.lightning_module, "class_names", None)
        return restored_names or [names_by_label.get(label, str(label)) for label in range(class_count)]

    @property
    def num_classes(self) -> int:
        return _CLASS_COUNTS[self.dataset] if self.dataset else len(self._list_classes())

    def prepare_data(self) -> None:
        for split in ("train", "test") if self.dataset else ():
            self._create_dataset(split, self._eval_transform, download=True)

    def _create_dataset(self, split: str, transform: Any, download: bool = False) -> Any:
        if self.dataset:
            if split == "val":
                return None
            options = {"split": split} if self.dataset in ("SVHN", "STL10") else {"train": split == "train"}
            return getattr(torchvision.datasets, self.dataset)(
                self.root, transform=transform, download=download, **options
            )
        if (directory := self._find_split_directory(split)) is None:
            return None
        labels, _ = self._get_labels()
        names = list_image_names(directory)
        if unlabelled_names := [name for name in names if name.split("/")[0] not in labels]:
            raise ValueError(
                f"{directory / unlabelled_names[0]} is in none of the classes {', '.join(list(labels)[:3])}..."
            )
        return ImageFiles([Record(directory / name, name, labels[name.split("/")[0]]) for name in names], transform)

    def _split_training_set(self, held_out: bool) -> Dataset[Any]:
        images = self._create_dataset("train", self._eval_transform if held_out else self._train_transform)
        if images is None:
            raise ValueError(f"{self.root} has no train directory.")
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).tolist()
        has_validation_split = not self.dataset and self._find_split_directory("val")
        validation_count = 0 if has_validation_split else max(1, round(len(images) * self.val_fraction))
        validation = order[:validation_count]
        if not self.dataset:
            validation += _find_second_class_image(images.records, validation, order[validation_count:])
        return Subset(images, sorted(validation if held_out else set(order) - set(validation)))

    def _create_loader(self, images: Any, training: bool = False) -> DataLoader[Any]:
        # BatchNorm cannot train on a last batch of one image.
        drop_last = training and len(images) % self.batch_size == 1 < len(images)
        return DataLoader(images, self.batch_size, shuffle=training, num_workers=self.num_workers, drop_last=drop_last)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._create_loader(self._split_training_set(held_out=False), training=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._create_loader(
            self._create_dataset("val", self._eval_transform) or self._split_training_set(held_out=True)
        )

    def test_dataloader(self) -> DataLoader[Any]:
        images = self._create_dataset("test", self._eval_transform)
        if images is None:
            raise ValueError(
                f"{self.root} has no test directory. Add one with the same class directories, or use `validate`."
            )
        return self._create_loader(images)
