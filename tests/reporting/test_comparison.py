"""Per-image results, and the paired comparison built on them."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from tests.support import create_data_loader, create_self_labelled_images, create_separating_network
from usmm_lightning import TransferReport, compare_reports, transfer_report
from usmm_lightning.metrics.paired import compute_mcnemar_p_value, compute_paired_interval


def run_audit(noise, eps=0.01, shuffle=False, data=None, name="mine"):
    victim = create_separating_network()
    victim[0].weight.data += noise * create_separating_network(5)[0].weight.data
    batches = create_data_loader(*(data or create_self_labelled_images(200)), batch_size=64, shuffle=shuffle)
    return transfer_report(
        batches, surrogates=[create_separating_network()], victims={name: victim}, attack=["fgsm", "pgd"], eps=eps
    )


def get_robustness(report):
    frame = report.to_frame(level="image")
    is_robust = (frame.clean_prediction == frame.label) & (frame.adversarial_prediction == frame.label)
    return is_robust.groupby(frame.image_id).all()


def test_image_and_class_frames_add_up_to_the_cells():
    x, y = create_self_labelled_images(50)
    report = run_audit(0.3, data=(torch.cat([x, x[:10]]), torch.cat([y, y[:10]])))
    images, classes = report.to_frame(level="image"), report.to_frame(level="class")
    assert images.image_id.nunique() == 60
    assert images.label[:50].tolist() == y.tolist()
    assert get_robustness(report).mean() == pytest.approx(report.headlines[0].robust_accuracy)
    expected = (images.adversarial_prediction == images.label).groupby([images.attack, images.label]).mean()
    assert classes.set_index(["attack", "label"]).robust_acc.to_dict() == pytest.approx(expected.to_dict())
    assert classes.groupby("attack").n.sum().tolist() == report.to_frame().n.tolist()
    worst = get_robustness(report).groupby(images.groupby("image_id").label.first()).mean().idxmin()
    assert f"Weakest classes of mine: class {worst} " in str(report)


def test_comparison_agrees_with_scipy():
    baseline, candidate = run_audit(0.1), run_audit(1.0, shuffle=True, name="other")
    baseline.save("baseline.json")
    before, after = get_robustness(baseline), get_robustness(candidate)
    lost, gained = int((before & ~after).sum()), int((~before & after).sum())
    (row,) = compare_reports(TransferReport.load("baseline.json"), candidate).itertuples()
    assert min(lost, gained) > 0
    assert row.difference == pytest.approx(after.mean() - before.mean())
    assert row.p_value == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)
    assert (row.low, row.high) == pytest.approx(stats.ttest_rel(after * 1, before * 1).confidence_interval(), abs=0.005)


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (0, 1), (0, 9), (7, 7), (30, 12)])
def test_mcnemar_doubles_the_smaller_binomial_tail(lost, gained):
    tail = sum(math.comb(lost + gained, k) for k in range(min(lost, gained) + 1)) / 2 ** (lost + gained)
    assert compute_mcnemar_p_value(lost, gained) == pytest.approx(min(1, 2 * tail))


def test_paired_interval_covers_the_true_difference():
    samples = np.random.default_rng(0).multinomial(60, [0.05, 0.15, 0.8], 2000)
    intervals = [compute_paired_interval(lost, gained, 60) for lost, gained, _ in samples]
    assert 0.935 < np.mean([low <= 0.1 <= high for low, high in intervals]) < 0.98


def test_equal_reports_do_not_differ():
    (row,) = compare_reports(run_audit(0.1), run_audit(0.1)).itertuples()
    assert (row.difference, row.p_value) == (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0.02}, "same eps"),
        ({"data": (1 - create_self_labelled_images(8)[0], create_self_labelled_images(8)[1])}, "no scored image"),
    ],
)
def test_reports_that_cannot_be_paired_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        compare_reports(run_audit(0.1), run_audit(0.1, **options))
