"""Heavy libraries are imported only by the code that uses them."""

import subprocess
import sys
from pathlib import Path

import pytest

import usmm_lightning


def run_without(modules, code):
    """Run ``code`` in a process in which importing any of ``modules`` fails, and return its output."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); {code}"
    root = Path(__file__).parents[1]
    return subprocess.run([sys.executable, "-c", code], cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["--help"], "transfer"), (["transfer", "--help"], "--surrogates")]
)
def test_help_imports_no_torch(arguments, expected):
    assert expected in run_without(["torch"], f"from usmm_lightning.cli import main; main({arguments})")


def test_attack_imports_no_lightning():
    code = "from usmm_lightning import USMM, Classifier; print(USMM().passes)"
    assert run_without(["lightning", "pytorch_lightning", "torchmetrics"], code) == "150\n"


def test_subpackages_are_attributes_of_the_root():
    code = "import usmm_lightning as U; print(U.transforms.MixMask.__name__, U.metrics.Counts.__name__)"
    assert run_without([], code) == "MixMask Counts\n"


def test_every_exported_name_resolves():
    assert all(getattr(usmm_lightning, name) is not None for name in usmm_lightning.__all__)


def test_root_lists_the_exports_and_rejects_other_names():
    assert {"USMM", "USMMCallback", "trades_loss"} <= set(usmm_lightning.__all__) <= set(dir(usmm_lightning))
    with pytest.raises(AttributeError, match="no attribute 'Kernel'"):
        _ = usmm_lightning.Kernel


def test_every_export_has_a_docstring():
    exports = {name: getattr(usmm_lightning, name) for name in usmm_lightning.__all__}
    assert [name for name, value in exports.items() if callable(value) and not value.__doc__] == []
