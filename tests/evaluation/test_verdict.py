"""A broken audit is inconclusive, and a sound one is not. Linear models have a known true robustness."""

import random

import pytest
import torch
from torch import nn

from tests.support import Lambda, create_data_loader, create_generator, evaluate_model, get_check
from usmm_lightning import MIFGSM, Classifier, GaussianSmoothing, RandomNoise, transfer_report

PATTERNS = torch.randn(4, 3, 8, 8, generator=create_generator(1000)).sign()


def create_matcher(patterns=PATTERNS, error=0.0, seed=0, prior=0.0):
    """Scores each class by its pattern, with Gaussian ``error`` in the weights and a ``prior`` for class 0."""
    layer = nn.Linear(192, len(patterns))
    layer.weight.data = (patterns + error * torch.randn(patterns.shape, generator=create_generator(seed))).flatten(1)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    layer.bias.data[0] += prior
    return nn.Sequential(nn.Flatten(), layer).eval()


def create_pattern_images(y, contrast=0.02, noise=0.02, seed=0):
    """A matcher withstands any attack well below ``contrast``, and none well above it."""
    return 0.5 + contrast * PATTERNS[y] + noise * torch.randn(
        len(y), 3, 8, 8, generator=create_generator(2000 + seed)
    ), y


def run_audit(images=None, surrogate=None, victim=None, attack="fgsm", **options):
    return transfer_report(
        create_data_loader(*images or create_pattern_images(torch.arange(64) % 4), batch_size=128),
        surrogates=surrogate or create_matcher(error=0.3),
        victims={"victim": victim or create_matcher()},
        attack=attack,
        **options,
    )


def get_critical_failures(report):
    return {check.name for check in report.checks if check.is_critical and not check.passed}


def test_sound_audits_are_conclusive_over_seeds():
    inconclusive_seeds = []
    for seed in range(50):
        draws = random.Random(seed)
        weights = torch.tensor([draws.choice([1.0, 10.0]), 1, 1, 1])
        y = torch.multinomial(weights, draws.choice([64, 128]), True, generator=create_generator(seed))
        images = create_pattern_images(y, draws.choice([0.02, 0.1]), draws.choice([0.02, 0.1]), seed)
        surrogate = create_matcher(error=draws.choice([0.3, 1.0]), seed=seed)
        report = run_audit((images[0].clamp(0, 1), y), surrogate, eps=draws.choice([2, 8, 16]) / 255, seed=seed)
        if not report.is_conclusive:
            inconclusive_seeds.append(seed)
    assert not inconclusive_seeds


@pytest.mark.parametrize("before", [nn.Identity(), Lambda(torch.Tensor.detach)])
def test_victim_that_nothing_fools_is_conclusive(before):
    images = create_pattern_images(torch.arange(64) % 4, contrast=0.2)
    report = run_audit(images, victim=nn.Sequential(before, create_matcher()))
    assert (report.headlines[0].robust_accuracy, report.is_conclusive) == (1, True)


def test_robust_victim_is_conclusive_under_white_box_and_external_attacks():
    images = create_pattern_images(torch.arange(64) % 4, contrast=0.2)
    assert run_audit(images, create_matcher()).is_conclusive
    assert run_audit(images, attack=lambda model, x, y: MIFGSM()(model, x, y)).is_conclusive


@pytest.mark.parametrize("image_count", [16, 400])
@pytest.mark.parametrize(
    "options",
    [
        {"surrogate": create_matcher(0 * PATTERNS, error=1, prior=100)},
        {"attack": RandomNoise()},
        {"attack": lambda model, x, y: x, "eps": "16/255"},
        {"attack": MIFGSM(step_size=1e-5)},
    ],
    ids=["untrained surrogate", "noise", "identity", "tiny steps"],
)
def test_broken_audit_of_a_fragile_victim_is_inconclusive(options, image_count):
    images = create_pattern_images(torch.arange(image_count) % 4)
    assert run_audit(images).headlines[0].robust_accuracy == 0
    assert "beats_noise" in get_critical_failures(run_audit(images, **options))


def test_accurate_surrogate_that_does_not_transfer_is_inconclusive():
    is_left = torch.arange(8) < 4
    report = run_audit(surrogate=create_matcher(PATTERNS * is_left), victim=create_matcher(PATTERNS * ~is_left))
    assert get_critical_failures(report) == {"beats_noise"}


def test_white_box_audit_through_a_misleading_gradient_is_inconclusive():
    decoy = create_matcher(0 * PATTERNS, error=1)

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.decoy = create_matcher(), decoy

        def forward(self, x):
            return (self.network(x) - self.decoy(x)).detach() + self.decoy(x)

    assert get_critical_failures(run_audit(surrogate=Masked(), victim=Masked())) == {"beats_noise"}


def test_one_sound_surrogate_is_enough():
    report = run_audit(surrogate=[create_matcher(0 * PATTERNS, error=1), create_matcher(error=0.3)])
    assert (report.headlines[0].robust_accuracy, report.is_conclusive) == (0, True)


def test_callback_logs_and_warns_of_an_inconclusive_figure():
    data = create_data_loader(*create_pattern_images(torch.arange(64) % 4), batch_size=64)
    with pytest.warns(UserWarning, match="val_usmm_robust_acc is inconclusive.*random noise"):
        values, _ = evaluate_model(create_matcher(), data, surrogates=[create_matcher(0 * PATTERNS, error=1)])
    assert values["val_usmm_is_conclusive"] == 0
    assert evaluate_model(create_matcher(), data)[0]["val_usmm_is_conclusive"] == 1


