"""Access to a classifier's layers by name, on the module that really runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.models.classifier import Classifier


def _get_search_module(model: Classifier, x: Tensor) -> nn.Module:
    if members := getattr(model, "members", None):
        return nn.ModuleList(_get_search_module(member, x) for member in members)
    return model.get_search_module(x)


def get_layers(model: Classifier, x: Tensor) -> dict[str, nn.Module]:
    """Return the submodules that run on images like ``x``, by name. An ensemble's start with the member's index."""
    return {name: layer for name, layer in _get_search_module(model, x).named_modules(remove_duplicate=False) if name}


def match_layer_names(names: Iterable[str], suffix: str) -> list[str]:
    """Return the names whose last components are ``suffix``."""
    return [name for name in names if name == suffix or name.endswith(f".{suffix}")]


def find_layer(layers: Mapping[str, nn.Module], name: str) -> nn.Module:
    """Return the layer with that full name or, failing that, the only one whose name ends with it."""
    matches = [name] if name in layers else match_layer_names(layers, name)
    if len(matches) > 1:
        raise ValueError(f"Layer name {name!r} is ambiguous: it matches {', '.join(matches[:5])}. Use a full name.")
    if not matches:
        similar = ", ".join(get_close_matches(name, layers, cutoff=0)) or "none, since it is not an nn.Module"
        raise ValueError(f"The model has no layer named {name!r}. Its most similar layer names: {similar}.")
    return layers[matches[0]]


@contextmanager
def hook_layers(model: Classifier, x: Tensor, hooks: Mapping[str, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Replace each named layer's output with ``hook(output)``, for forward passes on images like ``x``.

    Raises:
        ValueError: If a name matches no layer, or several.
        RuntimeError: On exit, if a hook was never called.
    """
    called = set()

    def call_hook(name: str, _layer: nn.Module, _arguments: Any, output: Any) -> Any:
        called.add(name)
        is_sequence = isinstance(output, tuple | list)
        features = output[0] if is_sequence else output
        if not isinstance(features, Tensor):
            raise TypeError(f"Layer {name!r} must return a tensor, alone or first in a tuple, got {type(output)}.")
        return type(output)([hooks[name](features), *output[1:]]) if is_sequence else hooks[name](features)

    layers = get_layers(model, x) if hooks else {}
    with ExitStack() as stack:
        for name in hooks:
            stack.callback(find_layer(layers, name).register_forward_hook(partial(call_hook, name)).remove)
        yield
    if uncalled := [name for name in hooks if name not in called]:
        raise RuntimeError(
            f"The hook on {', '.join(uncalled)} never fired: {model.name}'s forward pass does not call that layer. "
            "Name a layer that runs in eval mode."
        )


@contextmanager
def capture_features(model: Classifier, x: Tensor, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives each named layer's latest output when ``model`` runs on images like ``x``.

    In a frozen model, a convolution's output includes the BatchNorm that was folded into it.
    """
    features: dict[str, Tensor] = {}

    def store(name: str, output: Tensor) -> Tensor:
        features[name] = output
        return output.clone()  # The next layer may work in place.

    with hook_layers(model, x, {name: partial(store, name) for name in names}):
        yield features


def run_probe(model: Classifier, x: Tensor) -> None:
    """Run one image as an attack would, so that hooks can record the network's structure.

    A classifier's first such pass may run twice, to find a memory layout, so run one before counting operations.
    """
    model(x[:1].detach().requires_grad_().clone())


def trace_layers(model: Classifier, x: Tensor) -> dict[str, Tensor]:
    """Return one image's output of each layer that runs exactly once, in order of completion."""
    outputs: dict[str, Tensor] = {}
    call_counts: Counter[str] = Counter()

    def record(name: str, _layer: nn.Module, _arguments: Any, output: Any) -> None:
        call_counts[name] += 1
        if isinstance(output, Tensor):
            outputs[name] = output.detach()

    run_probe(model, x)
    with ExitStack() as stack:
        for name, layer in get_layers(model, x).items():
            if not isinstance(layer, torch.jit.ScriptModule):  # TorchScript does not support hooks.
                stack.callback(layer.register_forward_hook(partial(record, name)).remove)
        run_probe(model, x)
    return {name: output for name, output in outputs.items() if call_counts[name] == 1}
