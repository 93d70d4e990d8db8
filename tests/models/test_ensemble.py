"""Ensembles: weights, reductions, preprocessing and identity."""

import pytest
import torch

from tests.attacks.surrogates import build_hybrid_network
from tests.attacks.test_formulas import STEPS, assert_equal, compute_loss_gradient, run_reference_loop
from tests.support import MEAN, STD, create_images, create_network, normalise
from usmm_lightning.attacks import FGSM, MIFGSM, PRESETS, make_attack
from usmm_lightning.models import Classifier, Ensemble


@pytest.fixture
def members():
    return create_network(1).double(), create_network(2).double()


def test_weights_apply_to_logits(members):
    (a, b), x = members, create_images(dtype=torch.float64)[0]
    assert_equal(Ensemble(a, b, weights=[3, 1]).frozen()(x), 0.75 * a(x) + 0.25 * b(x))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_gradient_reduction_is_the_weighted_mean_of_normalised_gradients(members, is_frozen):
    batch, ensemble = create_images(3, dtype=torch.float64), Ensemble(*members, weights=[3, 1], reduction="gradients")

    def estimate(z, label, *_):
        first, second = (compute_loss_gradient(member, z, label) for member in members)
        return 0.75 * first / first.abs().mean() + 0.25 * second / second.abs().mean()

    attack = MIFGSM(steps=STEPS, chunk_size=2, loss="cross_entropy")
    actual = attack(ensemble.frozen() if is_frozen else ensemble, *batch)
    assert_equal(actual, run_reference_loop(*batch, estimate))


@pytest.mark.parametrize("reduction", ["logits", "gradients"])
@pytest.mark.parametrize("name", ["fia", "sgm", "tgr", "fpr", "cfm"])
def test_presets_that_use_layers_reach_every_member(name, reduction):
    attack = make_attack(name, steps=2, **({"samples": 2} if hasattr(PRESETS[name], "samples") else {}))
    ensembles = [Ensemble(map(build_hybrid_network, seeds), reduction=reduction) for seeds in ((0, 1), (0, 2), (3, 1))]
    first, *others = (attack(ensemble, *create_images()) for ensemble in ensembles)
    assert not any(torch.equal(first, other) for other in others)


def test_separately_attacked_members_must_have_the_same_classes():
    with pytest.raises(ValueError, match=r"\[4, 5\] classes"):
        FGSM()(Ensemble(create_network(), create_network(classes=5), reduction="gradients"), *create_images())


def test_default_preprocessing_applies_to_bare_members_only():
    x, (a, b, c) = create_images()[0], map(create_network, range(3))
    ensemble = Ensemble(a, Classifier(b), Ensemble(c), weights=[1, 1, 2]).with_default_preprocessing(MEAN, STD)
    torch.testing.assert_close(ensemble(x), (a(normalise(x)) + b(x) + 2 * c(normalise(x))) / 4)


def test_identity_covers_weights_and_reduction(members, monkeypatch):
    variants = [{}, {"weights": [1, 2]}, {"reduction": "gradients"}, {"weights": [2, 2]}]
    identities = [Ensemble(*members, **options).compute_identity() for options in variants]
    assert len(set(identities)) == 3
    assert identities[0] == identities[3]
    monkeypatch.setattr(Classifier, "compute_identity", lambda self: None)
    assert Ensemble(*members).compute_identity() is None


@pytest.mark.parametrize(
    "options", [{"weights": [1]}, {"weights": [2, -1]}, {"weights": [0, 0]}, {"reduction": "losses"}]
)
def test_invalid_arguments_are_named(members, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Ensemble(*members, **options)
