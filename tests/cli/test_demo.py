"""The tests with pretrained weights. They download about 170 MB once."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image

from usmm_lightning import USMM, Classifier, StrongTransfer
from usmm_lightning.cli import main
from usmm_lightning.freezing.network import Variant

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the Hugging Face hub"),
]


def test_the_demo_fools_real_models_through_the_fast_variant(capsys, monkeypatch):
    row_counts, call_variant = Counter(), Variant.__call__

    def count_rows(variant, x):
        row_counts["fast" if variant.layers else "plain"] += len(x)
        return call_variant(variant, x)

    monkeypatch.setattr(Variant, "__call__", count_rows)
    main(["demo"])
    assert row_counts["fast"] >= 4 * (USMM(copies=5).passes + StrongTransfer().passes)
    assert row_counts["plain"] < 10  # Only the probes that verify the fast variant.
    output = capsys.readouterr().out
    row = re.search(r"resnet18\.tv_in1k +usmm .* ([\d.]+)\n", output)
    assert re.search(r"densenet121.*\(transfer, Linf 16/255, n = 4\)", output.partition("Attack success rate")[0])
    assert not re.search("[\r\x1b]", output)
    assert "Failed check sample_size" in Path("usmm-demo.html").read_text()
    assert float(row[1]) >= 75
    assert Image.open("usmm-demo.png").width == 900


def test_trained_network_keeps_half_precision():
    fast = Classifier.pretrained("resnet18.tv_in1k").frozen(torch.bfloat16)
    assert fast.module.get_variant(torch.rand(1, 3, 224, 224)).dtype == torch.bfloat16