@pytest.mark.parametrize("y", [(torch.arange(50) % 8 == 0).long(), torch.arange(50) % 4], ids=["rare", "balanced"])
def test_surrogate_with_a_strong_prior_is_attacked_on_the_true_labels(y):
    patterns = PATTERNS[: int(y.max()) + 1]
    report = run_audit(create_pattern_images(y), create_matcher(patterns, 0.1, prior=8), create_matcher(patterns))
    assert set(report.to_frame("class").robust_acc) == {0}
    assert "mean over classes" in get_check(report, "surrogate_accuracy").message


def test_victim_that_predicts_the_majority_fails_a_check():
    images, surrogate = create_pattern_images((torch.arange(100) % 20 == 0).long()), create_matcher(PATTERNS[:2], 0.3)
    report = run_audit(images, surrogate, create_matcher(PATTERNS[:2], prior=100))
    assert (report.headlines[0].robust_accuracy, report.headlines[0].mean_class_accuracy) == (0.95, 0.5)
    assert get_critical_failures(report) == {"class_balance"}
    assert run_audit(images, surrogate, create_matcher(PATTERNS[:2])).is_conclusive


def test_max_images_names_the_classes_that_it_leaves_out():
    y = (torch.arange(400) % 3).index_fill(0, torch.tensor(201), 3)
    assert "left out every image of the classes 3." in str(run_audit(create_pattern_images(y), max_images=20))
    assert "left out" not in str(run_audit(create_pattern_images(y[:200]), max_images=20))


def test_image_that_is_wrong_when_clean_counts_without_a_valid_example():
    x, y = create_pattern_images(torch.arange(64) % 4)
    x[:16, 0, 0, 0], y[:16] = 0, (y[:16] + 1) % 4
    surrogate = nn.Sequential(Lambda(lambda x: x + 0 * x[:, :1, :1, :1].sqrt()), create_matcher(error=0.3))
    report = run_audit((x, y), surrogate, eps="1/255")
    assert (report.headlines[0].counts.n, report.headlines[0].robust_accuracy) == (64, 0.75)
    assert report.is_conclusive


def test_headline_that_omits_many_images_is_inconclusive():
    x, y = create_pattern_images(torch.arange(64) % 4)
    x[:16, 0, 0, 0] = 0
    surrogate = nn.Sequential(Lambda(lambda x: x + 0 * x[:, :1, :1, :1].sqrt()), create_matcher(error=0.3))
    assert get_critical_failures(run_audit((x, y), surrogate)) == {"valid_examples"}


@pytest.mark.parametrize(
    "defend",
    [
        lambda net: Classifier(net, defense=GaussianSmoothing(0.6)),
        lambda net: nn.Sequential(GaussianSmoothing(0.6), net),
    ],
    ids=["declared", "inside the module"],
)
def test_victim_without_its_defense_is_not_white_box(defend):
    surrogates = {"bare": create_matcher(), "defended": defend(create_matcher())}
    assert list(run_audit(surrogate=surrogates, victim=defend(create_matcher())).to_frame().white_box) == [False, True]


@pytest.mark.parametrize(
    ("attack", "expected"),
    [([MIFGSM(targeted=True, steps=1), "randomnoise"], True), ([MIFGSM(targeted=True, steps=1), "fgsm"], False)],
)
def test_headline_is_targeted_if_every_attack_is(attack, expected):
    assert run_audit(attack=attack).headlines[0].targeted == expected


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_budget_that_rounding_erases_is_rejected(norm):
    with pytest.raises(ValueError, match="rounding mifgsm's examples to 8 bits would erase them"):
        run_audit(attack=MIFGSM(eps=0.003, norm=norm), as_8_bit=True)


def test_cells_with_similar_names_have_distinct_logged_keys():
    surrogates = {"a/b": create_matcher(error=0.3), "a-b": create_matcher(0 * PATTERNS, error=1)}
    data = create_data_loader(*create_pattern_images(torch.arange(16) % 4), batch_size=16)
    values, report = evaluate_model(create_matcher(), data, surrogates=surrogates)
    logged = [values[f"val_usmm_fgsm_a-b{suffix}_live_robust_acc"] for suffix in ("", "_2")]
    assert logged == list(report.to_frame().robust_acc)
    assert logged[0] < logged[1]


@pytest.mark.parametrize(
    "options",
    [
        {"attack": MIFGSM(step_size=1e-5)},
        {"attack": MIFGSM(loss=lambda logits, y: logits.gather(1, y[:, None])[:, 0])},
        {"images": create_pattern_images(torch.arange(64) % 4)[:1], "surrogate": create_matcher(0 * PATTERNS, 1)},
    ],
    ids=["tiny steps", "reversed loss", "untrained surrogate without labels"],
)
def test_broken_audit_of_a_victim_without_a_gradient_is_inconclusive(options):
    victim = create_matcher()
    assert get_critical_failures(run_audit(victim=lambda x: victim(x).argmax(1), **options)) == {"beats_noise"}


def test_each_norm_has_its_own_control():
    assert not run_audit(attack=["fgsm", RandomNoise(norm="l2", eps=1.0)]).is_conclusive
    assert run_audit(attack=["fgsm", MIFGSM(norm="l2", eps=1.0)]).is_conclusive
