"""TRADES and MART against their formulas, and inside a Trainer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import Module, create_data_loader, create_learnable_images, create_trainer
from usmm_lightning import MIFGSM, PGD, USMMCallback
from usmm_lightning.training.losses import mart_loss, trades_loss


def transcribe_trades(clean_logits, adversarial_logits, labels, beta):
    total = 0
    for p, q, y in zip(clean_logits.softmax(1), adversarial_logits.softmax(1), labels, strict=True):
        total += -p[y].log() + beta * (p * (p / q).log()).sum()
    return total / len(labels)


def transcribe_mart(clean_logits, adversarial_logits, labels, beta):
    total = 0
    for p, q, y in zip(clean_logits.softmax(1), adversarial_logits.softmax(1), labels, strict=True):
        max_other = max(q[k] for k in range(len(q)) if k != y)
        total += -q[y].log() - (1.0001 - max_other).log() + beta * (p * (p / q).log()).sum() * (1 - p[y])
    return total / len(labels)


TRANSCRIPTIONS = {trades_loss: transcribe_trades, mart_loss: transcribe_mart}
each_loss = pytest.mark.parametrize("loss", TRANSCRIPTIONS)


@each_loss
@pytest.mark.parametrize("class_count", [2, 7])
def test_value_and_both_gradients_equal_the_formula(loss, class_count, device):
    logits = (3 * torch.randn(2, 9, class_count, dtype=torch.float64, device=device)).requires_grad_()
    labels = torch.arange(9, device=device) % class_count
    actual, expected = loss(*logits, labels, 2.5), TRANSCRIPTIONS[loss](*logits, labels, 2.5)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_saturated_half_precision_logits_give_the_exact_loss(loss, dtype, device):
    logits = torch.tensor([[[90.0, -90, 0]], [[-90.0, 90, 0]]], dtype=dtype, device=device, requires_grad=True)
    labels = torch.tensor([0], device=device)
    with torch.autocast(device.type, dtype):
        actual = loss(*logits, labels)
    assert actual.item() == pytest.approx(TRANSCRIPTIONS[loss](*logits.double(), labels, 6).item(), rel=1e-5)
    assert torch.autograd.grad(actual, logits)[0].isfinite().all()


@each_loss
def test_ignored_rows_do_not_count(loss):
    logits, labels = torch.randn(2, 5, 3), torch.tensor([0, 2, 1, -100, -100])
    torch.testing.assert_close(loss(*logits, labels), loss(*logits[:, :3], labels[:3]))


@each_loss
@pytest.mark.parametrize("shape", [(6,), (6, 1)])
@pytest.mark.parametrize("label_dtype", [torch.long, torch.float32, torch.bool])
def test_a_single_logit_is_a_binary_head(loss, shape, label_dtype):
    logits, labels = torch.randn(2, 6, 1), torch.arange(6) % 2
    expected = TRANSCRIPTIONS[loss](*torch.cat([-logits / 2, logits / 2], 2), labels, 6)
    torch.testing.assert_close(loss(*logits.view(2, *shape), labels.view(shape).to(label_dtype)), expected)


def test_trades_takes_probabilities_for_a_single_logit():
    logits, labels = torch.randn(6, 1), torch.rand(6, 1)
    torch.testing.assert_close(trades_loss(logits, logits, labels), nn.BCEWithLogitsLoss()(logits, labels))


@each_loss
def test_a_class_masked_with_negative_infinity_does_not_count(loss):
    logits, labels = torch.randn(2, 4, 4, requires_grad=True), torch.arange(4)
    actual = loss(*nn.functional.pad(logits, (0, 1), value=-torch.inf), labels)
    expected = TRANSCRIPTIONS[loss](*logits, labels, 6)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_soft_labels_suit_trades_only():
    logits, labels = torch.randn(2, 3, 3), torch.arange(3)
    torch.testing.assert_close(trades_loss(*logits, torch.eye(3)), trades_loss(*logits, labels))
    with pytest.raises(ValueError, match="soft labels"):
        mart_loss(*logits, torch.eye(3))


@each_loss
def test_logits_of_different_shapes_are_rejected(loss):
    with pytest.raises(ValueError, match=r"\(4, 3\) and \(1, 3\)"):
        loss(torch.randn(4, 3), torch.randn(1, 3), torch.zeros(4, dtype=torch.long))


class PairedModule(Module):
    """It has no BatchNorm, so its gradient does not depend on how a batch is split."""

    def __init__(self, loss):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Tanh(), nn.Linear(8, 4)))
        self.loss = loss

    def training_step(self, batch, batch_idx):
        mixed = self.trainer.callbacks[0].adversarial_batch
        return self.loss(self(mixed.clean), self(mixed.adversarial), mixed.labels)


def fit_weights(loss, batch_size, attack=None, **options):
    """Two optimiser steps on 16 images. The default attack draws nothing, so it is equal for any batching."""
    module, callback = PairedModule(loss), USMMCallback(train_fraction=1.0, train_attack=attack or MIFGSM(steps=2))
    create_trainer(callback, max_epochs=2, **options).fit(
        module, create_data_loader(*create_learnable_images(16), batch_size=batch_size)
    )
    return nn.utils.parameters_to_vector(module.parameters()).detach().cpu()


@each_loss
def test_accumulation_equals_one_large_batch(loss):
    torch.testing.assert_close(fit_weights(loss, 4, accumulate_grad_batches=4), fit_weights(loss, 16))


@each_loss
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.filterwarnings("ignore:You passed `Trainer")
def test_mixed_precision_follows_float32(loss, precision, device):
    attack = PGD(steps=3, loss="kl" if loss is trades_loss else None)
    initial = nn.utils.parameters_to_vector(PairedModule(loss).parameters()).detach()
    expected = fit_weights(loss, 2, attack, accelerator=device.type) - initial
    actual = fit_weights(loss, 2, attack, accelerator=device.type, precision=precision) - initial
    assert torch.cosine_similarity(actual, expected, 0) > 0.8


def test_two_ranks_equal_one_large_batch():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__], check=True, env=environment, timeout=300)
    for loss in TRANSCRIPTIONS:
        torch.testing.assert_close(torch.load(f"{loss.__name__}.pt"), fit_weights(loss, 16))


if __name__ == "__main__":
    for loss_function in TRANSCRIPTIONS:
        weights = fit_weights(loss_function, 4, devices=2, strategy="ddp", accumulate_grad_batches=2)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            torch.save(weights, f"{loss_function.__name__}.pt")
