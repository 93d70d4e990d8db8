"""Each self-check passes on a sound run, and fails on the fault that it names."""

import pytest
import torch
from torch import nn

from tests.support import Lambda, create_data_loader, create_self_labelled_images, create_separating_network, get_check
from usmm_lightning import MIFGSM, Classifier, transfer_report


def create_similar_net():
    model = create_separating_network()
    model[0].weight.data *= 1.01
    return model


def run_audit(victim=None, surrogate=None, image_count=400, attack="mifgsm", eps=0.03):
    return transfer_report(
        create_data_loader(*create_self_labelled_images(image_count), batch_size=200),
        surrogates=[surrogate or create_similar_net()],
        victims=[victim or create_separating_network()],
        attack=attack,
        eps=eps,
    )


def wrap_network(before=lambda x: x, after=lambda logits: logits):
    return nn.Sequential(Lambda(before), create_separating_network(), Lambda(after))


FAULTS = {
    "surrogate_accuracy": lambda: run_audit(surrogate=Classifier(create_similar_net(), classes=[1, 2, 3, 0])),
    "beats_noise": lambda: run_audit(attack=lambda model, x, y: (x + 1e-4).clamp(0, 1)),
    "white_box": lambda: run_audit(victim=wrap_network(before=lambda x: (x * 255).round() / 255)),
    "gradients": lambda: run_audit(surrogate=wrap_network(before=lambda x: (x * 255).round() / 255)),
    "deterministic_victim": lambda: run_audit(victim=wrap_network(before=lambda x: x + 1e-3 * torch.randn_like(x))),
    "logit_outputs": lambda: run_audit(victim=wrap_network(after=lambda logits: logits.softmax(1))),
    "sample_size": lambda: run_audit(image_count=12),
}


def test_sound_audit_passes_every_check():
    report = run_audit()
    assert dict.fromkeys(FAULTS, True).items() <= {check.name: check.passed for check in report.checks}.items()
    assert "All checks passed" in str(report)
    assert report.is_conclusive


@pytest.mark.parametrize("name", FAULTS)
def test_check_fails_on_its_fault(name):
    report = FAULTS[name]()
    assert not get_check(report, name).passed
    assert report.is_conclusive == (name not in ("surrogate_accuracy", "beats_noise", "gradients"))
    assert get_check(report, name).message in str(report).partition("Attack success rate")[0]


def test_victim_without_a_gradient_has_no_white_box_check():
    report = run_audit(victim=wrap_network(before=torch.Tensor.detach))
    assert "white_box" not in {check.name for check in report.checks}
    assert report.headlines[0].counts == run_audit().headlines[0].counts


def test_attack_that_fools_every_image_need_not_beat_noise():
    report = run_audit(image_count=3, attack=lambda model, x, y: MIFGSM(eps=0.3)(model, x, y), eps=0.3)
    assert (report.headlines[0].robust_accuracy, get_check(report, "beats_noise").passed) == (0, True)


def test_victim_with_its_own_generator_is_randomized():
    generator = torch.Generator()
    victim = wrap_network(before=lambda x: x + 0.01 * torch.randn(x.shape, generator=generator))
    assert not get_check(run_audit(victim=victim, image_count=8), "deterministic_victim").passed
