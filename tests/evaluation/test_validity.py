"""An attack that failed never counts as robustness."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import (
    EPS,
    Lambda,
    RecordingAttack,
    create_data_loader,
    create_self_labelled_images,
    create_separating_network,
    evaluate_model,
    get_check,
)
from usmm_lightning import FGSM, MIFGSM, PGD, Classifier, USMMCallback, transfer_report


def create_rounding_net():
    return nn.Sequential(Lambda(lambda x: (x * 255).round() / 255), create_separating_network())


def run_external_fgsm(model, x, y):
    loss = nn.functional.cross_entropy(model(x.requires_grad_()), y)
    return (x + EPS * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1).detach()


@pytest.mark.parametrize("attack", ["pgd", ["mifgsm", "randomnoise"], run_external_fgsm])
def test_zero_gradient_gives_no_figure(attack):
    values, report = evaluate_model(
        create_rounding_net(), create_data_loader(*create_self_labelled_images(16)), attack=attack
    )
    assert math.isnan(values["val_usmm_robust_acc"])
    assert math.isnan(report.to_frame().robust_acc[0])
    assert math.isnan(report.headlines[0].robust_accuracy)
    assert (values["val_usmm_clean_acc"], values["val_usmm_n"]) == (1, 16)
    assert "gradient" in str(report)


def test_failed_surrogate_does_not_change_the_headline():
    data, surrogate = create_data_loader(*create_self_labelled_images(), batch_size=32), create_separating_network()
    alone, together = (
        evaluate_model(create_separating_network(), data, surrogates=surrogates, eps=0.01)[0]["val_usmm_robust_acc"]
        for surrogates in ([surrogate], [create_rounding_net(), surrogate])
    )
    assert 0 < alone == together < 1


def test_images_with_a_nan_gradient_are_left_out():
    x, y = create_self_labelled_images()
    x[:, 0, 0, 0] = torch.arange(64) % 2 / 2
    y = create_separating_network()(x).argmax(1)
    surrogate = nn.Sequential(Lambda(lambda x: x + 0 * x[:, :1, :1, :1].sqrt()), create_separating_network())
    values, report = evaluate_model(
        create_separating_network(), create_data_loader(x, y), surrogates=[surrogate], eps=0.01
    )
    expected, _ = evaluate_model(
        create_separating_network(),
        create_data_loader(x[1::2], y[1::2]),
        surrogates=[create_separating_network()],
        eps=0.01,
    )
    assert values["val_usmm_robust_acc"] == expected["val_usmm_robust_acc"]
    assert report.to_frame(level="image").adversarial_prediction.isna().tolist() == [True, False] * 32
    assert "32 of 64" in get_check(report, "gradients").message


@pytest.mark.parametrize("order", [[1, 2, 3, 0], [1, 0, 2, 3]])
def test_surrogate_with_permuted_classes_is_as_strong_as_an_aligned_one(order):
    data = create_data_loader(*create_self_labelled_images(200), batch_size=100)
    (aligned, plain_report), (permuted, report) = (
        evaluate_model(
            create_separating_network(),
            data,
            surrogates=[Classifier(create_separating_network(), classes=classes)],
            eps=0.02,
        )
        for classes in ([0, 1, 2, 3], order)
    )
    assert permuted["val_usmm_robust_acc"] == pytest.approx(aligned["val_usmm_robust_acc"], abs=0.02)
    assert "own predictions" in str(report)
    assert [get_check(r, "surrogate_accuracy").passed for r in (plain_report, report)] == [True, False]


def test_targets_equal_to_the_labels():
    x, y = create_self_labelled_images(16)
    options = {"attack": MIFGSM(targeted=True), "target_key": 2}
    with pytest.raises(ValueError, match="targets equal the labels"):
        evaluate_model(create_separating_network(), create_data_loader(x, y, y), **options)
    targets = torch.where(torch.arange(16) < 4, y, (y + 1) % 4)
    assert (
        evaluate_model(create_separating_network(), create_data_loader(x, y, targets), **options)[1]
        .headlines[0]
        .counts.n
        == 12
    )


def test_targeted_callable_reports_its_target_rate():
    class Targeted:
        targeted = True

        def __call__(self, model, x, y):
            return MIFGSM(targeted=True, eps=0.3)(model, x, y)

    assert (
        evaluate_model(
            create_separating_network(), create_data_loader(*create_self_labelled_images(8)), attack=Targeted()
        )[1]
        .to_frame()
        .target_rate[0]
        == 1
    )


@pytest.mark.parametrize("attack", [["mifgsm", PGD()], {"a": "fgsm", "b": RecordingAttack()}])
def test_conflicting_eps_is_rejected_with_both_values(attack):
    with pytest.raises(ValueError, match=r"eps=0\.0156863.*eps=0\.0627"):
        USMMCallback(eps="4/255", attack=attack)


@pytest.mark.parametrize("surrogates", ["live", [create_separating_network()]])
def test_example_outside_the_budget_is_rejected(surrogates):
    with pytest.raises(ValueError, match=r"16/255, over eps=Linf 8/255"):
        evaluate_model(
            create_separating_network(),
            create_data_loader(*create_self_labelled_images(8)),
            attack=run_external_fgsm,
            eps="8/255",
            surrogates=surrogates,
        )


def test_worst_case_includes_the_clean_image():
    def correct_the_prediction(model, x, y):
        return MIFGSM(targeted=True, eps=0.3)(model, x, y)

    x, y = create_self_labelled_images(8)
    values, report = evaluate_model(
        create_separating_network(), create_data_loader(x, (y + 1) % 4), attack=correct_the_prediction
    )
    assert (values["val_usmm_robust_acc"], report.to_frame().success_rate[0]) == (0, 0)


def test_each_budget_has_its_own_worst_case_and_best_attack():
    def run(*levels):
        attacks = {f"{kind.__name__}{level}": kind(eps=level / 255) for level in levels for kind in (FGSM, MIFGSM)}
        victim, data = create_separating_network(), create_data_loader(*create_self_labelled_images(), batch_size=64)
        victim[0].weight.data += 0.01
        return transfer_report(data, surrogates=[create_separating_network()], victims={"v": victim}, attack=attacks)

    report = run(2, 8)
    assert [h.counts for h in report.headlines] == [run(8).headlines[0].counts, run(2).headlines[0].counts]
    assert report.headlines[0].robust_accuracy < report.headlines[1].robust_accuracy
    report.save("report.md")
    lines = Path("report.md").read_text().splitlines()
    assert sum("worst case, Linf" in line for line in lines) == 2
    assert any("GSM2" in line and "**" in line for line in lines)


def test_nan_logits_without_labels_are_not_robust():
    victim = nn.Sequential(create_separating_network(), Lambda(lambda logits: logits * math.nan))
    values, _ = evaluate_model(
        victim, create_data_loader(create_self_labelled_images(8)[0]), surrogates=[create_separating_network()]
    )
    assert values["val_usmm_robust_acc"] == 0
