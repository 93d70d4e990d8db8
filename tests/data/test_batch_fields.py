"""Every kind of batch, through real Trainers."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from tests.support import (
    EPS,
    MEAN,
    STD,
    Module,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    create_trainer,
    normalise,
    run_validation,
)
from usmm_lightning import USMM, USMMCallback

QUICK = USMM(steps=2, copies=1)
Pair = namedtuple("Pair", "picture answer")


@dataclass
class Sample:
    index: torch.Tensor
    image: torch.Tensor
    label: torch.Tensor


class Unpacking(Module):
    def __init__(self, unpack):
        super().__init__()
        self.unpack = unpack

    def training_step(self, batch):
        self.seen.append(batch)
        return self(self.unpack(batch)).square().mean()


FORMS = {
    "tuple": (lambda x, y: (x, y), lambda b: b[0]),
    "label first": (lambda x, y: [y, x], lambda b: b[1]),
    "extra fields": (lambda x, y: (x, y, y + 50, ["name"] * len(x)), lambda b: b[0]),
    "namedtuple": (Pair, lambda b: b.picture),
    "dict": (lambda x, y: {"id": y + 50, "mask": x * 0, "pixel_values": x, "labels": y}, lambda b: b["pixel_values"]),
    "user dict": (lambda x, y: UserDict(a=x, b=y), lambda b: b["a"]),
    "nested": (lambda x, y: ({"rgb": x}, {"label": y, "id": y + 50}), lambda b: b[0]["rgb"]),
    "dataclass": (lambda x, y: Sample(y + 50, x, y), lambda b: b.image),
    "tv_tensors": (lambda x, y: (tv_tensors.Image(x), y), lambda b: b[0]),
    "soft labels": (lambda x, y: (x, F.one_hot(y, 4) * 0.6 + 0.1), lambda b: b[0]),
    "label column": (lambda x, y: (x, y[:, None]), lambda b: b[0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_batch_forms(form):
    (pack, unpack), (x, y), attack = FORMS[form], create_images(7), RecordingAttack()
    batches = [pack(x[:4].clone(), y[:4]), pack(x[4:].clone(), y[4:])]
    data = DataLoader(range(2), batch_size=None, collate_fn=batches.__getitem__)
    module, callback = Unpacking(unpack), USMMCallback(attack=[attack, QUICK], train_fraction=1.0)
    create_trainer(callback, max_epochs=2).fit(module, data, data)

    assert torch.equal(torch.cat([unpack(batch) for batch in batches]), x)
    assert torch.equal(torch.cat([labels for *_, labels in attack.calls[:2]]), y)
    for seen, original in zip(module.seen, batches * 2, strict=True):
        assert (type(seen), type(unpack(seen))) == (type(original), type(unpack(original)))
        assert EPS / 2 < (unpack(seen) - unpack(original)).abs().max() <= EPS + 1e-6
    assert callback.report.cells[0].counts.n == 7


@pytest.mark.parametrize(
    ("batch", "keys", "message"),
    [
        (lambda x, y: {"left": x * 0, "right": x, "y": y}, {"image_key": "right"}, "image_key="),
        (
            lambda x, y: {"image": x, "info": {"coarse": y * 0, "fine": y}},
            {"label_key": ["info", "fine"]},
            "label_key=",
        ),
    ],
)
def test_an_ambiguous_batch_asks_for_keys(batch, keys, message):
    data, attack = DataLoader([batch(*create_images())], batch_size=None), RecordingAttack()
    with pytest.raises(ValueError, match=message):
        run_validation(USMMCallback(attack=attack), data=data)
    run_validation(USMMCallback(attack=attack, **keys), data=data)
    torch.testing.assert_close(attack.calls[0][1:], create_images())


def test_a_wrong_key_shows_the_batch():
    with pytest.raises(ValueError, match=r"0: \(4, 3, 8, 8\)"):
        run_validation(USMMCallback(image_key="image"))


@pytest.mark.parametrize("mode", ["sequential", "max_size_cycle", "max_size", "min_size"])
def test_combined_loaders_count_each_image_once(mode):
    callback = USMMCallback(attack=QUICK)
    run_validation(
        callback,
        data=CombinedLoader(
            {
                "a": create_data_loader(*create_learnable_images(6)),
                "b": create_data_loader(*create_learnable_images(16)),
            },
            mode,
        ),
    )
    assert [report.cells[0].counts.n for report in callback.reports] == [6, 8 if mode == "min_size" else 16]


def test_training_attacks_each_part_of_a_combined_batch():
    parts = {"a": create_learnable_images(16), "b": create_learnable_images(16, seed=2)}
    module = Unpacking(lambda batch: batch["a"][0])
    create_trainer(USMMCallback(train_fraction=0.5)).fit(
        module, {name: create_data_loader(*part) for name, part in parts.items()}
    )
    for name, (x, _) in parts.items():
        assert (torch.cat([batch[name][0] for batch in module.seen]) != x).flatten(1).any(1).sum() == 8


def test_a_datamodule_that_normalises_after_transfer():
    x, y = create_learnable_images(16)

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return create_data_loader(x, y)

        val_dataloader = train_dataloader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return normalise(batch[0]), batch[1]

    module = Module()
    callback = USMMCallback(attack=QUICK, surrogates=[create_network(1)], train_fraction=1.0, mean=MEAN, std=STD)
    create_trainer(callback).fit(module, datamodule=Data())
    pixels = torch.cat([batch[0] for batch in module.seen]) * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(
        3, 1, 1
    )
    assert (pixels - x).abs().flatten(1).amax(1).tolist() == pytest.approx([EPS] * 16, abs=1e-6)
    assert -1e-6 < pixels.min() <= pixels.max() < 1 + 1e-6
