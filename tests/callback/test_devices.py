"""Real Trainers on each device, with models that are large enough for the fast path."""

import pytest
import timm
import torch
from torch import nn

from tests.support import (
    Module,
    create_data_loader,
    create_images,
    create_network,
    create_trainer,
    requires_cuda,
    run_validation,
)
from usmm_lightning import PGD, Classifier, StrongTransfer, USMMCallback

SHAPE = 3, 32, 32


def create_resnet(seed=0):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=4, zero_init_last=False)


def create_loader(image_count=48):
    return create_data_loader(*create_images(image_count, SHAPE), batch_size=4)


@pytest.fixture
def restore_determinism():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
def test_live_fast_path_trains_in_every_precision(precision, device):
    module, callback = Module(create_resnet()), USMMCallback(attack="mifgsm", train_fraction=0.5, eps="8/255")
    run = create_trainer(callback, precision=precision, accelerator=device.type)
    run.fit(module, create_loader(), create_loader(8))
    seen = torch.cat([batch[0] for batch in module.seen]).cpu()
    change = (seen.float() - create_images(48, SHAPE)[0].to(seen.dtype).float()).abs().flatten(1).amax(1)
    assert (change > 0).sum() == 24
    assert change.max() <= 8 / 255 + 1e-6
    assert callback.report.cells[0].counts.n == 8


@pytest.mark.usefixtures("restore_determinism")
def test_deterministic_runs_are_bit_identical(device):
    def fit():
        surrogate = Classifier(create_resnet(1), size=24)  # It stays on the CPU, and resizes with antialiasing.
        callback = USMMCallback(
            attack=["strongtransfer", "dim", "bsr"], surrogates=[surrogate, "live"], train_fraction=0.5
        )
        module = Module(create_resnet())
        create_trainer(callback, accelerator=device.type, deterministic=True).fit(
            module, create_loader(), create_loader(2)
        )
        assert next(surrogate.parameters()).is_cpu
        return module.state_dict(), [example.adversarial for example in callback.report.examples]

    torch.testing.assert_close(fit(), fit(), rtol=0, atol=0)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(24, width, 2, batch_first=True, dropout=0.5), nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.lstm(x.transpose(1, 2).flatten(2))[0][:, -1])


@pytest.mark.parametrize("width", [8, 64])
def test_recurrent_layers_are_attacked_in_eval_mode(width, device):
    module, callback = Module(Recurrent(width)), USMMCallback(attack=PGD(), surrogates=["live", Recurrent(width)])
    run_validation(callback, module, accelerator=device.type)
    assert [cell.counts.n for cell in callback.report.cells] == [8, 8]
    assert len(callback.report.examples) == 8
    assert all((example.adversarial != example.clean).any() for example in callback.report.examples)
    assert module.model.lstm.dropout == 0.5


@requires_cuda
def test_cuda_attack_fits_into_little_memory():
    model, data = (
        timm.create_model("resnet18", num_classes=4),
        create_data_loader(*create_images(16, (3, 224, 224)), batch_size=16),
    )
    callback = USMMCallback(attack=StrongTransfer(steps=4, copies=12), surrogates=[model])
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert run_validation(callback, Module(create_network()), data, accelerator="cuda")["val_usmm_n"] == 16
        assert torch.cuda.memory_stats()["num_ooms"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
