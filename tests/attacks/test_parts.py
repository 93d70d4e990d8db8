"""Losses, estimators and backward modifiers as arguments, and access to layers."""

import re
from collections import OrderedDict
from functools import partial
from pathlib import Path
from threading import Lock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from jsonargparse import ArgumentParser
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.attacks.surrogates import build_float64_network, build_hybrid_network, build_seeded
from tests.attacks.test_formulas import STEPS, assert_equal, compute_loss_gradient, run_reference_loop
from tests.support import EPS, create_generator, create_images, create_network
from usmm_lightning import attacks as A
from usmm_lightning.attacks.feature_losses import select_middle_layer
from usmm_lightning.models import Classifier
from usmm_lightning.models.defenses import JPEG, BitDepth, RandomResizePad

GUIDE = Path(__file__).parents[2] / "docs" / "extending.md"


@pytest.fixture
def batch():
    return create_images(3, dtype=torch.float64)


def compute_gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def compute_margin_loss(logits, label):
    first, second = logits.detach().sort(descending=True).values[:2]
    return -(logits / (first - second)).log_softmax(0)[label]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("cross_entropy", lambda logits, label: -logits.log_softmax(0)[label]),
        ("logit", lambda logits, label: -logits[label]),
        ("margin", compute_margin_loss),
        (A.CrossEntropyLoss(5), lambda logits, label: -(logits / 5).log_softmax(0)[label]),
        (lambda logits, labels: logits[:, 0] * (labels + 1), lambda logits, label: logits[0] * (label + 1)),
    ],
)
def test_losses_follow_their_formulas(batch, loss, formula, direction):
    model = build_float64_network()

    def estimate(z, label, *_):
        return direction * sum(
            compute_gradient(lambda v, s=s: formula(model(s * v[None])[0], label), z) for s in scales
        )

    scales = (1, 0.5)  # With two copies, the loss's magnitude matters as well as its direction.
    actual = A.SIM(steps=STEPS, scales=2, loss=loss, targeted=direction < 0)(model, *batch)
    assert_equal(actual, run_reference_loop(*batch, estimate))


def test_kl_loss_starts_from_a_random_point(batch):
    (x, y), model = batch, build_float64_network()
    clean, start = (
        model(x).softmax(1).detach(),
        x + 0.001 * torch.randn(x.shape, generator=create_generator(), dtype=x.dtype),
    )
    start = start.clamp(0, 1)
    gradient = compute_gradient(lambda z: (clean * (clean.log() - model(z).log_softmax(1))).sum(), start)
    expected = (x + (start + EPS * gradient.sign() - x).clamp(-EPS, EPS)).clamp(0, 1)
    assert_equal(A.FGSM(loss="kl")(model, x, y, generator=create_generator()), expected)
    with pytest.raises(ValueError, match="targeted=False"):
        A.FGSM(loss="kl", targeted=True)(model, x, y)


def test_the_logit_loss_moves_both_classes_of_a_single_logit_head():
    x, y = create_images(classes=2)
    assert torch.equal(A.FGSM(loss="logit")(create_network(classes=1), x, y), A.FGSM()(create_network(classes=1), x, y))


@pytest.mark.parametrize("name", ["mifgsm", "usmm", "strongtransfer", "cfm", "fia", "fpr", "pgn"])
def test_presets_with_parts_of_their_own_use_each_given_part(name, batch):
    model, options = build_hybrid_network().double(), {"steps": 2, "copies": 1}
    options |= {"samples": 1} if hasattr(A.PRESETS[name], "samples") else {}
    default = A.make_attack(name, **options)
    default_result = default(model, *batch)
    for part in ({"loss": "margin"}, {"estimator": A.SmoothingEstimator(3)}, {"backward": [A.SkipGradient(0.1)]}):
        attack = A.make_attack(name, **options, **part)
        assert not torch.equal(attack(model, *batch), default_result)
        assert attack.settings().keys() - default.settings().keys() == part.keys()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"loss": "hinge"}, ValueError, "cross_entropy"),
        ({"loss": A.LogitLoss}, ValueError, "instance"),
        ({"estimator": "vmi"}, TypeError, "estimator"),
        ({"backward": ["sgm"]}, TypeError, "backward"),
        ({"copies": 10**12}, ValueError, "copies"),
        ({"estimator": A.VarianceTuningEstimator(10**12)}, ValueError, "copies"),
    ],
)
def test_invalid_parts_fail_on_construction(options, error_type, message):
    with pytest.raises(error_type, match=message):
        A.MIFGSM(**options)


