"""Inspecting the tensors and operators of a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from usmm_lightning.transforms.rows import Lookup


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
