"""Listing and checking a command's images, before any long work starts."""

import hashlib
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm.auto import tqdm

from usmm_lightning.cli.arguments import AUTO
from usmm_lightning.cli.models import get_class_names, probe_classifier
from usmm_lightning.data.image_files import decode_image, read_size
from usmm_lightning.data.listing import Listing, Record, find_splits, list_image_names, list_images
from usmm_lightning.data.resizing import MAX_NATIVE_SIDE
from usmm_lightning.data.surrogate_data import list_surrogate_data
from usmm_lightning.loading.loaded_network import Size
from usmm_lightning.models import Classifier
from usmm_lightning.models.loaded_model import LoadedModel

_PROBE_IMAGE_COUNT = 3


def get_probe_size(directory: Path) -> Size:
    """A size at which to count a model's classes before the images are listed."""
    sizes = (read_size(directory / name) for name in list_image_names(directory)[:_PROBE_IMAGE_COUNT])
    height, width = Counter(sizes).most_common(1)[0][0]
    return min(height, MAX_NATIVE_SIDE), min(width, MAX_NATIVE_SIDE)


def list_data(arguments: Namespace, victims: list[LoadedModel], size: Size) -> Listing:
    class_count = probe_classifier(victims[0].classifier, size)
    return list_images(arguments.data, class_count, arguments.labels, not arguments.no_labels, get_class_names(victims))


def list_fitting_data(
    arguments: Namespace, listing: Listing, class_count: int, class_names: list[str] | None
) -> list[Record]:
    """Return the images of ``--surrogate-data``, or of the train split of ``--data``, or else those of ``listing``."""
    root = arguments.surrogate_data
    if root is None and arguments.labels is None and not arguments.no_labels:
        root = find_splits(arguments.data).get("train")
    is_required = AUTO in arguments.surrogates or arguments.surrogate_data is not None
    return list_surrogate_data(root, listing, class_count, class_names, is_required)


@dataclass(frozen=True)
class FileProperties:
    """The size of each file, the greatest bit depth, how many files are grey, and a hash of names, labels and bytes."""

    sizes: list[Size]
    bit_depth: int
    grey_count: int
    content_hash: str

    @property
    def is_grey(self) -> bool:
        return self.grey_count == len(self.sizes)


def inspect_images(records: list[Record], model: Classifier) -> FileProperties:
    """Decode every image for the probed ``model``, so that an unusable one stops the run now."""
    sizes, bit_depth, grey_count, hasher = [], 8, 0, hashlib.sha256()
    for record in tqdm(records, "Checking images", delay=2, leave=False, disable=None):
        image = decode_image(record.path, model.channel_count or 3)
        sizes.append(image.size)
        bit_depth, grey_count = max(bit_depth, image.bit_depth), grey_count + image.is_grey
        hasher.update(repr((record.name, record.label, record.target)).encode() + record.path.read_bytes())
    return FileProperties(sizes, bit_depth, grey_count, hasher.hexdigest())


def get_batch_size(arguments: Namespace, sizes: set[Size]) -> int:
    """Small on a CPU, where that is no slower and an interruption loses less work."""
    if len(sizes) > 1:
        return 1
    ((height, width),) = sizes
    on_gpu = arguments.accelerator in ("auto", "cuda") and torch.cuda.is_available()
    return int(arguments.batch_size or max(1, min((64 if on_gpu else 8) * 224**2 // (height * width), 256)))
