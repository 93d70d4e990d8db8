"""The fast copy of a model that is still training."""

import pytest
import timm
import torch
from torch import nn
from torchmetrics import MeanMetric, MetricCollection

from tests.callback.test_devices import create_loader, create_resnet
from tests.freezing.test_freezing import assert_same_function
from tests.support import Module, create_images, create_trainer, have_equal_weights, randomize_statistics
from usmm_lightning import Classifier, USMMCallback
from usmm_lightning.freezing.live import LiveNetwork
from usmm_lightning.utils.modules import ModuleCall


class Scaled(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net, self.temperature = timm.create_model(name, num_classes=4), 1.0

    def forward(self, x):
        return self.net(x) / self.temperature


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_copy_follows_weights_statistics_attributes_and_structure(name, device):
    module, x = Scaled(name).to(device).eval(), create_images(2, (3, 32, 32))[0].to(device)
    network = LiveNetwork(ModuleCall(module, None))
    network.dtype = torch.float32

    def change_weights():
        randomize_statistics(module)
        for weight in module.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.02)

    changes = [
        change_weights,
        change_weights,
        lambda: setattr(module, "temperature", 3.0),
        lambda: module.net.reset_classifier(5) or module.to(device).eval(),
    ]
    for change in changes:
        change()
        network.refresh()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_same_function(Classifier(network), Classifier(module), x, tolerance=1e-2)
        layers = list(Classifier(network).get_search_module(x).modules())
        assert layers[0] is not module
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in layers)


def test_live_validation_leaves_training_bit_identical():
    def fit(*callbacks):
        module = Module(create_resnet())
        create_trainer(*callbacks, max_epochs=2).fit(module, create_loader(8), create_loader(4))
        return module

    assert have_equal_weights(fit(), fit(USMMCallback(attack="mifgsm")))


def test_training_attacks_the_current_weights():
    class Recording:
        eps = 0.1

        def __call__(self, model, x, y):
            expected = module.eval()(x)
            errors.append(float((model(x) - expected).norm() / expected.norm()))
            return x

    errors, module = [], Module(create_resnet())
    create_trainer(USMMCallback(train_attack=Recording(), train_fraction=0.5)).fit(module, create_loader(24))
    assert len(errors) == 6
    assert max(errors) < 0.05


def test_copy_leaves_the_modules_metrics_alone():
    class Measuring(Module):
        def __init__(self):
            super().__init__(create_resnet())
            self.metrics = MetricCollection({"mean": MeanMetric()})

        def training_step(self, batch, batch_idx):
            self.metrics.reset()
            self.metrics.update(torch.tensor(1.001))
            values.append(float(self.metrics.compute()["mean"]))
            return super().training_step(batch, batch_idx)

    values, callback = [], USMMCallback(train_fraction=0.5)
    create_trainer(callback).fit(Measuring(), create_loader(24))
    assert values == pytest.approx([1.001] * 6)
