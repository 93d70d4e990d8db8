"""Fails when Lightning changes a private attribute that the callback uses."""

import re
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.utilities import CombinedLoader

import usmm_lightning
from tests.support import Module, create_data_loader, create_images, create_trainer
from usmm_lightning.callback import compat


def test_private_attributes_keep_their_meaning():
    records = []

    class Doubling(Module):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] * 2, batch[1]]

    class Probe(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            loaders = compat.get_combined_loader(trainer)
            records.append(
                (loaders.flattened, compat.get_structure(loaders) is None, compat.get_training_batch_index(trainer))
            )
            assert compat.transfer_batch(trainer, [torch.ones(1), None], 0)[0] == 2

        def on_validation_epoch_start(self, trainer, pl_module):
            loaders = compat.get_loader_set(trainer, None, 0)
            records.append((loaders.loaders, loaders.structure is None, loaders.batch_counts))

    train, validation = (
        create_data_loader(),
        [create_data_loader(*create_images(4)), create_data_loader(*create_images(12))],
    )
    create_trainer(Probe()).fit(Doubling(), train, CombinedLoader(validation, "sequential"))
    assert records == [([train], False, 0), ([train], False, 1), (validation, True, [1, 3])]


def test_no_other_module_uses_private_lightning_attributes():
    pattern = re.compile(r"\b(trainer|pl_module|strategy|lightning_module)\._[a-z]|\.fit_loop")
    paths = Path(usmm_lightning.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == ["compat.py"]
