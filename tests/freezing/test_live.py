"""The fast copy of a model that is still training."""

import copy
import random
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from torchmetrics import MeanMetric, MetricCollection

from tests.callback.test_devices import create_loader, create_resnet
from tests.freezing.test_freezing import assert_same_function
from tests.support import Module, create_images, create_trainer, have_equal_weights, randomize_statistics
from usmm_lightning import MIFGSM, Classifier, USMMCallback
from usmm_lightning.freezing.live import MAX_HARMLESS_CHANGES, VERIFICATION_INTERVAL, LiveNetwork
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


class Switchable(nn.Module):
    uses_class_adapter = False

    def __init__(self):
        super().__init__()
        self.conv, self.adapter = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(3, 4, 1)
        self.norms = nn.ModuleList(randomize_statistics(nn.BatchNorm2d(4)) for _ in range(3))
        self.activation, self.pool = nn.LeakyReLU(), nn.AdaptiveAvgPool2d(2)
        self.heads = nn.ModuleList(nn.Linear(16, 4) for _ in range(2))
        self.head = self.heads[0]
        self.norm_index, self.uses_view, self.uses_softmax, self.step_count = 0, False, False, 0
        self.config = SimpleNamespace(adapter={"scale": 0.0})

    def forward(self, x):
        features = self.conv(x)
        if scale := self.config.adapter["scale"] + 0.01 * self.uses_class_adapter:
            features = features + scale * self.adapter(x)
        features = self.pool(self.activation(self.norms[self.norm_index](features)))
        logits = self.head(features.view(len(x), -1) if self.uses_view else features.flatten(1))
        return logits.softmax(1) if self.uses_softmax else logits


def toggle_hook(layer):
    if layer._forward_hooks:
        layer._forward_hooks.clear()
    else:
        layer.register_forward_hook(lambda _, __, output: 1.01 * output)


# Several are too small for a comparison of outputs in bfloat16 to notice.
CHANGES = [
    lambda m, rng: setattr(m, "norm_index", rng.randrange(3)),
    lambda m, rng: setattr(m, "uses_view", not m.uses_view),
    lambda m, rng: setattr(m, "uses_softmax", not m.uses_softmax),
    lambda m, rng: m.config.adapter.update(scale=rng.choice([0, 0.01, 1])),
    lambda m, rng: setattr(m, "head", rng.choice(m.heads)),
    lambda m, rng: setattr(m, "activation", nn.LeakyReLU(rng.choice([0.01, 0.02]))),
    lambda m, rng: m.norms.__setitem__(m.norm_index, randomize_statistics(nn.BatchNorm2d(4))),
    lambda m, rng: setattr(m.activation, "negative_slope", rng.random()),
    lambda m, rng: setattr(m.norms[m.norm_index], "eps", rng.random()),
    lambda m, rng: setattr(m.conv, "padding_mode", rng.choice(["zeros", "reflect"])),
    lambda m, rng: vars(m.conv).update(dict.fromkeys(("padding", "dilation"), rng.choice([(1, 1), (2, 2)]))),
    lambda m, rng: toggle_hook(rng.choice([m.conv, m.head, m.norms[m.norm_index]])),
    lambda m, rng: m.conv.weight.data.add_(torch.randn_like(m.conv.weight), alpha=0.1),
]


def create_live_model(module, dtype=torch.float32):
    network = LiveNetwork(ModuleCall(module, None))
    network.dtype = dtype
    network.refresh()
    return Classifier(network)


@pytest.mark.parametrize(("seed", "dtype"), [(0, torch.float32), (1, torch.float32), (2, torch.bfloat16)])
def test_attack_equals_that_on_a_fresh_copy_after_random_changes(seed, dtype):
    rng, module, batch = random.Random(seed), Switchable(), create_images(2)
    live, attack = create_live_model(module, dtype), MIFGSM(norm="l2", eps=0.1, steps=1)
    for change in rng.sample(3 * CHANGES, 3 * len(CHANGES)):
        if change is CHANGES[10] and module.conv.padding_mode != "zeros":
            continue  # torch keeps the old padding of the other modes.
        if change is CHANGES[9] and module.conv.padding != (1, 1):
            continue
        change(module, rng)
        module.step_count += 1
        live.module.refresh()
        expected = attack(create_live_model(copy.deepcopy(module), dtype), *batch)
        torch.testing.assert_close(attack(live, *batch), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("refresh_count", "verify"), [(1, True), (VERIFICATION_INTERVAL, False)])
def test_change_outside_the_module_is_found_by_verification(monkeypatch, refresh_count, verify):
    module, x = Switchable().eval(), create_images(2)[0]
    live = create_live_model(module)
    live(x)
    monkeypatch.setattr(Switchable, "uses_class_adapter", True)
    for _ in range(refresh_count):
        live.module.refresh(verify=verify)
    assert_same_function(live, module, x, tolerance=1e-5)


def test_unnoticed_branch_does_not_crash():
    module, x, state = Switchable().eval(), create_images(2)[0], {"uses_view": False}
    module.pool.register_forward_hook(lambda _, __, z: z.view(len(z), -1) if state["uses_view"] else z)
    live = create_live_model(module)
    live(x)
    state["uses_view"] = True
    live.module.refresh()
    assert_same_function(live, module, x)


def test_step_counter_costs_a_bounded_number_of_passes_and_no_rebuild():
    module, x, calls = Switchable().eval(), create_images(2)[0], []
    module.register_forward_hook(lambda layer, *_: calls.append(layer))
    live = create_live_model(module)
    first_copy = live.get_search_module(x)
    calls.clear()
    for _ in range(4 * VERIFICATION_INTERVAL):
        module.step_count += 1
        live.module.refresh()
        assert live.get_search_module(x) is first_copy
    assert calls.count(module) == MAX_HARMLESS_CHANGES + 4
