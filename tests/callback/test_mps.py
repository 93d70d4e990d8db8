"""Apple GPUs, which accelerator="auto" selects on every Mac, tested by recording a run's operators on the CPU."""

from importlib.resources import files

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import Module, create_data_loader, create_images, create_network, create_trainer
from usmm_lightning import USMMCallback


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten":
            self.names.add(operator.name().removeprefix("aten::"))
        return operator(*args, **kwargs or {})


def list_operators_without_mps_kernel():
    """From torch's own table of kernels, since a build without MPS registers none."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def has_kernel(entry):
        backends = {backend.strip() for key in entry.get("dispatch", {}) for backend in key.split(",")}
        if "MPS" in backends or any(name.startswith("Composite") and "Nested" not in name for name in backends):
            return True
        if "structured_delegate" in entry:
            return has_kernel(entries[entry["structured_delegate"]])
        return not backends and "ufunc_inner_loop" not in entry

    return {name for name, entry in entries.items() if not has_kernel(entry)}


def test_default_run_uses_only_operators_with_an_mps_kernel_and_blocking_copies(monkeypatch):
    non_blocking_flags, move = [], torch.Tensor.to

    def record_move(tensor, *args, **options):
        non_blocking_flags.append(options.get("non_blocking", False))
        return move(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", record_move)
    surrogate = create_network(1).double()  # In float32 the fast copy would use the CPU's own operators.
    callback = USMMCallback(surrogates=["live", surrogate], train_fraction=0.5)
    with OperatorRecorder() as recorder:
        create_trainer(callback).fit(Module(), create_data_loader(*create_images(24)), create_data_loader(batch_size=8))
    unsupported = list_operators_without_mps_kernel()
    assert "mkldnn_max_pool2d" in unsupported
    assert "grid_sampler_2d" in recorder.names
    assert sorted(recorder.names & unsupported) == []
    assert set(non_blocking_flags) == {False}
