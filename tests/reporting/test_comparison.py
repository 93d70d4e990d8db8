"""Per-image results, and the paired comparison built on them."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from tests.support import create_data_loader, create_self_labelled_images, create_separating_network
from usmm_lightning import MIFGSM, Classifier, TransferReport, compare_reports, transfer_report
from usmm_lightning.metrics.paired import compute_mcnemar_p_value, compute_paired_interval


def run_audit(noise, shuffle=False, data=None, name="mine"):
    victim = create_separating_network()
    victim[0].weight.data += noise * create_separating_network(5)[0].weight.data
    batches = create_data_loader(*(data or create_self_labelled_images(200)), batch_size=64, shuffle=shuffle)
    return transfer_report(
        batches, surrogates=[create_separating_network()], victims={name: victim}, attack=["fgsm", "pgd"], eps=0.01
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


def run_small_audit(**options):
    defaults = {"surrogates": {"s": create_separating_network()}, "victims": {"mine": create_separating_network(1)}}
    batches = options.pop("batches", [create_self_labelled_images(16)])
    return transfer_report(batches, **defaults | {"attack": MIFGSM(steps=2), "progress": False} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": MIFGSM(steps=2, eps="4/255")}, r"their budget \(Linf 16/255 against Linf 4/255[^)]*\)\."),
        ({"attack": MIFGSM(steps=2, momentum=0)}, r"their attacks \(mifgsm has momentum=1.0 against 0[^)]*\)\."),
        ({"attack": [MIFGSM(steps=2), "fgsm"]}, r"their attacks \(mifgsm against mifgsm, fgsm\)\."),
        ({"surrogates": {"s": create_separating_network(2)}}, r"their surrogates \(s has sha256="),
        ({"surrogates": {"s": Classifier(create_separating_network(), 0.5, 0.25)}}, r"their surrogates \(s has mean="),
        ({"surrogates": {"mine": create_separating_network(1)}}, r"their surrogates \(s against mine\)\."),
        ({"batches": [create_self_labelled_images(12)]}, r"their images \(12 in common, of 16 and 12"),
        ({"attack": "fgsm", "eps": "2/255"}, r"their attacks .* and budget "),
        ({"victims": {name: create_separating_network(1) for name in "ab"}}, "share no victim"),
    ],
)
def test_reports_that_are_not_comparable_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compare_reports(run_small_audit(), run_small_audit(**options))


def test_other_targets_are_refused():
    x, y = create_self_labelled_images(16)
    options = {"attack": MIFGSM(steps=1, targeted=True), "target_key": 2}
    with pytest.raises(ValueError, match="their targets"):
        compare_reports(*(run_small_audit(batches=[(x, y, (y + shift) % 4)], **options) for shift in (1, 2)))


def test_external_attacks_are_identified_by_name():
    attacks = {"brighten": lambda model, x, y: 0.99 * x + 0.01}, {"darken": lambda model, x, y: 0.99 * x}
    with pytest.raises(ValueError, match=r"attacks \(brighten against darken\)"):
        compare_reports(*(run_small_audit(attack=attack, eps=0.02) for attack in attacks))


def test_names_chunk_size_and_seed_do_not_prevent_a_comparison():
    options = {"attack": {"renamed": MIFGSM(steps=2, chunk_size=3)}, "surrogates": {"t": create_separating_network()}}
    (row,) = compare_reports(run_small_audit(), run_small_audit(seed=1, **options)).itertuples()
    assert (row.difference, row.n) == (0, 16)


def test_white_box_audits_of_two_checkpoints_are_comparable():
    networks = create_separating_network(), create_separating_network(1)
    reports = [
        run_small_audit(surrogates=[network], victims=[network], eps=0.002, attack="fgsm") for network in networks
    ]
    (row,) = compare_reports(*reports).itertuples()
    assert row.difference == pytest.approx(
        reports[1].headlines[0].robust_accuracy - reports[0].headlines[0].robust_accuracy
    )
    assert row.difference < 0


def test_automatic_pools_are_comparable_whatever_their_members():
    baseline = run_small_audit()
    candidate = run_small_audit(
        surrogates={name: create_separating_network(seed) for name, seed in (("t", 2), ("u", 3))}
    )
    baseline.models["s"]["pool"] = candidate.models["t"]["pool"] = "auto"
    with pytest.raises(ValueError, match="their surrogates"):
        compare_reports(baseline, candidate)
    candidate.models["u"]["pool"] = "auto"
    assert compare_reports(baseline, candidate).n.tolist() == [16]
