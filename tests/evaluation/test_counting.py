"""Which images are scored, and with which draws."""

import pytest
import torch
import torch.nn.functional as F
from pandas.testing import assert_frame_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callback.test_evaluation import Stream
from tests.support import (
    Lambda,
    Module,
    create_data_loader,
    create_self_labelled_images,
    create_separating_network,
    create_trainer,
    evaluate_model,
)
from usmm_lightning import PGD, USMM, RobustAccuracy, StrongTransfer, TransferReport, USMMCallback, transfer_report

ATTACKS = [USMM(eps=0.02, steps=2, copies=2), StrongTransfer(eps=0.02, steps=2), PGD(eps=0.02, steps=1)]


def get_image_results(data, **options):
    surrogate = Module(create_separating_network().double())
    _, report = evaluate_model(
        create_separating_network().double(), data, surrogates=[surrogate.model], attack=ATTACKS, **options
    )
    frame = report.to_frame(level="image").drop(columns="index")
    return frame.sort_values(["attack", "image_id"], ignore_index=True)


@pytest.mark.parametrize("max_images", [None, 40])
def test_results_are_independent_of_batch_size_and_order(max_images):
    dataset = TensorDataset(*create_self_labelled_images(120))
    expected = get_image_results(DataLoader(dataset, 16), max_images=max_images)
    assert 0.1 < (expected.adversarial_prediction == expected.label).mean() < 0.9
    for batch_size, shuffle in ((50, False), (7, True), (120, True)):
        assert_frame_equal(get_image_results(DataLoader(dataset, batch_size, shuffle), max_images=max_images), expected)


@pytest.mark.parametrize("max_images", [None, 40])
def test_class_sorted_stream_covers_all_classes_in_any_batch_size(max_images):
    x, y = create_self_labelled_images(120)
    first, second = (
        get_image_results(DataLoader(Stream(x[order], y[order]), batch_size), max_images=max_images)
        for order, batch_size in ((y.argsort(), 9), (y.argsort(descending=True), 32))
    )
    assert_frame_equal(first, second)
    assert (len(first), set(first.label)) == (3 * (max_images or 120), {0, 1, 2, 3})


def test_ignored_labels_are_left_out():
    x, y = create_self_labelled_images(16)
    ignored = y.index_fill(0, torch.arange(4), -100)
    assert (
        evaluate_model(create_separating_network(), create_data_loader(x, ignored), attack=ATTACKS[0])[0]["val_usmm_n"]
        == 12
    )
    assert RobustAccuracy()(y, y, ignored) == 1
    module = Module()
    create_trainer(USMMCallback(train_fraction=1.0)).fit(module, create_data_loader(x, ignored, batch_size=8))
    assert (torch.cat([batch[0] for batch in module.seen]) != x).flatten(1).any(1).tolist() == [False] * 4 + [True] * 12


def test_multi_hot_labels_are_rejected():
    x, y = create_self_labelled_images(8)
    with pytest.raises(ValueError, match="multi-label"):
        evaluate_model(create_separating_network(), create_data_loader(x, F.one_hot(y, 4) + F.one_hot((y + 1) % 4, 4)))


def test_nan_logits_are_misclassified_by_the_metrics():
    for scores in (torch.full((4, 3), torch.nan), torch.full((4,), torch.nan)):
        assert RobustAccuracy()(scores, scores, torch.zeros(4).long()) == 0


@pytest.mark.parametrize(
    "head",
    [
        lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
        lambda z: F.pad(z, (1, 0)).softmax(1)[:, 1],
        lambda z: 1 / (1 + (-z).exp()),
    ],
)
def test_binary_probability_is_thresholded_at_one_half(head):
    x, model = create_self_labelled_images()[0], nn.Sequential(create_separating_network(class_count=1), Lambda(head))
    y = (model(x).flatten() > 0.5).long()
    assert 0 < y.sum() < 64
    values, _ = evaluate_model(model, create_data_loader(x, y, batch_size=32), attack="pgd")
    assert values["val_usmm_clean_acc"] == 1
    assert values == evaluate_model(model[0], create_data_loader(x, y, batch_size=32), attack="pgd")[0]
    assert RobustAccuracy()(model.eval()(x), model(x), y) == 1


def test_binary_logits_within_the_unit_interval_stay_logits():
    x, model = create_self_labelled_images(8)[0], create_separating_network(class_count=1)
    model[-1].weight.data /= 10
    model[-1].bias.data += 0.2 - model(x).mean().detach()
    assert evaluate_model(model, create_data_loader(x, torch.ones(8).long()))[0]["val_usmm_clean_acc"] == 1
    metric = RobustAccuracy()
    for scores in (torch.tensor([0.2]), torch.tensor([3.0])):
        metric.update(scores, scores, torch.ones(1))
    assert metric.compute() == 1


def test_list_of_batches_is_accepted_and_an_exhausted_iterator_named():
    x, y = create_self_labelled_images(8)
    batches, options = (
        list(zip(x.split(4), y.split(4), strict=True)),
        {"surrogates": [create_separating_network()], "attack": "fgsm"},
    )
    assert transfer_report(batches, **options).to_frame().n[0] == 8
    iterator = iter(batches)
    assert transfer_report(iterator, **options).to_frame().n[0] == 8
    with pytest.raises(ValueError, match="exhausted"):
        transfer_report(iterator, **options)


def test_loader_with_only_ignored_labels_gives_no_figure():
    values, report = evaluate_model(
        create_separating_network(), create_data_loader(create_self_labelled_images(4)[0], torch.full((4,), -100))
    )
    assert values["val_usmm_n"] == 0
    assert "undefined" in str(report)
    report.save("report.json")
    assert TransferReport.load("report.json") == report