def test_a_reduced_loss_is_rejected():
    with pytest.raises(ValueError, match="one value per row"):
        A.FGSM(loss=F.cross_entropy)(create_network(), *create_images())


def test_settings_distinguish_functions_and_contain_no_address():
    def build_loss(index):
        return lambda logits, labels: logits[:, index]

    losses = [build_loss(0), build_loss(1), lambda z, _: z[:, 0], lambda z, _: z[:, 1], A.LogitLoss(), A.MarginLoss()]
    losses += [partial(F.cross_entropy, reduction="none"), nn.CrossEntropyLoss(reduction="none")]
    losses += [nn.CrossEntropyLoss(torch.ones(4), reduction="none"), A.MarginLoss(2)]
    descriptions = [A.FGSM(loss=loss).settings()["loss"] for loss in losses]
    assert len(set(descriptions)) == len(losses)
    assert not any("0x" in description for description in descriptions)
    assert A.FGSM(loss=build_loss(0)).settings()["loss"] == descriptions[0]
    assert [descriptions[index].partition("#")[0] for index in (5, 6)] == ["MarginLoss", "cross_entropy"]


def test_settings_distinguish_parts_with_unreadable_state():
    attacks = [A.FGSM(loss=partial(lambda logits, _, lock: logits[:, 0], lock=Lock())) for _ in range(2)]
    assert attacks[0].settings() == attacks[0].settings() != attacks[1].settings()


@pytest.mark.parametrize("name", A.PRESETS)
def test_presets_and_parts_load_from_yaml(name):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--attack", type=A.Attack)
    text = f"""
    attack:
      class_path: usmm_lightning.attacks.{A.PRESETS[name].__name__}
      init_args:
        loss: logit
        estimator: {{class_path: usmm_lightning.attacks.SmoothingEstimator, init_args: {{kernel_size: 3}}}}
        backward: [{{class_path: usmm_lightning.attacks.SkipGradient, init_args: {{decay: 0.5}}}}]
    """
    attack = parser.instantiate(parser.parse_string(parser.dump(parser.parse_string(text)))).attack
    expected = A.make_attack(name, loss="logit", estimator=A.SmoothingEstimator(3), backward=[A.SkipGradient(0.5)])
    assert attack.settings() == expected.settings()


@pytest.mark.parametrize(
    ("attack", "error_type", "message"),
    [
        (A.SGM(), RuntimeError, "residual connections never fired"),
        (A.PNA(), RuntimeError, "attention weights never fired"),
        (A.FPR(), ValueError, "no layer named 'attn'"),
        (A.TGR(), ValueError, "no layer named 'qkv'"),
        (A.BPA(), ValueError, "no layer named 'layer3.1'"),
        (A.BPA(start_layer=None), RuntimeError, "max pooling never fired"),
        (A.BPA(start_layer="6", backward=A.SoftMaxPool(required=False)), RuntimeError, "never fired"),
        (A.FIA(layer="0.unused"), RuntimeError, "0.unused never fired"),
    ],
)
def test_a_hook_that_cannot_fire_is_an_error_and_is_removed(attack, error_type, message):
    model = create_network()
    model[0].unused = nn.ReLU()
    with pytest.raises(error_type, match=message):
        attack(model, *create_images())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_captured_features_are_not_overwritten_by_an_in_place_activation():
    network, x = build_hybrid_network(), create_images()[0]
    for model in (Classifier(network), Classifier(network).frozen(torch.float32)):
        with A.capture_features(model, x, ["layer2.0.bn1"]) as features:
            model(x)
        block = network.layer2[0]
        torch.testing.assert_close(features["layer2.0.bn1"], block.bn1(block.conv1(network.stem(x))))
        with pytest.raises(ValueError, match="ambiguous"), A.capture_features(model, x, ["bn1"]):
            pass


def build_torchvision_vit():
    model = build_seeded(torchvision.models.VisionTransformer, 8, 4, 3, 2, 8, 8, num_classes=4).double()
    nn.init.normal_(model.heads.head.weight, generator=create_generator())
    return model


def test_the_default_layer_is_the_published_one_or_an_early_block():
    x = create_images(dtype=torch.float64)[0]
    assert select_middle_layer(Classifier(build_hybrid_network()), x) == "layer2"
    assert select_middle_layer(Classifier(build_torchvision_vit()), x) == "encoder.layers.encoder_layer_1"


