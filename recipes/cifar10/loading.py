"""CIFAR-10 in memory, with augmentation a batch at a time."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, default_collate
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.transforms.v2.functional import pil_to_tensor

MAX_SHIFT = 2


def load_split(root: Path, split: str) -> tuple[Tensor, Tensor]:
    """Shuffled 8-bit images, from class directories in ``root / split`` or else from torchvision's download."""
    if (root / split).is_dir():
        images = ImageFolder(root / split, pil_to_tensor)
    else:
        images = CIFAR10(root, split == "train", pil_to_tensor, download=True)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    x, y = default_collate([images[index] for index in order.tolist()])
    return x, y


def augment_images(x: Tensor) -> Tensor:
    """Shift and mirror each image at random, on its device."""
    windows = F.pad(x, [MAX_SHIFT] * 4, "reflect").unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    offset_y, offset_x = torch.randint(2 * MAX_SHIFT + 1, (2, len(x)), device=x.device)
    x = windows[torch.arange(len(x), device=x.device), :, offset_y, offset_x]
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def create_training_loader(x: Tensor, y: Tensor, batch_size: int) -> DataLoader:
    """Batches of 8-bit images, which the module converts and augments after their transfer to the device."""
    return DataLoader(TensorDataset(x, y), None, sampler=BatchSampler(RandomSampler(y), batch_size, drop_last=True))


def create_pixel_loader(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x / 255, y), 500)
