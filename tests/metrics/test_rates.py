import pytest
import torch
import torch.nn.functional as F
from torchmetrics import MetricCollection

from usmm_lightning import CleanAccuracy, Counts, FlipRate, RobustAccuracy, SuccessRate

LABELS = torch.zeros(10, dtype=torch.long)
CLEAN = torch.tensor([0] * 8 + [1] * 2)
ATTACKED = torch.tensor([0] * 4 + [1] * 6)


@pytest.mark.parametrize("form", [lambda p: p, lambda p: F.one_hot(p, 2).float(), lambda p: p[:, None] - 0.5])
def test_eight_right_and_four_flipped_over_uneven_batches(form):
    metrics = MetricCollection([CleanAccuracy(), RobustAccuracy(), SuccessRate(), FlipRate()])
    for part in (slice(0, 3), slice(3, 10)):
        metrics.update(form(CLEAN[part]), form(ATTACKED[part]), LABELS[part])
    expected = {"CleanAccuracy": 0.8, "RobustAccuracy": 0.4, "SuccessRate": 0.6, "FlipRate": 0.5}
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(expected)


def test_flip_rate_is_nan_when_nothing_was_right():
    assert FlipRate()(LABELS + 1, ATTACKED, LABELS).isnan()


def test_a_list_gives_the_worst_case_per_image():
    assert RobustAccuracy()(LABELS, [ATTACKED, ATTACKED.roll(3)], LABELS) == pytest.approx(0.1)


def test_survives_a_reset_in_inference_mode():
    with torch.inference_mode():
        metric = SuccessRate()
        metric.reset()
    metric.update(CLEAN, ATTACKED, LABELS)
    assert metric.compute() == pytest.approx(0.6)


@pytest.mark.parametrize(("successes", "n"), [(0, 5), (3, 10), (50, 50), (731, 1000)])
def test_interval_bounds_solve_the_score_equation(successes, n):
    low, high = Counts(n, robust_correct=successes).interval("robust_acc")
    assert low < high
    for bound in (low, high):
        assert n * (successes / n - bound) ** 2 == pytest.approx(1.959964**2 * bound * (1 - bound))