@pytest.mark.parametrize(("layer_count", "expected"), [(31, "features.15"), (19, "features.6")])
def test_the_layer_of_vgg_16_is_not_used_in_a_shallower_network(layer_count, expected):
    features = nn.Sequential(*(nn.Tanh() for _ in range(layer_count)))
    model = Classifier(nn.Sequential(OrderedDict(features=features, head=nn.Flatten())))
    assert select_middle_layer(model, create_images()[0]) == expected


def test_attention_gradient_reaches_multihead_attention(batch):
    model = build_torchvision_vit()

    def run_detached(z):
        def detach(_, arguments):
            return arguments[0].detach(), arguments[1].detach(), arguments[2]

        handles = [block.self_attention.register_forward_pre_hook(detach) for block in model.encoder.layers]
        logits = model(z)
        for handle in handles:
            handle.remove()
        return logits

    # Detached inputs leave only the value's path to the image.
    expected = run_reference_loop(*batch, lambda z, label, *_: compute_loss_gradient(run_detached, z, label))
    assert_equal(A.MIFGSM(steps=STEPS, backward=A.AttentionGradient())(model, *batch), expected)
    assert not torch.equal(A.MIFGSM(steps=STEPS)(model, *batch), expected)


@pytest.mark.parametrize(
    "geometry", [{"kernel_size": 2}, {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True}]
)
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_sharp_soft_max_pool_has_the_true_gradient(geometry, dilation):
    x, pool = create_images(2, (3, 9, 12), dtype=torch.float64)[0], nn.MaxPool2d(**geometry, dilation=dilation)

    def run_soft(z):
        with A.SoftMaxPool(1e9).apply(None):
            return pool(z).square().sum()

    assert_equal(compute_gradient(run_soft, x), compute_gradient(lambda z: pool(z).square().sum(), x))


@pytest.mark.parametrize("attack", [A.SGM(steps=2), A.PNA(steps=2), A.BPA(steps=2, start_layer=None)])
def test_derivative_modifiers_work_under_activation_checkpointing(attack, batch):
    model = build_hybrid_network().double()
    assert_equal(attack(lambda z: checkpoint(model, z, use_reentrant=False), *batch), attack(model, *batch))


def test_a_retried_step_keeps_the_memory_of_the_previous_one(batch):
    model, calls = build_hybrid_network().double(), []
    expected = A.FPR(steps=3)(model, *batch)

    def fail_in_second_step(logits, labels):
        calls.append(len(logits))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return F.cross_entropy(logits, labels, reduction="none")

    assert_equal(A.FPR(steps=3, chunk_size=3, loss=fail_in_second_step)(model, *batch), expected)
    assert calls == [3, 3] + [1] * 6


@pytest.mark.parametrize("defense", [JPEG(), BitDepth(), torch.round])
def test_bpda_takes_the_gradient_at_the_defended_image(defense, batch):
    model = build_float64_network()
    expected = run_reference_loop(*batch, lambda z, label, *_: compute_loss_gradient(model, defense(z[None])[0], label))
    assert_equal(A.MIFGSM(steps=STEPS)(Classifier(model, defense=defense), *batch), expected)


def test_eot_averages_independent_draws_and_leaves_the_global_state(batch):
    network, defended = build_float64_network(), []
    network.register_forward_pre_hook(lambda _, arguments: defended.append(arguments[0].detach()))
    model, state = Classifier(network, defense=RandomResizePad(2)), torch.get_rng_state()
    first = A.FGSM()(model, *batch, generator=create_generator())
    assert len(defended[-1]) == 30
    assert len(defended[-1][:10].unique(dim=0)) > 5
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(A.FGSM()(model, *batch, generator=create_generator()), first)
    assert not torch.equal(A.FGSM()(model, *batch, generator=create_generator(1)), first)
    A.FGSM(copies=2)(model, *batch)
    assert len(defended[-1]) == 6


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_guide_examples_run_and_do_what_they_say(is_frozen, batch):
    (x, y), network = batch, build_hybrid_network().double()
    namespace = {"model": Classifier(network).frozen() if is_frozen else network, "x": x, "y": y, "__name__": __name__}
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(blocks) == 3
    for block in blocks:
        assert len(block.splitlines()) < 20
        exec(block, namespace)

    before, after = (network.layer2(network.stem(z)).flatten(1).std(1) for z in (x, namespace["x_dispersed"]))
    assert (after < before).all()
    for name in ("x_antithetic", "x_clipped"):
        assert not torch.equal(namespace[name], A.MIFGSM()(network, x, y))
        before, after = (F.cross_entropy(network(z), y, reduction="none") for z in (x, namespace[name]))
        assert (after > before).all()
