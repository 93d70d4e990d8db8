import pytest
import torch

from tests.support import (
    EPS,
    Module,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    create_trainer,
    run_validation,
    train_network,
)
from usmm_lightning import MIFGSM, USMM, USMMCallback
from usmm_lightning.evaluation.cache import ExampleCache


def count_attacked_images(**options):
    attack = RecordingAttack()
    create_trainer(USMMCallback(attack=attack, **options), max_epochs=3).fit(
        Module(), create_data_loader(), create_data_loader()
    )
    return len(attack.images)


def test_only_frozen_surrogates_examples_are_made_once():
    assert count_attacked_images(surrogates=[create_network(1)]) == 8
    assert count_attacked_images(surrogates=[create_network(1)], cache_mb=0) == 24
    assert count_attacked_images() == 24


def test_a_full_cache_keeps_serving_what_fits():
    one_batch = 4 * 192 * 2 / 2**20
    assert count_attacked_images(surrogates=[create_network(1)], cache_mb=1.5 * one_batch) == 8 + 4 + 4


@pytest.mark.parametrize("attack", [USMM(steps=3), USMM(steps=3, norm="l2", eps=1.0)])
def test_cached_and_uncached_are_equal(attack):
    callbacks = [USMMCallback(attack=attack, surrogates=[train_network(1)], cache_mb=size) for size in (0, 10)]
    for callback in callbacks:
        create_trainer(callback, max_epochs=2).fit(
            Module(train_network()), create_data_loader(), create_data_loader(*create_learnable_images(16))
        )
    assert callbacks[0].report == callbacks[1].report
    assert callbacks[0].report.examples
    for uncached, cached in zip(*(callback.report.examples for callback in callbacks), strict=True):
        assert torch.equal(uncached.adversarial, cached.adversarial)
    assert callbacks[1].cache.bytes == 16 * 192 * (1 if attack.norm == "linf" else 2)


def test_nothing_stale_is_served_and_nothing_stale_is_kept():
    attack, surrogate, (x, y) = RecordingAttack(), create_network(1), create_images(4)
    callback = USMMCallback(attack=attack, surrogates=[surrogate])

    def is_attacked(*batch):
        before = len(attack.calls)
        run_validation(callback, data=create_data_loader(*batch))
        return len(attack.calls) > before

    assert [
        is_attacked(x, y),
        is_attacked(x, y),
        is_attacked(x.flip(0), y.flip(0)),
        is_attacked(x, y),
        is_attacked(x, 3 - y),
    ] == [1, 0, 1, 1, 1]
    assert is_attacked(x.index_fill(3, torch.tensor(0), 0.5), 3 - y)
    assert is_attacked(x, y)
    surrogate[0].weight.data += 1
    assert is_attacked(x, y)
    attack.eps /= 2
    assert is_attacked(x, y)
    assert callback.cache.bytes == 4 * 192 * 2


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 1.0)])
def test_storage_keeps_the_budget_and_nearly_every_bit(norm, eps):
    x, y = create_images()
    exact = MIFGSM(norm=norm, eps=eps, steps=7)(create_network(), x, y)
    stored = ExampleCache(1).get_or_compute(("val", "key"), x, eps if norm == "linf" else None, lambda: (exact, None))[
        0
    ]
    assert (stored - exact).abs().max() < EPS / 239
    assert (stored - x).flatten(1).norm(float("inf") if norm == "linf" else 2, dim=1).max() <= eps + 1e-6
