"""Noticing that a module has changed, cheaply enough to do so at every training step."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from usmm_lightning.utils.modules import LIGHTNING_INTERNALS, MODULE_INTERNALS

# A larger container holds data and not settings, so only its identity is recorded.
MAX_ITEM_COUNT = 256


def get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in (module._parameters | module._buffers).items() if value is not None}


def _describe_value(value: Any) -> Any:
    return value if isinstance(value, int | float | str | None) else id(value)


class Snapshot:
    """One module's own state, without the values of its tensors.

    A copy of the module must be rebuilt if ``structure`` changes. ``settings`` are the attributes, also those inside
    containers and configuration objects, which the copy shares.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self._tensors = module, get_tensors(module)
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        self._types = self._read_types()
        self.structure = self._types, *module._modules.items(), *map(tuple, hooks), *self._tensors, *vars(module)
        # Views follow their dicts, so that is_current needs no loop in Python.
        registries = (module._modules, module._parameters, module._buffers)
        self._views: list[Iterable[Any]] = [*hooks, *(registry.values() for registry in registries)]
        self.settings: dict[Any, Any] = {}
        self._read_settings(module, vars(module), depth=2)
        self._items = list(chain.from_iterable(self._views))

    def _read_types(self) -> list[Any]:
        return [type(self.module), *[(tensor.shape, tensor.dtype) for tensor in self._tensors.values()]]

    def _read_settings(self, path: Any, values: dict[Any, Any], depth: int) -> None:
        self._views.append(values.values())
        for name in values.keys() - MODULE_INTERNALS - LIGHTNING_INTERNALS:
            value = values[name]
            items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
            self.settings[path, name] = _describe_value(value)
            if isinstance(value, list | tuple | set) and len(value) <= MAX_ITEM_COUNT:
                self.settings[path, name] = tuple(map(_describe_value, value))
                if not isinstance(value, tuple):
                    self._views.append(value)
            elif depth and isinstance(items, dict) and len(items) <= MAX_ITEM_COUNT:
                self._read_settings((path, name), items, depth - 1)

    def is_current(self) -> bool:
        """If it is False, a new snapshot may still be equal."""
        items = list(chain.from_iterable(self._views))
        return (
            len(items) == len(self._items) and all(map(is_, items, self._items)) and self._read_types() == self._types
        )
