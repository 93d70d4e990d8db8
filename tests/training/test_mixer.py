"""Adversarial training, and evaluation that does not change training."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.callback.test_evaluation import Stream
from tests.support import (
    EPS,
    QUICK_ATTACK,
    Module,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    create_trainer,
    have_equal_weights,
    train_network,
)
from usmm_lightning import MIFGSM, USMM, USMMCallback


def measure_changes(module, x):
    """The largest change to each image that training saw, by epoch."""
    return (torch.cat([batch[0] for batch in module.seen]).view(-1, *x.shape) - x).abs().flatten(2).amax(2)


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 2, "val_check_interval": 3}, {"precision": "bf16-mixed"}]
)
def test_measuring_leaves_training_bit_identical(options):
    def add_noise(model, x, y):
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        return (x.detach() + torch.rand_like(x) * EPS).clamp(0, 1)

    def collate_with_jitter(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x * torch.rand(()), y

    def fit_module(*callbacks):
        torch.manual_seed(5)
        module, data = (
            Module(create_network(dropout=0.3)),
            create_data_loader(*create_learnable_images(16), shuffle=True, collate_fn=collate_with_jitter),
        )
        create_trainer(*callbacks, max_epochs=2, num_sanity_val_steps=2, **options).fit(module, data, data)
        return module

    assert have_equal_weights(
        fit_module(),
        fit_module(
            USMMCallback(
                attack=[QUICK_ATTACK, add_noise],
                surrogates=["live", create_network(1)],
                victims=[create_network(2).train()],
            )
        ),
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_resumed_run_equals_the_uninterrupted_one(batch_size):
    def fit_module(epochs, checkpoint=None):
        callback = USMMCallback(
            attack=QUICK_ATTACK,
            surrogates=["live", create_network(1), create_network(2)],
            train_fraction=0.5,
            warmup_epochs=2.5,
        )
        module, run = Module(), create_trainer(callback, max_epochs=epochs, accumulate_grad_batches=2)
        run.fit(
            module,
            create_data_loader(*create_learnable_images(20), batch_size=batch_size),
            create_data_loader(),
            ckpt_path=checkpoint,
        )
        run.save_checkpoint("last.ckpt")
        return module, callback.report

    uninterrupted, uninterrupted_report = fit_module(3)
    fit_module(1)
    resumed, resumed_report = fit_module(3, "last.ckpt")
    assert have_equal_weights(uninterrupted, resumed)
    assert uninterrupted_report == resumed_report


def test_the_fraction_is_attacked_with_the_validation_budget(device):
    module, (x, y) = Module(), create_images(16)
    callback = USMMCallback(attack=USMM(eps=4 / 255), train_fraction=0.25)
    create_trainer(callback, max_epochs=2, accelerator=device.type).fit(module, create_data_loader(x, y, batch_size=8))
    sizes = measure_changes(module, x.to(device)).view(4, 8)
    assert (sizes > 0).sum(1).tolist() == [2] * 4
    assert sizes[sizes > 0].tolist() == pytest.approx([4 / 255] * 8, abs=1e-6)
    assert not torch.equal(sizes[:2] > 0, sizes[2:] > 0)


def test_batches_of_one_are_attacked_with_the_fraction_as_probability():
    module, (x, y) = Module(), create_learnable_images(80)
    create_trainer(USMMCallback(attack=QUICK_ATTACK, train_attack=QUICK_ATTACK, train_fraction=0.25)).fit(
        module, create_data_loader(x, y, batch_size=1)
    )
    assert 10 <= (measure_changes(module, x) > 0).sum() <= 30


def test_a_sorted_stream_is_attacked_from_its_second_class_on():
    module, (x, y) = Module(), create_learnable_images(16)
    with pytest.warns(UserWarning, match="left clean"):
        create_trainer(USMMCallback(train_attack=QUICK_ATTACK, train_fraction=1.0)).fit(
            module, DataLoader(Stream(x, y), 2)
        )
    assert (measure_changes(module, x)[0] > 0).tolist() == [False] * 4 + [True] * 12
    with pytest.raises(ValueError, match="second class"):
        create_trainer(USMMCallback(train_attack=QUICK_ATTACK, train_fraction=1.0)).fit(
            Module(), create_data_loader(*create_images(classes=1))
        )


@pytest.mark.parametrize("warmup", ["eps", "fraction"])
def test_warm_up(warmup):
    module, (x, y) = Module(), create_images(8)
    callback = USMMCallback(train_attack=MIFGSM(steps=1), train_fraction=1.0, warmup_epochs=2, warmup=warmup)
    create_trainer(callback, max_epochs=3).fit(module, create_data_loader(x, y))
    sizes = measure_changes(module, x).view(6, 4) / EPS
    ramp = sizes.amax(1) if warmup == "eps" else (sizes > 0).float().mean(1)
    assert ramp.tolist() == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1], abs=1e-4)


def test_every_pair_of_attack_and_surrogate_is_used():
    attacks = [RecordingAttack(), RecordingAttack()]
    callback = USMMCallback(train_attack=attacks, surrogates=[create_network(1), create_network(2)], train_fraction=0.5)
    create_trainer(callback, max_epochs=2).fit(Module(), create_data_loader())
    assert [len({id(model) for model, *_ in attack.calls}) for attack in attacks] == [2, 2]


def test_training_hardens_the_module():
    def measure_robust_accuracy(fraction):
        callback = USMMCallback(attack=MIFGSM(eps=20 / 255), surrogates=[train_network(1)], train_fraction=fraction)
        run = create_trainer(callback, max_epochs=6, check_val_every_n_epoch=6)
        run.fit(
            Module(train_network()),
            create_data_loader(*create_learnable_images(256), batch_size=32, shuffle=True),
            create_data_loader(*create_learnable_images(200, 9), batch_size=200),
        )
        return run.callback_metrics["val_usmm_robust_acc"]

    assert measure_robust_accuracy(0.5) > measure_robust_accuracy(0) + 0.1


def test_checkpoints_hold_no_surrogate_and_record_which_were_seen():
    surrogates = {"seen": create_network(1), "unseen": create_network(2)}
    callback = USMMCallback(
        attack="fgsm", surrogates=surrogates, train_surrogates=[create_network(1)], train_fraction=0.5
    )
    create_trainer(callback, ModelCheckpoint(".", "last"), enable_checkpointing=True).fit(
        Module(), create_data_loader(), create_data_loader()
    )
    assert list(callback.report.to_frame().seen_in_training) == [True, False]

    later = USMMCallback(attack="fgsm", surrogates=surrogates)
    create_trainer(later).validate(Module(), create_data_loader(), ckpt_path="last.ckpt", verbose=False)
    assert "seen (seen)" in str(later.report)
    code = "import sys, torch; sys.modules['usmm_lightning'] = None; print(*torch.load('last.ckpt')['state_dict'])"
    keys = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert keys == list(Module().state_dict())


def test_the_wrapper_is_removed_after_an_error():
    class FailingModule(Module):
        def training_step(self, batch):
            raise InterruptedError

    run = create_trainer(USMMCallback(train_fraction=0.5), USMMCallback(train_fraction=0.5, name="other"))
    with pytest.raises(InterruptedError):
        run.fit(FailingModule(), create_data_loader())
    assert "training_step" not in vars(run.strategy)


@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", 0.9, float("inf")), ("l2", 2.0, 2)])
def test_default_attacks_take_two_passes_within_any_budget(norm, eps, order):
    module, (x, y) = Module(), create_images(12)
    callback = USMMCallback(attack=MIFGSM(eps=eps, norm=norm), train_fraction=1.0)
    create_trainer(callback).fit(module, create_data_loader(x, y))
    norms = (torch.cat([batch[0] for batch in module.seen]) - x).flatten(1).norm(order, 1)
    assert {attack.passes for attack in callback.train_attacks.values()} == {2}
    assert eps / 2 < norms.min() <= norms.max() < eps + 1e-5


@pytest.mark.parametrize(
    ("options", "expected_passes"),
    [
        ({"train_surrogates": "auto"}, 1),
        ({"surrogates": ["auto"]}, 1),
        ({"train_surrogates": ["auto", "live"]}, 2),
        ({"surrogates": "auto", "train_surrogates": "live"}, 2),
    ],
)
def test_only_the_automatic_pool_gets_one_pass_attacks(options, expected_passes):
    attacks = USMMCallback(eps="4/255", train_fraction=0.5, **options).train_attacks.values()
    assert {(attack.passes, attack.eps) for attack in attacks} == {(expected_passes, 4 / 255)}
