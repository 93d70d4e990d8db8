"""Callables as modules, and helpers for running any module."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

MODULE_INTERNALS = set(vars(nn.Module()))
# Lightning's bookkeeping, which does not affect a module's output.
LIGHTNING_INTERNALS = {"_trainer", "_fabric", "_device", "_current_fx_name", "_metric_attributes"}


class Function(nn.Module):
    """``owner`` is the module, if any, whose weights ``function`` uses."""

    def __init__(self, function: Callable[[Tensor], Any], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.function, self.dtype = function, dtype
        self.owner = getattr(function, "__self__", None)

    def forward(self, x: Tensor) -> Any:
        return self.function(x.to(self.dtype or x.dtype))


class ModuleCall(nn.Module):
    """Calls ``owner`` within ``context``: directly, by a method's name, or through a ``(module, x)`` function."""

    def __init__(
        self,
        owner: nn.Module,
        method: str | Callable[..., Any] | None,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__()
        self.owner, self.context = owner, context
        self.method = (method,)  # In a tuple, so that a callable module is not registered.

    def forward(self, x: Tensor) -> Any:
        (method,) = self.method
        with self.context():
            if method is None:
                return self.owner(x)
            return getattr(self.owner, method)(x) if isinstance(method, str) else method(self.owner, x)


def get_parameter_dtype(module: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), None)


@contextmanager
def enable_recurrent_backward(model: nn.Module, x: Tensor) -> Iterator[None]:
    """cuDNN's recurrent layers have a backward pass only in training mode, which without dropout equals eval mode."""
    modules = model.modules() if x.is_cuda and x.requires_grad else ()
    layers = [(module, module.dropout) for module in modules if isinstance(module, nn.RNNBase) and not module.training]
    for layer, _ in layers:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, dropout in layers:
            layer.training, layer.dropout = False, dropout
