"""A model is run as its owner runs it."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    MEAN,
    STD,
    Lambda,
    Module,
    create_data_loader,
    create_images,
    create_self_labelled_images,
    create_separating_network,
    create_trainer,
    evaluate_model,
    get_check,
    have_equal_weights,
    normalise,
)
from usmm_lightning import FGSM, MIFGSM, Classifier, Ensemble, USMMCallback, transfer_report


def test_randomized_victim_draws_independently_and_reproducibly():
    x, y = create_self_labelled_images(400)
    model = nn.Sequential(Lambda(lambda x: x.flip(3) if torch.rand(()) < 0.5 else x), create_separating_network())
    expected = (1 + (create_separating_network()(x.flip(3)).argmax(1) == y).float().mean().item()) / 2
    first, second = (
        evaluate_model(
            model, create_data_loader(x, y), attack=MIFGSM(eps=0, steps=1), surrogates=[create_separating_network()]
        )[1]
        for _ in range(2)
    )
    assert first == second
    assert first.headlines[0].robust_accuracy == first.headlines[0].clean_accuracy == pytest.approx(expected, abs=0.12)
    assert not get_check(first, "deterministic_victim").passed


@pytest.mark.parametrize("options", [{"max_images": 40}, {"attack": MIFGSM(steps=1, chunk_size=2)}])
def test_batch_dependent_victim_gets_the_loader_batch_size(options):
    batch_sizes, victim = [], create_separating_network()
    victim[1] = nn.BatchNorm2d(8, track_running_stats=False)
    victim.register_forward_hook(
        lambda _, args, __: None if args[0].requires_grad else batch_sizes.append(len(args[0]))
    )
    evaluate_model(
        victim,
        create_data_loader(*create_self_labelled_images(128), batch_size=32),
        surrogates=[create_separating_network()],
        **options,
    )
    assert set(batch_sizes[3:]) == {32}  # The first three calls detect the dependence.


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.branch_index = nn.ModuleList([create_separating_network(), create_separating_network(1)]), 1

    def train(self, mode=True):
        self.branch_index = int(mode)
        return super().train(mode)

    def forward(self, x):
        return self.branches[self.branch_index](x)


@pytest.mark.parametrize("mode", [True, False])
def test_train_override_is_called_and_undone(mode):
    victim = Switching().train(mode)
    _, report = evaluate_model(Switching(), create_data_loader(*create_self_labelled_images(16)), victims=[victim])
    assert report.to_frame().clean_acc.tolist() == [1, 1]
    assert (victim.training, victim.branch_index) == (mode, int(mode))


def test_forward_that_changes_its_state_trains_identically():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.call_count, self.history = 0, []
            self.register_buffer("average", torch.zeros(()))

        def forward(self, x):
            self.call_count += 1
            self.history.append(len(x))
            self.average.lerp_(x.detach().mean(), 0.5)
            return x * (1 + self.call_count / 50 + len(self.history) / 50) - self.average.clone()

    def fit(*callbacks):
        module = Module(nn.Sequential(Stateful(), create_separating_network()))
        create_trainer(*callbacks, max_epochs=2, num_sanity_val_steps=1).fit(
            module, create_data_loader(), create_data_loader()
        )
        return module

    assert have_equal_weights(fit(), fit(USMMCallback(attack="mifgsm")))


@pytest.mark.parametrize("score_module", [False, True])
def test_training_on_frozen_surrogates_never_calls_a_forward_with_two_inputs(score_module):
    class TwoInputs(Module):
        def forward(self, x, metadata):
            return self.model(x) + metadata

        def training_step(self, batch):
            self.seen.append(batch)
            return F.cross_entropy(self(batch[0], 0), batch[1])

    module, (x, y) = TwoInputs(), create_self_labelled_images(8)
    create_trainer(
        USMMCallback(train_fraction=1.0, surrogates=[create_separating_network()], score_module=score_module)
    ).fit(module, create_data_loader(x, y))
    assert (torch.cat([batch[0] for batch in module.seen]) != x).flatten(1).any(1).all()


def erase(x):
    x[:, :, 2:8, 3:12] = torch.randn(len(x), 3, 6, 9)
    return x


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("augment", [erase, lambda x: F.interpolate(x[..., :8, :8], 16, mode="bicubic")])
def test_augmentation_outside_the_pixel_range_is_kept(augment, declared):
    x, y = create_images(8, (3, 16, 16))
    x, options = augment(normalise(x) if declared else x), {"mean": MEAN, "std": STD} if declared else {}
    module, seen = Module(), []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    create_trainer(USMMCallback(attack="fgsm", train_fraction=1.0, **options)).fit(
        module, *[create_data_loader(x, y, batch_size=8)] * 2
    )
    change = (module.seen[0][0] - x) * torch.tensor(options.get("std", [1])).view(-1, 1, 1)
    assert 0 < change.abs().max() <= 16 / 255 + 1e-6
    assert any(batch.shape == x.shape and torch.allclose(batch, x, atol=1e-5) for batch in seen)


def create_bright_images():
    x = torch.ones(8, 3, 16, 16)
    x[:, :, 1::7, 1:15] = 0
    return x


@pytest.mark.parametrize("convert", [normalise, lambda x: 2 * x - 1, lambda x: x - 0.5, lambda x: 255 * x])
@pytest.mark.parametrize("x", [create_images(8, (3, 16, 16))[0], create_bright_images()])
def test_undeclared_normalisation_is_rejected(convert, x):
    with pytest.raises(ValueError, match="mean= and std="):
        create_trainer(USMMCallback(train_fraction=0.5)).fit(
            Module(), create_data_loader(convert(x), create_images()[1])
        )


def test_ensemble_of_bare_modules_gets_the_declared_normalisation():
    x, model = normalise(create_self_labelled_images()[0]), create_separating_network()
    options = {"victims": [Ensemble(model, create_separating_network())], "mean": MEAN, "std": STD}
    assert evaluate_model(model, create_data_loader(x, model(x).argmax(1)), **options)[
        1
    ].to_frame().clean_acc.tolist() == [1, 1]


def test_bare_timm_module_with_other_preprocessing_is_rejected():
    model, data = timm.create_model("test_resnet"), create_data_loader(*create_images(4, (3, 32, 32)))
    with pytest.raises(ValueError, match=r"Classifier\(model, mean, std\).*Classifier.wrap"):
        transfer_report(data, surrogates=[model], attack="fgsm")
    for classifier in (Classifier(model), Classifier.wrap(model)):
        assert transfer_report(data, surrogates=[classifier], attack="fgsm").cells[0].counts.n == 4


@pytest.mark.parametrize("rows", [slice(4), slice(None, None, 4)], ids=["sorted", "spread"])
def test_values_beyond_the_pixel_range_have_one_outcome_in_any_order(rows):
    (x, y), changes = create_images(16), []
    options = {"surrogates": [create_separating_network()], "attack": "fgsm", "eps": "2/255"}
    x[rows, :, :4, :4] = 1.3
    transfer_report(
        create_data_loader(x, y),
        on_examples=lambda _, __, indices, examples: changes.append((examples - x[indices]).abs().max()),
        **options,
    )
    assert max(changes) == pytest.approx(2 / 255, abs=1e-6)
    x[rows, :, :4, :4] = 1.6
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        transfer_report(create_data_loader(x, y), **options)


def test_volumes_are_rejected_with_their_shape():
    x, y, message = torch.rand(4, 1, 6, 8, 8), torch.arange(4), r"\(4, 1, 6, 8, 8\).*split into 2-D images"
    with pytest.raises(ValueError, match=message):
        transfer_report([(x, y)], surrogates=[create_separating_network()])
    with pytest.raises(ValueError, match=message):
        MIFGSM()(create_separating_network(), x, y)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    "convert",
    [lambda logits: logits.argmax(1), lambda logits: logits.numpy(), lambda logits: logits.argmax(1).tolist()],
    ids=["indices", "array", "list"],
)
def test_function_is_scored_as_its_module_is(convert, targeted):
    model, surrogate = create_separating_network(), create_separating_network()
    surrogate[0].weight.data *= 1.01
    data = create_data_loader(*create_self_labelled_images(), batch_size=32)
    expected, actual = (
        transfer_report(data, surrogates=[surrogate], victims={"v": v}, attack=FGSM(eps=0.02, targeted=targeted))
        for v in (model, lambda x: convert(model(x).detach()))
    )
    assert 0 < actual.headlines[0].robust_accuracy < 1
    assert (actual.predictions, actual.is_conclusive) == (expected.predictions, True)
    assert {check.name for check in expected.checks} - {check.name for check in actual.checks} == {"white_box"}
