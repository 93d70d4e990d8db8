from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from usmm_lightning.training.image_data import ImageData


def create_splits(**counts):
    """The training and validation records of a directory with that many images in each class."""
    for name, count in counts.items():
        Path("photos", name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8, 8)).save(f"photos/{name}/{index:02}.png")
    data = ImageData("photos", size=8)
    parts = data.train_dataloader().dataset, data.val_dataloader().dataset
    return [{index: part.dataset.records[index].label for index in part.indices} for part in parts]


@pytest.mark.parametrize(("common", "rare"), [(2, 2), (4, 5), (10, 10), (58, 2)])
def test_both_parts_have_two_classes_to_mix(common, rare):
    training, validation = create_splits(common=common, rare=rare)
    assert set(training.values()) == set(validation.values()) == {0, 1}
    assert sorted([*training, *validation]) == list(range(common + rare))


def test_a_class_keeps_its_only_image_for_training():
    training, _ = create_splits(common=9, rare=1)
    assert 1 in training.values()


def test_the_held_out_tenth_never_changes():
    """A saved checkpoint would otherwise be validated on images that it was trained on."""
    _, validation = create_splits(cats=50, dogs=50)
    assert set(validation) == set(torch.randperm(100, generator=torch.Generator().manual_seed(0))[:10].tolist())


def test_a_class_named_train_is_not_a_split():
    training, _ = create_splits(bus=4, train=4)
    assert set(training.values()) == {0, 1}
    assert ImageData("photos").class_names == ["bus", "train"]


def test_an_oversized_size_is_refused():
    with pytest.raises(ValueError, match="size must lie between 1 and 2048"):
        ImageData("photos", size=100_000)


def test_deep_images_keep_their_precision():
    for name, level in (("a", 2000), ("b", 2001)):
        Path("scans", name).mkdir(parents=True)
        for index in range(4):
            Image.fromarray(np.full((12, 12), level, np.uint16)).save(f"scans/{name}/{index}.png")
    x, y = next(iter(ImageData("scans", size=8).train_dataloader()))
    torch.testing.assert_close(x * 65535, (2000.0 + y).view(-1, 1, 1, 1).expand(-1, 3, 8, 8))
