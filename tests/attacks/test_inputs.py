"""Unusual pixels, labels and models."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from jsonargparse import ArgumentParser
from torch import nn

from tests.support import EPS, create_generator, create_images, create_network, normalise
from usmm_lightning import MIFGSM, USM, USMM, Attack, Classifier, make_attack
from usmm_lightning.utils.pixels import round_to_bit_depth

ATTACK = USMM(steps=3)


def run_attack(model, *batch, attack=ATTACK, **options):
    return attack(model, *(batch or create_images()), generator=create_generator(), **options)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (normalise, "mean= and std="),
        (lambda x: x - 0.1, r"\[0, 1\]"),
        (lambda x: x * 255, "divide by 255"),
        (lambda x: x.permute(0, 2, 3, 1), "channels-last"),
        (lambda x: x[0], r"\(N, C, H, W\)"),
        (lambda x: x.index_fill(3, torch.tensor(0), torch.nan), "NaN"),
    ],
)
def test_invalid_pixels_name_the_cause(corrupt, message):
    x, y = create_images()
    with pytest.raises(ValueError, match=message):
        run_attack(create_network(), corrupt(x), y)


def test_integer_pixels_are_rejected():
    x, y = create_images()
    with pytest.raises(TypeError, match="uint8"):
        run_attack(create_network(), (x * 255).byte(), y)


def test_rounding_error_outside_the_range_is_accepted():
    x, y = create_images()
    assert run_attack(create_network(), x.round() - 3e-8, y).min() >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 16}, "16/255"),
        ({"eps": "much"}, "16/255"),
        ({"eps": -0.1}, "negative"),
        ({"step_size": 2}, "2/255"),
        ({"norm": "l1"}, "linf"),
        ({"steps": 0}, "steps"),
        ({"copies": 1.5}, "copies"),
        ({"scales": 0}, "scales"),
        ({"scale_range": (0.8, 0.2)}, "scale_range"),
        ({"mix_range": 2}, "mix_range"),
    ],
)
def test_invalid_settings_fail_on_construction(options, message):
    with pytest.raises(ValueError, match=message):
        USMM(**options)


def test_an_l2_attack_needs_its_own_budget():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--attack", type=Attack)

    def load_attack(arguments):
        text = f"attack: {{class_path: usmm_lightning.MIFGSM, init_args: {{{arguments}}}}}"
        return parser.instantiate(parser.parse_string(parser.dump(parser.parse_string(text)))).attack

    for create in (lambda: MIFGSM(norm="l2"), lambda: replace(MIFGSM(), norm="l2"), lambda: load_attack("norm: l2")):
        with pytest.raises(ValueError, match="requires eps"):
            create()
    for attack in (replace(MIFGSM(norm="l2", eps=16 / 255), steps=2), load_attack(f"norm: l2, eps: {EPS}")):
        assert (attack.norm, attack.eps) == ("l2", EPS)
    assert (
        load_attack("steps: 2").settings()
        == replace(MIFGSM(), steps=2).settings()
        == MIFGSM(eps=EPS, steps=2).settings()
    )


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="admix"):
        make_attack("admicks")


@pytest.mark.parametrize("labels", [torch.arange(8), torch.full((8,), -1), torch.zeros(3).long()])
def test_invalid_labels(labels):
    with pytest.raises(ValueError, match=r"out of range|one label for each"):
        run_attack(create_network(), create_images()[0], labels, attack=MIFGSM())


@pytest.mark.parametrize("form", [lambda y: y[:, None], lambda y: y.int(), lambda y: 0.6 * F.one_hot(y) + 0.1])
def test_label_forms(form):
    x, y = create_images()
    assert torch.equal(run_attack(create_network(), x, form(y)), run_attack(create_network(), x, y))


@pytest.mark.parametrize("name", ["usmm", "cfm", "pgd"])
def test_images_with_an_ignored_label_are_unchanged_and_are_not_partners(name):
    (x, y), model, attack, masks = create_images(), create_network(), make_attack(name, steps=3), []
    is_kept = torch.arange(8) % 3 > 0
    labels = y.masked_fill(~is_kept, -100)
    expected = run_attack(model, x[is_kept], y[is_kept], attack=attack)
    for partners in (None, (x, labels)):
        result = run_attack(model, x, labels, attack=attack, partners=partners, on_validity=masks.append)
        assert torch.equal(result[~is_kept], x[~is_kept])
        assert torch.equal(result[is_kept], expected)
        assert torch.equal(masks[-1], is_kept)
    assert torch.equal(run_attack(model, x, torch.full_like(y, -100), attack=attack), x)


def test_without_labels_the_clean_prediction_is_attacked():
    x, model = create_images()[0], create_network()
    assert torch.equal(MIFGSM()(model, x), MIFGSM()(model, x, model(x).argmax(1)))


@pytest.mark.parametrize("scale", [1, 10_000])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, None),
        lambda z: {"logits": z, "features": z * 0},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[..., None, None],
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
    ],
)
def test_output_forms_are_attacked_like_logits(wrap, scale):
    model, batch = create_network().double(), create_images(dtype=torch.float64)
    torch.testing.assert_close(
        run_attack(lambda x: wrap(scale * model(x)), *batch), run_attack(lambda x: scale * model(x), *batch)
    )


def test_manually_computed_probabilities():
    model, batch = create_network().double(), create_images(dtype=torch.float64)
    torch.testing.assert_close(run_attack(lambda x: model(x).log_softmax(1).exp(), *batch), run_attack(model, *batch))


@pytest.mark.parametrize("head", [lambda z: z, lambda z: z.squeeze(), lambda z: z.sigmoid()])
def test_a_single_logit_head(head):
    model, (x, y) = create_network(classes=1).double(), create_images(classes=2, dtype=torch.float64)
    expected = run_attack(lambda x: F.pad(model(x), (1, 0)), x, y)
    torch.testing.assert_close(run_attack(lambda x: head(model(x)), x, y.double()), expected)


def test_a_saturated_softmax_still_moves_every_image():
    model, x = create_network(), create_images()[0]
    y = model(x).argmax(1)
    result = MIFGSM()(lambda x: 10_000 * model(x), x, y)
    assert (model(result).log_softmax(1).gather(1, y[:, None]) < model(x).log_softmax(1).gather(1, y[:, None])).all()


def test_a_zero_gradient_in_one_step_leaves_no_nan():
    model, calls, (x, y) = create_network(), [], create_images()
    result = MIFGSM(steps=3)(lambda x: calls.append(1) or model(x) * (len(calls) != 1), x, y)
    torch.testing.assert_close(result, MIFGSM(steps=2, step_size=EPS / 3)(model, x, y))


def test_no_gradient_is_never_silent():
    model = create_network()
    with pytest.raises(RuntimeError, match="no gradient"):
        run_attack(lambda x: model(x.detach()))
    with pytest.raises(RuntimeError, match="no gradient"):
        run_attack(torch.no_grad()(model.forward))
    with pytest.warns(UserWarning, match="zero or not finite for 8 of 8"):
        run_attack(lambda x: model(x.round()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("eps", [1 / 255, 8 / 255])
def test_half_precision_stays_within_budget(dtype, eps, device):
    x, y = (t.to(device) for t in create_images())
    result = run_attack(create_network().to(device, dtype), x.to(dtype), y, attack=USMM(eps=eps, steps=3))
    assert result.dtype == dtype
    assert 0.7 * eps < (result.double() - x.to(dtype).double()).abs().max() <= eps + 1e-7


@pytest.mark.parametrize(("norm", "eps"), [("linf", 16 / 255), ("linf", 0.03), ("l2", 0.05), ("l2", 1.0)])
def test_8_bit_rounding_keeps_and_uses_the_budget(norm, eps):
    x, y = create_images()
    x = (x * 255).round() / 255
    rounded = round_to_bit_depth(MIFGSM(norm=norm, eps=eps)(create_network(), x, y), x, norm, eps, 8)
    torch.testing.assert_close(rounded * 255, (rounded * 255).round())
    sizes = (rounded - x).flatten(1).norm(float("inf") if norm == "linf" else 2, dim=1)
    assert 0.85 * eps < sizes.min() <= sizes.max() <= eps + 1e-6


def test_chunk_size_bounds_every_call():
    model, rows = create_network(), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    for surrogate in (model, Classifier(model).frozen()):
        USM(steps=1, chunk_size=8)(surrogate, create_images(20)[0])
    assert max(rows) <= 8


def test_running_out_of_memory_halves_the_chunk_and_changes_nothing():
    model, batch = create_network().double(), create_images(dtype=torch.float64)

    def run_with_row_limit(x, max_rows=5):
        if len(x) > max_rows:
            raise torch.OutOfMemoryError
        return model(x)

    torch.testing.assert_close(run_attack(run_with_row_limit, *batch), run_attack(model, *batch))
    with pytest.raises(torch.OutOfMemoryError):
        run_attack(lambda x: run_with_row_limit(x, max_rows=0), *batch)


def test_one_class_needs_a_pool():
    x, y = create_images()
    with pytest.raises(ValueError, match="partners="):
        run_attack(create_network(), x[:1], y[:1])
    assert (run_attack(create_network(), x[:1], y[:1], partners=create_images(shape=(3, 5, 6))) != x[:1]).any()


def test_train_mode_is_restored_even_after_an_error():
    model = nn.Sequential(nn.BatchNorm2d(3), create_network(dropout=0.5)).train()
    model[1][1].eval()
    flags = [module.training for module in model.modules()]
    assert torch.equal(run_attack(model), run_attack(copy.deepcopy(model).eval()))
    with pytest.raises(ValueError, match="out of range"):
        run_attack(model, create_images()[0], torch.arange(8))
    assert [module.training for module in model.modules()] == flags


def test_accumulated_gradients_are_preserved():
    model, (x, y) = create_network(), create_images()
    model[0].bias.requires_grad_(False)
    F.cross_entropy(model(x), y).backward()
    before = [(w.requires_grad, w.grad if w.grad is None else w.grad.clone()) for w in model.parameters()]
    run_attack(model)
    torch.testing.assert_close([(w.requires_grad, w.grad) for w in model.parameters()], before, rtol=0, atol=0)


def test_a_model_that_writes_into_its_input():
    model = create_network()
    assert torch.equal(run_attack(lambda x: model(x.sub_(0.5))), run_attack(lambda x: model(x - 0.5)))


def test_a_model_that_needs_contiguous_input():
    head = nn.Linear(192, 4)
    assert torch.equal(run_attack(lambda x: head(x.view(len(x), -1))), run_attack(lambda x: head(x.flatten(1))))


def test_an_empty_batch():
    assert run_attack(create_network(), *create_images(0)).shape == (0, 3, 8, 8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", ["usmm", "admix", "dim", "tim", "sit", "bsr", "ops"])
def test_more_steps_add_no_host_synchronisation(name):
    model, batch = Classifier(create_network(), 0.5, 0.2).frozen(), [t.cuda() for t in create_images()]

    def count_synchronisations(steps):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                make_attack(name, steps=steps, copies=3)(model, *batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    count_synchronisations(1)
    assert count_synchronisations(2) == count_synchronisations(5)
