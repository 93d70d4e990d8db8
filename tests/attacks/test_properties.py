"""What holds for every preset."""

import copy
import json
import pickle

import pytest
import torch

from tests.attacks.surrogates import build_hybrid_network
from tests.support import Module, create_generator, create_images, create_network, have_equal_weights
from usmm_lightning import PRESETS, Classifier, make_attack
from usmm_lightning.freezing.live import LiveNetwork
from usmm_lightning.transforms.random_source import PerImageRandomSource
from usmm_lightning.utils.modules import ModuleCall


@pytest.fixture(params=PRESETS)
def build_attack(request):
    defaults = {"steps": 2, "copies": 3} | ({"samples": 2} if hasattr(PRESETS[request.param], "samples") else {})
    return lambda **options: make_attack(request.param, **defaults | options)


@pytest.mark.parametrize(("seed", "shape"), list(enumerate([(3, 8, 8), (1, 9, 13), (3, 11, 5), (3, 2, 2)])))
def test_within_budget_and_range_and_nothing_else_changes(build_attack, shape, seed, device):
    norm, targeted = ("linf", "l2")[seed % 2], seed > 1
    eps = float(torch.rand((), generator=create_generator(seed))) * (0.3 if norm == "linf" else 3) + 0.01
    x, y = (t.to(device) for t in create_images(5, shape, seed=seed))
    x = (x * 1.4 - 0.2).clamp(0, 1)
    model = build_hybrid_network(seed, channels=shape[0], dropout=0.5).to(device).train()
    before, x_before, random_state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    pool = create_images(8, shape)

    result = build_attack(eps=eps, norm=norm, targeted=targeted)(model, x, y, partners=pool)

    assert (result.shape, result.dtype, result.device, result.requires_grad) == (x.shape, x.dtype, x.device, False)
    sizes = (result - x).flatten(1).norm(float("inf") if norm == "linf" else 2, dim=1)
    assert sizes.min() > 0
    assert sizes.max() <= eps * (1 + 1e-5)
    assert 0 <= result.min() <= result.max() <= 1
    assert torch.equal(x, x_before)
    assert have_equal_weights(model, before)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_result_depends_on_the_seed_and_not_on_chunk_size(build_attack):
    model, (x, y) = build_hybrid_network().double(), create_images(3, dtype=torch.float64)
    first, repeated = (build_attack()(model, x, y, generator=create_generator(3)) for _ in range(2))
    assert torch.equal(first, repeated)
    for chunk_size in (2, 7):
        torch.testing.assert_close(
            build_attack(chunk_size=chunk_size)(model, x, y, generator=create_generator(3)), first
        )


def test_gradient_modes_change_nothing(build_attack, device):
    network, results = build_hybrid_network(), []
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            if not results:  # Freezing and its first use must also work in inference mode.
                model = Classifier(network).frozen()
            results.append(
                build_attack()(model, *(t.to(device) for t in create_images(4)), generator=create_generator())
            )
    for actual in results[:2]:
        assert (actual != results[2]).float().mean() <= (0 if device.type == "cpu" else 0.01)


def test_settings_survive_pickling_and_json(build_attack):
    attack = build_attack(eps="8/255")
    settings = json.loads(json.dumps(pickle.loads(pickle.dumps(attack)).settings()))
    assert settings == attack.settings()
    assert (settings["eps"], settings["passes"]) == (8 / 255, attack.passes)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("US-MM", 150),
        ("usm", 50),
        ("SIM_MM", 150),
        ("admix", 150),
        ("sit", 150),
        ("bsr", 200),
        ("ops", 2010),
        ("dim", 10),
        ("VMI-FGSM", 210),
        ("pgn", 400),
        ("mef", 400),
    ],
)
def test_stated_passes_are_the_rows_that_the_model_gets(name, passes):
    model, rows = create_network(), []
    assert make_attack(name).passes == passes
    attack = make_attack(name, steps=2)
    attack(lambda x: rows.append(len(x)) or model(x), *create_images(2))
    assert sum(rows) == 2 * attack.passes


def test_an_image_does_not_depend_on_its_batch(build_attack):
    model, (x, y) = build_hybrid_network().double(), create_images(3, dtype=torch.float64)

    def attack_range(start, stop):
        random = PerImageRandomSource(x[start:stop], range(start, stop), shared_seed=9)
        return build_attack()(model, x[start:stop], y[start:stop], partners=create_images(seed=4), generator=random)

    torch.testing.assert_close(torch.cat([attack_range(0, 1), attack_range(1, 3)]), attack_range(0, 3))


def test_frozen_and_live_models_give_the_result_of_the_plain_one(build_attack):
    model, batch = build_hybrid_network().double(), create_images(3, dtype=torch.float64)
    call = ModuleCall(Module(model).eval(), "forward")
    live = LiveNetwork(call)
    live.refresh()
    expected = build_attack()(model, *batch, generator=create_generator())
    for surrogate in (Classifier(model).frozen(), Classifier(call), Classifier(live)):
        torch.testing.assert_close(build_attack()(surrogate, *batch, generator=create_generator()), expected)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_bfloat16_search_agrees_with_float32(build_attack):
    model, (x, y) = Classifier(build_hybrid_network()), create_images(4)
    low, full = (build_attack(steps=1)(model.frozen(dtype), x, y) for dtype in (torch.bfloat16, torch.float32))
    assert ((low - x).sign() == (full - x).sign()).float().mean() > 0.7


def test_progress_adds_up_to_the_stated_passes(build_attack):
    counts, attack = [], build_attack()
    attack(build_hybrid_network(), *create_images(2), progress=counts.append)
    assert sum(counts) == 2 * attack.passes
