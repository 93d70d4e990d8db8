"""``StrongTransfer`` against a float64 transcription, and its calibration to the surrogate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.attacks.surrogates import build_float64_network, build_hybrid_network
from tests.attacks.test_formulas import STEPS, assert_equal, compute_loss_gradient, run_reference_loop
from tests.support import EPS, create_generator, create_images, create_network
from usmm_lightning import Attack, Ensemble, ShiftRotate, SoftReLU, StrongTransfer
from usmm_lightning.attacks import AttentionGradient, CrossEntropyLoss, ModifierInputs


def run_softened(model, z, softness):
    hidden = model[:2](z)
    width = softness * (hidden - hidden.mean((2, 3), keepdim=True)).detach().abs().mean()
    smooth = width * F.softplus(hidden / width, threshold=50)
    return model[3:](hidden.relu().detach() + smooth - smooth.detach())


@pytest.mark.parametrize(("side", "softness"), [(8, 0.8), (65, 0.5)])
@pytest.mark.parametrize(("direction", "momentum", "path_length"), [(1, 1, 2 * EPS), (-1, 0.6, 6 * EPS)])
def test_an_ensemble_attack_follows_the_formula(monkeypatch, side, softness, direction, momentum, path_length):
    members, (x, y) = (
        [build_float64_network(1), build_float64_network(2)],
        create_images(2, (3, side, side), dtype=torch.float64),
    )
    recorded, draw, warp = [], ShiftRotate.draw, ShiftRotate(reflect=True).transform
    monkeypatch.setattr(ShiftRotate, "draw", lambda *arguments: recorded.append(draw(*arguments)) or recorded[-1])
    actual = StrongTransfer(steps=STEPS, targeted=direction < 0)(Ensemble(members), x, y)

    def estimate(z, label, index, step):
        total = 0
        for member, draws in zip(members, recorded[2 * step : 2 * step + 2], strict=True):
            gradient = 0
            for row in range(3 * index, 3 * index + 3):

                def run_copy(v, member=member, row_draws=draws.take(slice(row, row + 1))):  # noqa: B008
                    return run_softened(member, warp(v, row_draws), softness) / 1.5

                gradient = gradient + compute_loss_gradient(run_copy, z, label)
            total = total + gradient / gradient.abs().mean()
        return direction * total

    assert all((draws["scale"] != 1).all() for draws in recorded)
    assert_equal(actual, run_reference_loop(x, y, estimate, momentum, step_size=path_length / STEPS))


@pytest.mark.parametrize("relu", [F.relu, nn.ReLU(inplace=True), torch.relu, torch.Tensor.relu_])
def test_every_form_of_relu_is_softened(relu):
    model, batch = build_float64_network(), create_images(3, dtype=torch.float64)

    def estimate(z, label, *_):
        return compute_loss_gradient(lambda v: run_softened(model, v, 0.3), z, label)

    actual = Attack(steps=STEPS, backward=SoftReLU(0.3))(lambda z: model[3:](relu(model[:2](z))), *batch)
    assert_equal(actual, run_reference_loop(*batch, estimate))


def compute_slope(x):
    x = x.clone().requires_grad_()
    with SoftReLU(0.5).apply(ModifierInputs(None, x, None, None, {})):
        return torch.autograd.grad(x.relu().sum(), x)[0]


def test_the_slope_ignores_the_scale_of_a_layer_and_the_offset_of_an_inactive_channel():
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64)
    assert_equal(compute_slope(1000 * x), compute_slope(x))
    shifted = x.clone()
    shifted[:, 0] -= 100
    assert_equal(compute_slope(shifted)[:, 1:], compute_slope(x)[:, 1:])
    assert compute_slope(shifted)[:, 0].max() < 1e-12


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1, 1)])
def test_a_layer_without_spatial_positions_is_softened(shape):
    x = torch.randn(shape, dtype=torch.float64)
    spread = (x - x.mean(1, keepdim=True)).abs().mean(1, keepdim=True)
    assert_equal(compute_slope(x), (x / (0.5 * spread)).sigmoid())


@pytest.mark.parametrize(("softness", "backward"), [(0, None), (0.3, [SoftReLU(0.3), AttentionGradient(0.5)])])
def test_the_attention_gradient_is_halved_unless_softness_is_zero(softness, backward):
    model, batch = build_hybrid_network().double(), create_images(3, dtype=torch.float64)
    parts = {"transform": ShiftRotate(zoom=None, reflect=True), "loss": CrossEntropyLoss(1.5), "backward": backward}
    expected = Attack(steps=STEPS, step_size=2 * EPS / STEPS, **parts)(model, *batch, generator=create_generator())
    assert_equal(StrongTransfer(steps=STEPS, softness=softness)(model, *batch, generator=create_generator()), expected)


def test_default_passes_are_the_rows_that_the_model_gets():
    model = create_network()
    for attack, expected in ((StrongTransfer(), 30), (StrongTransfer(targeted=True), 99)):
        row_counts = []
        attack(lambda z, counts=row_counts: counts.append(len(z)) or model(z), *create_images(1))
        assert sum(row_counts) == attack.passes == expected


def test_activation_checkpointing_changes_nothing():
    attack, model, batch = StrongTransfer(steps=STEPS), build_float64_network(), create_images(3, dtype=torch.float64)
    assert_equal(attack(lambda z: checkpoint(model, z, use_reentrant=False), *batch), attack(model, *batch))


@pytest.mark.parametrize("options", [{"softness": -1}, {"shift_chance": 2}, {"zoom": -0.1}, {"steps": 0}])
def test_invalid_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StrongTransfer(**options)
