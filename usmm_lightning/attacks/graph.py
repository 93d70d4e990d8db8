"""Replaying a step as a CUDA graph, where launching its kernels takes longer than running them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from usmm_lightning.attacks.step import StepInputs, StepState
from usmm_lightning.models import Classifier
from usmm_lightning.models.freezing.folding import has_hooks
from usmm_lightning.models.freezing.network import OptimizedNetwork
from usmm_lightning.models.state import get_host_random_state
from usmm_lightning.transforms.rows import Lookup

EAGER_STEPS = 3  # Capturing costs about two steps, so a step that does not recur is never captured.
MAX_GRAPHS = 16
MAX_PIXELS = 96 * 224 * 224  # Larger steps keep the GPU busy, and a graph would only reserve memory.

StepFunction = Callable[[StepInputs, StepState], StepState]


class SynchronizationDetector(TorchDispatchMode):
    """Records the operations that read a tensor on the host, or that mix devices."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_values = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
        if reads_values or len({tensor.device for tensor in tensors if tensor.ndim and tensor.numel()}) > 1:
            self.operations.append(str(func))
        return result


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild ``value`` with ``function`` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Lookup):
        table = value.table
        if (base := table._base) is not None and table.numel() > base.numel():  # overlapping windows of one stream
            return Lookup(function(base).as_strided(table.shape, table.stride()), function(value.index))
        return Lookup(function(table), function(value.index))
    if isinstance(value, dict):
        return type(value)({key: map_tensors(function, item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _flatten(value: Any, tensors: list[Tensor], signature: list[Any]) -> None:
    """List the tensors in the order of ``map_tensors``, and everything about ``value`` that a graph fixes."""
    if isinstance(value, Lookup):
        map_tensors(lambda tensor: _flatten(tensor, tensors, signature) or tensor, value)  # type: ignore[func-returns-value]
    elif isinstance(value, Tensor):
        tensors.append(value)
        signature.append((value.shape, value.dtype))
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            _flatten(item, tensors, signature)
    else:
        signature.append(repr(value))


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: StepState

    def replay(self, tensors: list[Tensor]) -> StepState:
        torch._foreach_copy_(self.inputs, tensors)
        self.graph.replay()
        # Graphs share memory, so the next replay overwrites the output.
        state: StepState = map_tensors(Tensor.clone, self.output)
        return state


class GraphCache:
    """One model's captured steps. Each key maps to a graph, a count of eager runs, or None if it cannot be captured."""

    def __init__(self, revision: object) -> None:
        self.revision = revision
        self._entries: dict[object, _Graph | int | None] = {}
        self._pool: Any = None

    @property
    def graph_count(self) -> int:
        return sum(isinstance(entry, _Graph) for entry in self._entries.values())

    def run(self, key: object, step: StepFunction, inputs: StepInputs, state: StepState) -> StepState:
        tensors: list[Tensor] = []
        signature = [key, torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled("cuda")]
        _flatten((inputs, state), tensors, signature)
        entry = self._entries.get(key := tuple(signature), 0)
        if isinstance(entry, _Graph):
            return entry.replay(tensors)
        if entry is None or self.graph_count >= MAX_GRAPHS:
            return step(inputs, state)
        if entry < EAGER_STEPS - 1:
            self._entries[key] = entry + 1
            return step(inputs, state)
        self._entries[key] = None
        host_state = get_host_random_state()
        with SynchronizationDetector() as detector:
            result = step(inputs, state)
        if not detector.operations and host_state == get_host_random_state():
            self._entries[key] = self._capture(step, inputs, state)
        return result

    def _capture(self, step: StepFunction, inputs: StepInputs, state: StepState) -> _Graph | None:
        arguments, tensors = map_tensors(Tensor.clone, (inputs, state)), list[Tensor]()
        _flatten(arguments, tensors, [])
        graph, device = torch.cuda.CUDAGraph(), tensors[0].device
        if self._pool is None:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # Loader threads may use the GPU.
                try:
                    output = step(*arguments)
                finally:
                    graph.capture_end()
        except RuntimeError:  # such as too little memory; the eager step still works
            self._pool = None
            return None
        return _Graph(graph, tensors, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (None,)


def get_graph_cache(model: Classifier, x: Tensor, row_count: int) -> GraphCache | None:
    """None unless the step is small, and runs on private copies whose Python code has no hooks."""
    if not x.is_cuda or x.device.index != torch.cuda.current_device():
        return None
    revision = []
    for member in getattr(model, "members", [model]):
        height, width = member.size or x.shape[2:]
        if row_count * height * width > MAX_PIXELS or not isinstance(member.module, OptimizedNetwork):
            return None
        modules = list(member.get_search_module(x).modules())
        if modules[0] is getattr(member.network, "owner", None) or any(map(has_hooks, [member, *modules])):
            return None
        revision.append(member.module.revision)
    cache = model.runtime.graphs
    if not isinstance(cache, GraphCache) or cache.revision != revision:
        cache = model.runtime.graphs = GraphCache(revision)
    return cache
