import cProfile
import math
import pstats
import re
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from torch import nn

from tests.support import (
    Lambda,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    train_network,
)
from usmm_lightning import MIFGSM, Classifier, Counts, TransferReport, transfer_report
from usmm_lightning.metrics.gradcam import add_grad_cam
from usmm_lightning.reporting.figures import plot_eps_curves
from usmm_lightning.reporting.results import Cell

SPECIAL_NAME = r"=<b>a_1</b> & 50% $x^$ | {é} \input"


def create_report(victim="b"):
    cells = [
        Cell(attack, "a", name, name == "a", False, Counts(10, 8, robust, 8 - robust))
        for attack, robusts in (("usmm", (0, 4, 2)), ("mifgsm", (1, 6, 1)))
        for name, robust in zip(("a", victim, "c"), robusts, strict=True)
    ]
    return TransferReport(cells, {victim: Counts(10, 8, 3, 5)}, models={victim: {"weights": victim}}, notes=[victim])


def save_and_read(report, name):
    report.save(name)
    return Path(name).read_text(encoding="utf-8")


def test_frame():
    row = create_report().to_frame().iloc[1].to_dict()
    expected = {"attack": "usmm", "surrogate": "a", "victim": "b", "white_box": False, "n": 10, "clean_acc": 0.8}
    expected |= {"robust_acc": 0.4, "success_rate": 0.6, "flip_rate": 0.5}
    assert dict(list(row.items())[:9]) == expected
    assert (row["success_low"], row["success_high"]) == pytest.approx((0.3127, 0.8318), abs=1e-4)


def test_white_box_cells_are_marked_and_left_out_of_the_mean():
    text = " ".join(str(create_report()).split())
    assert "n = 10" in text
    assert "a usmm 100.0* [72, 100] 60.0 [31, 83] 80.0 [49, 94] 70.0" in text
    assert math.isnan(TransferReport(create_report().cells[:1]).transfer_mean("a", "usmm"))


def test_json_round_trip():
    create_report(SPECIAL_NAME).save("new/directory/report.JSON")
    assert TransferReport.load("new/directory/report.JSON") == create_report(SPECIAL_NAME)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 99}', "Upgrade"), ("[]", "not a report"), ("a,b", "not a")]
)
def test_other_files_are_refused(text, message):
    Path("report.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        TransferReport.load("report.json")


def test_a_field_of_the_wrong_type_is_named():
    Path("report.json").write_text(create_report().to_json().replace('"n":10', '"n":"ten"', 1))
    with pytest.raises(ValueError, match=r"cells\.0\.counts\.n"):
        TransferReport.load("report.json")


def test_an_unknown_suffix_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"\.tex"):
        create_report().save("report.xlsx")


def test_csv_holds_no_formula():
    create_report(SPECIAL_NAME).save("report.csv")
    assert pd.read_csv("report.csv").victim[1] == "'" + SPECIAL_NAME


def test_latex_bolds_the_best_stars_white_box_and_escapes():
    text = save_and_read(create_report(SPECIAL_NAME), "report.tex")
    assert r"usmm & \textbf{100.0}$^*$ {\scriptsize [72, 100]} & \textbf{60.0} {\scriptsize [31, 83]} & 80.0" in text
    assert r"a\_1\textless{}/b\textgreater{} \& 50\% \$x\textasciicircum{}\$" in text
    assert r"\input" not in text


def test_markdown_keeps_its_columns():
    text = save_and_read(create_report(SPECIAL_NAME), "report.md")
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")} == {7}
    assert "<b>" not in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.links = [], []
        self.feed(html)

    def handle_data(self, data):
        self.text.append(data.strip())

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]


def test_the_page_is_self_contained_with_gallery_grad_cam_and_curve():
    victims = {SPECIAL_NAME: Classifier(train_network(1))}
    attacks = {f"at {level}": MIFGSM(eps=level / 255, steps=2) for level in (32, 4)}
    report = transfer_report(
        create_data_loader(*create_learnable_images(8)),
        surrogates=[train_network()],
        victims=victims,
        attack=attacks,
        progress=False,
    )
    add_grad_cam(report, victims)
    page = Page(save_and_read(report, "report.html"))
    assert SPECIAL_NAME in page.text
    assert len(page.links) == 1 + 2 * 4 * 5
    assert all(link.startswith("data:image/") for link in page.links)
    frame, (line,) = report.to_frame(), plot_eps_curves(report).axes[0].lines
    assert line.get_xydata().tolist() == [
        [0, 100 * frame.clean_acc[0]],
        [4, 100 * frame.robust_acc[1]],
        [32, 100 * frame.robust_acc[0]],
    ]


def test_grad_cam_skips_a_transformer_and_a_victim_without_gradients():
    victims = {
        "vit": Classifier(timm.create_model("test_vit", img_size=32, num_classes=4)),
        "detached": Classifier(nn.Sequential(create_network(2), Lambda(torch.detach))),
        "cnn": Classifier(create_network(1)),
    }
    report = transfer_report(
        create_data_loader(*create_images(2, (3, 32, 32))),
        surrogates=[create_network()],
        victims=victims,
        attack="fgsm",
        progress=False,
    )
    add_grad_cam(report, victims)
    assert [(e.heatmaps[0], e.heatmaps[1].shape) for e in report.examples] == [("cnn", (32, 32))] * 2


@pytest.mark.parametrize("channel_count", [1, 2, 5])
def test_gallery_and_grad_cam_show_any_channel_count(channel_count):
    victims = {"cnn": Classifier(create_network(1, channels=channel_count))}
    batches, surrogates = [create_images(2, (channel_count, 8, 8))], [create_network(channels=channel_count)]
    report = transfer_report(batches, surrogates=surrogates, victims=victims, attack="fgsm", progress=False)
    add_grad_cam(report, victims)
    assert len(Page(save_and_read(report, "report.html")).links) == 2 * 5


def test_rendering_work_is_linear_in_the_cells():
    def count_calls(attack_count):
        cells = [
            Cell(f"{i}", "s", victim, False, False, Counts(10, 8, i % 8))
            for i in range(attack_count)
            for victim in "ab"
        ]
        with cProfile.Profile() as profile:
            TransferReport(cells).save("report.html")
        return pstats.Stats(profile).total_calls

    _, small, medium, large = map(count_calls, (8, 40, 80, 160))
    assert large - medium < 2.1 * (medium - small)
