"""Every output carries the verdict and the failed checks, and says what its headline measures."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from tests.reporting.support import create_report
from tests.support import create_learnable_images, train_network
from usmm_lightning import FGSM, TransferReport, compare_reports, transfer_report

VERDICTS = pytest.mark.parametrize(
    ("failed_check", "expected"), [(None, True), ("sample_size", True), ("beats_noise", False)]
)


def render_documents(report):
    for suffix in ("md", "tex", "html"):
        report.save(path := Path(f"report.{suffix}"))
        yield path.read_text(encoding="utf-8")
    yield str(report)


@VERDICTS
def test_documents_show_the_verdict_and_the_failed_check(failed_check, expected):
    report = create_report(failed_check=failed_check)
    assert report.is_conclusive is expected
    assert ("inconclusive" not in str(report).splitlines()[0]) is expected
    for text in render_documents(report):
        assert ("inconclusive" not in text) is expected
        assert ("All checks passed" in text) is (failed_check is None)
        assert all(check.message in text and check.name in text.replace("\\", "") for check in report.failed_checks)


@VERDICTS
def test_data_formats_and_comparisons_hold_the_verdict(failed_check, expected):
    report = create_report(failed_check=failed_check)
    report.save("report.csv")
    frames = [pd.read_csv("report.csv", keep_default_na=False), *map(report.to_frame, ("cell", "class", "image"))]
    for frame in [*frames, compare_reports(report, create_report()), compare_reports(create_report(), report)]:
        assert set(zip(frame.is_conclusive, frame.failed_checks, strict=True)) == {(expected, failed_check or "")}
    report.save("report.json")
    assert json.loads(Path("report.json").read_text())["is_conclusive"] is expected
    assert TransferReport.load("report.json").is_conclusive is expected


def test_an_undefined_headline_is_inconclusive():
    report = create_report(is_valid=False)
    assert str(report).startswith("(inconclusive) mine: robust accuracy is undefined")
    (row,) = compare_reports(create_report(), report).itertuples()
    assert (row.n, row.is_conclusive, pd.isna(row.difference)) == (0, False, True)


@pytest.mark.parametrize(
    ("attacks", "expected"), [([FGSM(targeted=True)], True), ([FGSM(targeted=True), "pgd"], False)]
)
def test_a_headline_of_only_targeted_attacks_says_so(attacks, expected):
    models = {"surrogates": [train_network()], "victims": [train_network(1)]}
    report = transfer_report([create_learnable_images(8)], **models, attack=attacks, progress=False)
    assert ("targeted" in str(report).splitlines()[0]) is expected
    assert [("under targeted attacks only" in text) for text in render_documents(report)] == [expected] * 4


def test_the_headline_gives_the_mean_over_classes():
    constant = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    constant[1].bias.data[0] = 100
    batches = [(create_learnable_images(20)[0], torch.tensor([0] * 19 + [1]))]
    report = transfer_report(batches, surrogates=[train_network()], victims=[constant], attack="fgsm", progress=False)
    assert "95.0% worst-case accuracy" in str(report).splitlines()[0]
    assert all("50.0% mean over classes" in text.replace("\\", "") for text in render_documents(report))
