"""The ImageNet images that the strength benchmarks use."""

import random
from pathlib import Path

import torch
from torch import Tensor

from usmm_lightning.data.image_files import load_images
from usmm_lightning.data.listing import list_images


def load_split(data: Path, split: str, count: int, side: int = 224) -> tuple[Tensor, Tensor]:
    """Return ``count`` images from the "tune" or "report" half of a directory of WordNet-id directories.

    The halves take images in turn. Each has a fixed order, so a larger ``count`` extends a smaller one.
    """
    records = list_images(data, 1000).records[split == "report" :: 2]
    random.Random(0).shuffle(records)
    if count > len(records):
        raise SystemExit(f"The {split} half of {data} has only {len(records)} images.")
    images = load_images([record.path for record in records[:count]], (side, side))
    return images, torch.tensor([record.label for record in records[:count]])
