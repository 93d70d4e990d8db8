"""Contexts that run a model and then restore it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from usmm_lightning.utils.modules import MODULE_INTERNALS
from usmm_lightning.utils.tensors import copy_tensors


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
        values = [module._buffers, *(attributes[name] for name in attributes.keys() - MODULE_INTERNALS)]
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
