"""Every preset's step is free of host synchronisation and data-dependent control flow."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.attacks.surrogates import build_hybrid_network
from tests.attacks.tracing import SynchronizationDetector, map_tensors
from tests.support import create_images
from usmm_lightning import PRESETS, Classifier, make_attack
from usmm_lightning.attacks.step import Step

# Between them they have partners, a warp, a smoothed derivative, attention noise, a memory and an estimator's history.
TRACED_PRESETS = ["usmm", "strongtransfer", "fpr", "mef"]


@pytest.fixture
def recorded_step(name, monkeypatch):
    """A preset's step as a function of tensors alone, and those tensors at the second step."""
    calls, run_step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *args: calls.append(args) or run_step(*args))
    model = Classifier(build_hybrid_network().requires_grad_(False), 0.5, 0.2).eval()
    options = {"samples": 1} if hasattr(PRESETS[name], "samples") else {}
    make_attack(name, steps=2, copies=1, **options)(model, *create_images(2))
    step, inputs, state, chunk_size = calls[-1]
    tensors = []
    map_tensors(lambda tensor: tensors.append(tensor.clone()) or tensor, (inputs, state))

    def run(*values):
        remaining = iter(values)
        return run_step(step, *map_tensors(lambda _: next(remaining), (inputs, state)), chunk_size)[:3]

    return run, tensors


@pytest.mark.parametrize("name", sorted(set(PRESETS) - {"randomnoise"}))
def test_step_reads_no_tensor_on_the_host_and_modifies_no_argument(recorded_step):
    run, tensors = recorded_step
    originals = [tensor.clone() for tensor in tensors]
    with SynchronizationDetector() as detector:
        run(*tensors)
    assert not detector.operations
    torch.testing.assert_close(tensors, originals, rtol=0, atol=0)


@pytest.mark.parametrize("name", TRACED_PRESETS)
def test_step_traces_without_values_and_its_graph_compiles_and_runs_on_fake_cuda_tensors(recorded_step):
    run, tensors = recorded_step
    expected = run(*tensors)
    # Dynamo cannot register layer hooks, and autograd needs a driver even for fake CUDA tensors. So the step is first
    # traced, without values, to its forward and backward operators.
    traced = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(traced, fullgraph=True, backend="eager")(*tensors), expected)

    class CudaInterpreter(torch.fx.Interpreter):
        def run_node(self, node):
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda"))
            value = super().run_node(node)
            is_input = node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor)
            return (
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
                if is_input
                else value
            )

    with FakeTensorMode(allow_non_fake_inputs=True):
        results = CudaInterpreter(traced).run(*tensors)
    assert [(result.device.type, result.shape) for result in results] == [("cuda", value.shape) for value in expected]


@pytest.mark.parametrize(
    ("function", "synchronizes"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.nonzero(), True),
        (lambda x: x.to("meta"), True),
        (lambda x: x[x.argmax()[None]] * 2, False),
    ],
)
def test_detector_finds_host_reads(function, synchronizes):
    x = torch.rand(4)
    with SynchronizationDetector() as detector:
        function(x)
    assert bool(detector.operations) == synchronizes
