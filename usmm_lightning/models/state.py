"""Contexts that run a model and then restore it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from usmm_lightning.utils.tensors import copy_tensors

MODULE_INTERNALS = set(vars(nn.Module()))


def get_plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that are not part of every ``nn.Module``."""
    attributes = vars(module)
    return {name: attributes[name] for name in attributes.keys() - MODULE_INTERNALS}


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode and back through ``train()``, which a model may override."""
    flags = [(module, module.training) for module in model.modules()]
    for module, _ in flags:
        if module.training:
            module.train(False)
    try:
        yield
    finally:
        for module, training in flags:  # Parents come first, so each child then corrects its own subtree.
            if module.training != training:
                module.train(training)


@contextmanager
def without_weight_gradients(model: nn.Module) -> Iterator[None]:
    """Protect ``.grad`` from code that calls ``backward()``."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to a model's attributes, containers and buffers."""
    containers, tensors = [], []
    for module in model.modules():
        attributes = vars(module)
        values = [module._buffers, *get_plain_attributes(module).values()]
        containers += [(v, copy.copy(v)) for v in (attributes, *values) if type(v) in (dict, list)]
        values += module._buffers.values()
        tensors += [v.data for v in values if type(v) is torch.Tensor and not v.is_inference() and not v.is_sparse]
    tensors = [tensor for tensor in tensors if 0 not in tensor.stride()]  # An expanded tensor cannot be written.
    saved = [torch.empty_like(tensor) for tensor in tensors]
    copy_tensors(saved, tensors)
    try:
        yield
    finally:
        for container, content in containers:
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)
        copy_tensors(tensors, saved)


@contextmanager
def enable_recurrent_backward(model: nn.Module, x: torch.Tensor) -> Iterator[None]:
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
