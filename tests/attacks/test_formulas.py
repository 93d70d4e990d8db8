"""Each method against a literal, loop-by-loop transcription of its formula, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import brentq

import usmm_lightning as U
from tests.attacks.surrogates import build_float64_network
from tests.support import EPS, create_generator, create_images
from usmm_lightning.transforms.partners import PartnerPool

STEPS = 4


@pytest.fixture
def model():
    return build_float64_network()


@pytest.fixture
def batch():
    return create_images(3, dtype=torch.float64)


@pytest.fixture
def partner_indices(monkeypatch):
    """The partner indices that an attack draws, shaped (image, copy) for each step."""
    steps, select_indices = [], PartnerPool.select_indices

    def record_indices(self, image, uniform):
        steps.append(select_indices(self, image, uniform).view(int(image.max()) + 1, -1))
        return steps[-1].flatten()

    monkeypatch.setattr(PartnerPool, "select_indices", record_indices)
    return steps


def compute_loss_gradient(model, point, label, through=lambda z: z):
    point = point.detach().clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(through(point)[None]), label[None]), point)[0]


def run_reference_loop(x, y, estimate, momentum=1.0, steps=STEPS, nesterov=False, step_size=None):
    result = []
    for index, (clean, label) in enumerate(zip(x, y, strict=True)):
        adversarial, velocity, alpha = clean.clone(), torch.zeros_like(clean), step_size or EPS / steps
        for step in range(steps):
            gradient = estimate(adversarial + nesterov * alpha * momentum * velocity, label, index, step)
            velocity = momentum * velocity + gradient / gradient.abs().mean()
            adversarial = adversarial + alpha * velocity.sign()
            adversarial = torch.min(torch.max(adversarial, clean - EPS), clean + EPS).clamp(0, 1)
        result.append(adversarial)
    return torch.stack(result)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


UNIFORM = [0.1 + i * (0.75 - 0.1) / 4 for i in range(5)]
HALVING = [1 / 2**i for i in range(5)]


@pytest.mark.parametrize(
    ("preset", "scales", "chunk_size", "freeze"),
    [
        (U.USMM, UNIFORM, None, True),
        (U.USMM, UNIFORM, 1, False),
        (U.USMM, UNIFORM, 15, False),
        (U.USMM, UNIFORM, 31, True),
        (U.SIMMM, HALVING, 4, True),
        (U.SIMMM, HALVING, 1000, False),
    ],
)
def test_algorithm_1(model, batch, partner_indices, preset, scales, chunk_size, freeze):
    x, y = batch
    surrogate = U.Classifier(model).frozen() if freeze else model
    actual = preset(steps=STEPS, chunk_size=chunk_size)(surrogate, x, y, generator=create_generator())

    def estimate(adversarial, label, index, step):
        total = 0
        for i in range(5):
            scaled = scales[i] * adversarial
            for j in range(3):
                partner = partner_indices[step][index, 5 * j + i]
                assert y[partner] != label
                mask = (1 - 0.5) + 2 * 0.5 * x[partner]
                total = total + compute_loss_gradient(model, (mask * scaled).clamp(0, 1), label)
        return total

    assert_equal(actual, run_reference_loop(x, y, estimate))


def test_admix_shares_three_partners_among_its_scales(model, batch, partner_indices):
    x, y = batch
    actual = U.Admix(steps=STEPS, chunk_size=4)(model, x, y, generator=create_generator())

    def estimate(adversarial, label, index, step):
        partners = x[partner_indices[step][index, :3]]
        copies = [lambda z, p=p, s=s: (z + 0.2 * p) * s for p in partners for s in HALVING]
        return sum(compute_loss_gradient(model, adversarial, label, copy) for copy in copies)

    assert_equal(actual, run_reference_loop(x, y, estimate))


@pytest.mark.parametrize(
    ("attack", "scales", "at_copy"),
    [
        (U.USM(steps=STEPS), UNIFORM, True),
        (U.USM(steps=STEPS, at_copy=False), UNIFORM, False),
        (U.USM(steps=STEPS, scales=1), [0.75], True),
        (U.USMM(steps=STEPS, mix_range=0), UNIFORM, True),
        (U.SIM(steps=STEPS), HALVING, False),
        (U.SIM(steps=STEPS, scale_range=(0.2, 0.8)), [0.2 + 0.6 * s for s in HALVING], False),
        (U.Attack(steps=STEPS, transform=U.UniformScale()), UNIFORM, False),
        (U.MIFGSM(steps=STEPS, transform=U.AtCopy(U.UniformScale())), UNIFORM, True),
        (U.MIFGSM(steps=STEPS), [1], False),
    ],
)
def test_scale_methods(model, batch, attack, scales, at_copy):
    def estimate(z, label, *_):
        if at_copy:
            return sum(compute_loss_gradient(model, s * z, label) for s in scales)
        return sum(compute_loss_gradient(model, z, label, lambda z, s=s: s * z) for s in scales)

    assert_equal(attack(model, *batch), run_reference_loop(*batch, estimate))


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (U.FGSM(), {"steps": 1}),
        (U.BIM(steps=STEPS), {"momentum": 0}),
        (U.MIFGSM(steps=STEPS, momentum=0.6), {"momentum": 0.6}),
        (U.NIFGSM(steps=STEPS, momentum=0.8), {"momentum": 0.8, "nesterov": True}),
    ],
)
def test_step_rules(model, batch, attack, options):
    expected = run_reference_loop(*batch, lambda z, label, *_: compute_loss_gradient(model, z, label), **options)
    assert_equal(attack(model, *batch), expected)


def test_tim(model, batch):
    def estimate(z, label, *_):
        padded = F.pad(compute_loss_gradient(model, z, label), (3, 3, 3, 3))
        offsets = [(i, j) for i in range(7) for j in range(7)]
        return sum(math.exp(-((i - 3) ** 2 + (j - 3) ** 2) / 2) * padded[:, i : i + 8, j : j + 8] for i, j in offsets)

    assert_equal(U.TIM(steps=STEPS)(model, *batch), run_reference_loop(*batch, estimate))


def test_pgd(model, batch):
    x, y = batch
    expected = (x + EPS * (2 * torch.rand(x.shape, generator=create_generator(), dtype=x.dtype) - 1)).clamp(0, 1)
    for _ in range(STEPS):
        gradient = torch.stack([compute_loss_gradient(model, z, label) for z, label in zip(expected, y, strict=True)])
        expected = (x + (expected + 2.5 * EPS / STEPS * gradient.sign() - x).clamp(-EPS, EPS)).clamp(0, 1)
    assert_equal(U.PGD(steps=STEPS)(model, x, y, generator=create_generator()), expected)


def test_targeted_l2(model, batch):
    x, y, eps = batch[0] / 2 + 0.25, batch[1], 0.5  # No pixel is clipped.
    actual = U.MIFGSM(steps=STEPS, norm="l2", eps=eps, step_size=0.2, targeted=True)(model, x, y)
    for clean, target, result in zip(x, y, actual, strict=True):
        z, velocity = clean, 0
        for _ in range(STEPS):
            gradient = compute_loss_gradient(model, z, target)
            velocity = velocity + gradient / gradient.abs().mean()
            delta = z - 0.2 * velocity / velocity.norm() - clean
            z = (clean + delta * min(1, eps / delta.norm())).clamp(0, 1)
        assert_equal(result, z)


def test_an_l2_step_has_its_full_length_after_clipping(model, batch):
    x, y = (2 * batch[0] - 0.5).clamp(0, 1), batch[1]
    for clean, label, result in zip(x, y, U.FGSM(norm="l2", eps=2)(model, x, y), strict=True):
        gradient = compute_loss_gradient(model, clean, label)
        length = brentq(lambda t, z=clean, g=gradient: float(((z + t * g).clamp(0, 1) - z).norm()) - 2, 0, 1e9)
        torch.testing.assert_close(result, (clean + length * gradient).clamp(0, 1))


@pytest.mark.parametrize("name", ["fgsm", "mifgsm", "usmm", "strongtransfer", "randomnoise"])
def test_l2_attacks_use_the_whole_budget_on_binary_images(name):
    (x, y), head = create_images(4, (1, 16, 16)), torch.nn.Linear(256, 2)
    result = U.make_attack(name, norm="l2", eps=4)(lambda z: head(z.flatten(1)), x.round(), y % 2)
    assert (result - x.round()).flatten(1).norm(dim=1).tolist() == pytest.approx([4] * 4, rel=0.03)


def test_an_l2_budget_beyond_the_pixel_range_reaches_the_corner(model, batch):
    assert_equal(U.FGSM(norm="l2", eps=1000)(model, *batch), (U.FGSM()(model, *batch) > batch[0]).double())


@pytest.mark.parametrize("name", ["FGSM", "MIFGSM"])
def test_equals_torchattack(model, batch, name, torchattack):
    expected = getattr(torchattack, name)(model, device=torch.device("cpu"), eps=EPS)(*batch)
    assert_equal(getattr(U, name)()(model, *batch), expected)


def test_an_ensemble_attacks_the_mean_of_logits(batch):
    a, b = build_float64_network(1), build_float64_network(2)
    expected = run_reference_loop(
        *batch, lambda z, label, *_: compute_loss_gradient(lambda v: (a(v) + b(v)) / 2, z, label)
    )
    assert_equal(U.MIFGSM(steps=STEPS)(U.Ensemble(a, b).frozen(), *batch), expected)


def test_noise_uses_the_whole_budget_without_the_model():
    x = torch.full((4, 3, 32, 32), 0.5)
    delta = U.RandomNoise()(lambda _: pytest.fail("called"), x, torch.arange(4)) - x
    torch.testing.assert_close(delta.abs(), torch.full_like(x, EPS))
    assert abs(delta.sign().mean()) < 0.03
