"""``callback.adversarial_batch``, and the logged training metrics."""

import time

import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from tests.support import (
    MEAN,
    STD,
    Module,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_network,
    create_trainer,
    have_equal_weights,
    normalise,
)
from usmm_lightning import USMMCallback


class RecordingModule(Module):
    def training_step(self, batch, batch_idx):
        self.seen.append((batch, self.trainer.callbacks[0].adversarial_batch))
        return self(batch[0]).sum()


@pytest.mark.parametrize("fraction", [0.25, 1.0, 1e-9])
def test_adversarial_batch_describes_the_current_step(fraction, device):
    module, (x, y) = RecordingModule(), create_images(16)
    callback = USMMCallback(train_fraction=fraction, mean=MEAN, std=STD)
    create_trainer(callback, accelerator=device.type).fit(module, create_data_loader(normalise(x), y, batch_size=8))
    for (batch, mixed_batch), clean, labels in zip(module.seen, normalise(x).split(8), y.split(8), strict=True):
        assert torch.equal(mixed_batch.clean.cpu(), clean)
        assert torch.equal(mixed_batch.labels.cpu(), labels)
        assert mixed_batch.adversarial is batch[0]
        assert torch.equal(mixed_batch.mask, (mixed_batch.adversarial != mixed_batch.clean).flatten(1).any(1))
        assert mixed_batch.mask.sum() == round(8 * fraction)
    assert callback.adversarial_batch is None


class BrightnessModule(Module):
    def forward(self, x):
        return nn.functional.pad(x.mean((1, 2, 3))[:, None] - 0.5, (1, 0)) + 0 * self.model[0].bias.sum()


def test_accuracy_is_logged_for_each_part_of_the_batch(device):
    callback = USMMCallback(train_fraction=0.25, train_attack=RecordingAttack())  # It brightens 0.48 beyond 0.5.
    run = create_trainer(callback, accelerator=device.type)
    run.fit(BrightnessModule(), create_data_loader(torch.full((8, 3, 8, 8), 0.48), torch.zeros(8).long(), batch_size=8))
    assert run.callback_metrics["train_usmm_clean_acc"] == 1
    assert run.callback_metrics["train_usmm_adversarial_acc"] == 0


def test_shares_cover_each_logging_interval():
    surrogates = {"a/b": create_network(1), "c": create_network(2)}
    callback = USMMCallback(train_fraction=0.5, train_attack=RecordingAttack(), train_surrogates=surrogates, name="x")
    create_trainer(callback, logger=CSVLogger(".", "", ""), log_every_n_steps=3).fit(
        Module(), create_data_loader(*create_images(24))
    )
    logged = pd.read_csv("metrics.csv")
    assert list(logged["train_x_a-b_share"]) == pytest.approx([2 / 3, 1 / 3])
    assert list(logged["train_x_c_share"]) == pytest.approx([1 / 3, 2 / 3])


def test_time_share_follows_the_slower_part(device):
    def measure_share(attack_seconds, step_seconds):
        def run_attack(model, x, y):
            time.sleep(attack_seconds)
            return 0.99 * x

        module = Module()
        module.on_before_backward = lambda _: time.sleep(step_seconds)
        callback = USMMCallback(train_fraction=0.5, train_attack=run_attack)
        run = create_trainer(callback, accelerator=device.type, max_epochs=2)  # The first epoch includes the set-up.
        run.fit(module, create_data_loader(batch_size=8))
        return run.callback_metrics["train_usmm_attack_time_share"]

    assert 0 < measure_share(0, 0.25) < 0.5 < measure_share(0.25, 0) < 1


def test_logging_does_not_change_training():
    def fit_module(interval):
        torch.manual_seed(0)
        module = Module(create_network(dropout=0.3))
        create_trainer(USMMCallback(train_fraction=0.5), log_every_n_steps=interval).fit(
            module, create_data_loader(*create_images(16))
        )
        return module

    assert have_equal_weights(fit_module(1), fit_module(50))


def test_unusable_forward_warns_once_and_training_continues():
    class BatchInputModule(Module):
        def forward(self, batch):
            x, _ = batch
            return self.model(x).sum()

        def training_step(self, batch, batch_idx):
            return self(batch)

    run = create_trainer(USMMCallback(train_fraction=0.5, surrogates=[create_network(1)]), log_every_n_steps=1)
    with pytest.warns(UserWarning, match="accuracy is not logged") as records:
        run.fit(BatchInputModule(), create_data_loader())
    assert sum("accuracy is not logged" in str(record.message) for record in records) == 1
    assert "train_usmm_attack_time_share" in run.callback_metrics
