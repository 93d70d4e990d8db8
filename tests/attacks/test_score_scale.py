"""An attack's strength does not depend on the scale or the squashing of the surrogate's scores."""

import pytest
import torch
import torch.nn.functional as F

from tests.attacks.surrogates import build_float64_network
from tests.attacks.test_formulas import STEPS, assert_equal, run_reference_loop
from tests.attacks.test_parts import compute_gradient
from tests.support import Lambda, create_generator, create_images, create_network
from usmm_lightning import FGSM, MIFGSM, SIM, Ensemble, make_attack
from usmm_lightning.attacks import AdaptiveLoss, LossInputs
from usmm_lightning.attacks.graph import has_cosine_head

CLASS_COUNT = 40
PROTOTYPES, NOISE = 0.06 * torch.randn(2, CLASS_COUNT, 3, 8, 8, generator=create_generator())
PROTOTYPES = (PROTOTYPES + PROTOTYPES.flip(3)) / 2**0.5  # StrongTransfer mirrors its copies.
IMAGES, LABELS = 0.5 + PROTOTYPES + NOISE, torch.arange(CLASS_COUNT)
HEADS = {
    "cosine": lambda z: z,
    "times 10": lambda z: z * 10,
    "tiny": lambda z: z / 100,
    "huge": lambda z: z * 1e4,
    "shifted": lambda z: z + 100,
    "tanh": lambda z: (10 * z - 2).tanh(),
    "sigmoid": lambda z: (40 * z).sigmoid(),
    "masked": lambda z: F.pad(z, (0, 1), value=-torch.inf),
}


def compute_cosines(x):
    return F.normalize(x.flatten(1) - 0.5) @ F.normalize(PROTOTYPES.flatten(1)).T


def measure_accuracy(attack, model):
    examples = attack(model, IMAGES, LABELS, generator=create_generator())
    return float((compute_cosines(examples).argmax(1) == LABELS).float().mean())


@pytest.mark.parametrize("name", ["mifgsm", "pgd", "sim", "vmifgsm", "strongtransfer"])
def test_every_head_is_attacked_as_strongly_as_logits(name):
    options = {
        "strongtransfer": {"degrees": 0, "zoom": 0},
        "sim": {"scale_range": (0.8, 1)},
        "vmifgsm": {"samples": 2},
    }.get(name, {})
    attack, plain = make_attack(name, **options), make_attack(name, **options, loss="cross_entropy")
    expected = measure_accuracy(plain, lambda x: 60 * compute_cosines(x))
    for head_name, head in HEADS.items():
        assert measure_accuracy(attack, lambda x, head=head: head(compute_cosines(x))) <= expected + 0.1, head_name
    assert measure_accuracy(plain, compute_cosines) > expected + 0.1


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_scores_of_unusual_scale_get_the_margin(scale, direction):
    model, (x, y) = create_network().double(), create_images(3, dtype=torch.float64)

    def compute_margin(z, label):
        scores = model(z[None])[0]
        return direction * (max(score for index, score in enumerate(scores) if index != label) - scores[label])

    def estimate(z, label, *_):
        return compute_gradient(lambda v: compute_margin(v, label) + compute_margin(v / 2, label), z)

    actual = SIM(steps=STEPS, scales=2, targeted=direction < 0)(lambda z: scale * model(z), x, y)
    assert_equal(actual, run_reference_loop(x, y, estimate))


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (lambda z, weight: 16 * F.linear(F.normalize(z), F.normalize(weight)), True),
        (lambda z, weight: F.cosine_similarity(z[:, None], weight, 2) / 0.07, True),
        (lambda z, weight: z @ weight.T / z.norm(dim=1, keepdim=True), True),
        (lambda z, weight: F.linear(z, F.normalize(weight)), False),
        (lambda z, weight: F.linear(F.layer_norm(z, (5,)), weight), False),
        (lambda z, weight: F.linear(F.linear(F.normalize(z), weight), weight), False),
    ],
)
def test_a_cosine_head_is_recognised(head, expected):
    features, weight = torch.rand(2, 5, requires_grad=True).relu(), torch.rand(5, 5, requires_grad=True)
    assert has_cosine_head(head(features, weight)) == expected


def test_each_row_selects_its_own_loss():
    logits, labels = torch.tensor([[4.0, 1, 0], [0.4, 0.1, 0], [400, 100, 0]]), torch.zeros(3, dtype=torch.long)
    expected = torch.tensor([F.cross_entropy(logits[0], labels[0]), -0.3, -300])
    torch.testing.assert_close(AdaptiveLoss().compute(LossInputs(logits, labels, labels), None), expected)


@pytest.mark.parametrize("squash", [torch.tanh, torch.sigmoid, F.hardtanh, lambda z: 3 * z.clamp(0, 1) + 1])
def test_a_saturated_binary_head_is_attacked_like_its_logits(squash):
    model, batch = create_network(classes=2), create_images(classes=2)
    assert torch.equal(FGSM()(lambda x: squash(1e4 * model(x)), *batch), FGSM()(model, *batch))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("class_count", [2, 4])
def test_each_member_of_an_ensemble_counts_whatever_its_scale(scale, class_count):
    """Each member reads half of the image, so the L1 norms of the halves are the members' shares."""
    network, (x, y) = create_network(classes=class_count), create_images(classes=class_count)
    top = Lambda(lambda z: network(z[:, :, :4]))
    bottom = Lambda(lambda z: scale * network(z[:, :, 4:]))
    x = x / 2 + 0.25
    delta = (FGSM(norm="l2", eps=0.1)(Ensemble(top, bottom, weights=[3, 1]), x, y) - x).abs()
    torch.testing.assert_close(delta[:, :, :4].sum((1, 2, 3)), 3 * delta[:, :, 4:].sum((1, 2, 3)))


def test_a_member_of_zero_weight_has_no_effect():
    first, second, batch = build_float64_network(1), build_float64_network(2), create_images(dtype=torch.float64)
    assert_equal(MIFGSM()(Ensemble(first, second, weights=[1, 0]), *batch), MIFGSM()(first, *batch))
