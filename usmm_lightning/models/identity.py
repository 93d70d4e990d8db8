"""What makes a model the same model: one walk over its structure, code, settings and tensors."""

import copyreg
import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from usmm_lightning.utils.hashing import compute_hash
from usmm_lightning.utils.modules import LIGHTNING_INTERNALS

MAX_VISITED_OBJECTS = 500_000

# Their code is identified by name. Any other code is read.
_LIBRARIES = {"torch", "torchvision", "torchmetrics", "timm", "transformers", "numpy", "usmm_lightning"}
_LIBRARIES |= {"lightning", "pytorch_lightning", *sys.stdlib_module_names}
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic)
_TORCH_SCALARS = (torch.dtype, torch.device, torch.memory_format, torch.layout, torch.qscheme)
# State that does not affect an eval-mode output. The last two are Classifier's.
_IGNORED_ATTRIBUTES = LIGHTNING_INTERNALS | {"training", "_call_cache", "_user_import"}


class Identity(NamedTuple):
    """``digest`` is None if part of the model cannot be read. ``weights`` are its parameters and packed weights."""

    digest: str | None
    weights: list[Tensor]


def _is_library_code(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _get_function_parts(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    if _is_library_code(function):
        return [function.__module__, function.__qualname__, *cells]
    used_globals = {n: function.__globals__[n] for n in _iterate_names(function.__code__) if n in function.__globals__}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used_globals, *cells]


def _get_parts(value: Any) -> list[Any] | None:
    """The objects that determine ``value``, or None if it is opaque."""
    if isinstance(value, nn.Module):
        if isinstance(original := value._modules.get("_orig_mod"), nn.Module):  # torch.compile's wrapper
            return [original]
        # Hooks are keyed by a process-wide counter, so only their order counts.
        items = ((k, v) for k, v in vars(value).items() if k not in _IGNORED_ATTRIBUTES)
        return [type(value), *((k, list(v.values()) if "_hooks" in k and isinstance(v, dict) else v) for k, v in items)]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, type):
        if _is_library_code(value):
            return [value.__module__, value.__qualname__]
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith(("__", "_abc_"))}
        return [value.__qualname__, members, *value.__bases__]
    if isinstance(value, FunctionType):
        return _get_function_parts(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__, value.__self__]
    if isinstance(value, torch.ScriptObject):  # the packed weights of a quantised layer
        return [value.__getstate__()] if value._has_method("__getstate__") else None  # type: ignore[attr-defined]
    if hasattr(value, "__objclass__"):  # a method of a built-in type, such as Tensor.relu
        return [value.__qualname__]
    # Any other object is what pickling would save of it.
    try:
        reduce = copyreg.dispatch_table.get(type(value), lambda item: item.__reduce_ex__(2))
        return None if isinstance(value, Iterator) else [type(value), *reduce(value)[1:3]]
    except (TypeError, RuntimeError):
        return None


def compute_identity(model: object) -> Identity:
    hasher, is_complete = hashlib.sha256(), True
    weights: list[Tensor] = []
    visited: dict[int, tuple[int, Any]] = {}  # Holds each object, so that no id is reused.
    stack = [model]
    while stack and len(visited) < MAX_VISITED_OBJECTS:
        value = stack.pop()
        if isinstance(value, _SCALARS + _TORCH_SCALARS):
            token = repr(value)
        elif id(value) in visited and not isinstance(value, tuple):
            token = f"reference {visited[id(value)][0]}"
        else:
            if not isinstance(value, tuple):  # Equal tuples may or may not be one object.
                visited[id(value)] = len(visited), value
            if isinstance(value, Tensor):
                if isinstance(value, nn.Parameter) or value.is_quantized:
                    weights.append(value)
                is_lazy = nn.parameter.is_lazy(value) or value.is_meta
                token, is_complete = "" if is_lazy else compute_hash([value]), is_complete and not is_lazy
            else:
                parts = _get_parts(value)
                is_complete &= parts is not None
                stack += reversed(parts or [])
                token = f"{type(value).__name__} of {len(parts or [])}"
        hasher.update(token.encode(errors="backslashreplace") + b"\0")
    return Identity(hasher.hexdigest()[:24] if is_complete and not stack else None, weights)
