"""The examples that fit surrogates run."""

from dataclasses import replace

import pytest

from tests.test_docs import ROOT, run_examples
from usmm_lightning.surrogates import collection, fitting, members


@pytest.mark.parametrize("page", ["README.md", "docs/index.md", "docs/surrogates.md", "docs/training.md"])
def test_examples_run(page, request, monkeypatch):
    monkeypatch.setattr(collection, "MIN_IMAGES", 8)
    monkeypatch.setattr(fitting, "MIN_BATCH_SIZE", 8)
    monkeypatch.setattr("usmm_lightning.callback.attack_options.DEFAULT_ATTACKS", ["fgsm"])
    for role, pool in list(members.POOLS.items()):
        monkeypatch.setitem(members.POOLS, role, [replace(m, schedule=replace(m.schedule, max_epochs=1)) for m in pool])
    run_examples(ROOT / page, request)
