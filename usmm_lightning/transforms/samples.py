"""Applies a batch function to the inputs that a torchvision pipeline passes."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_CALL_MODULES = ("torch.nn.modules.module", "usmm_lightning.transforms.")


def _is_called_by_container() -> bool:
    """Return whether a v2 container such as ``Compose`` called the current transform.

    A container expects all inputs back, whereas a direct call on a batch returns only the images. Their arguments are
    identical, so only the caller distinguishes them.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    caller = next((name for name in modules if not name.startswith(_CALL_MODULES)), None)
    return caller == "torchvision.transforms.v2._container"


def _is_tv_tensor(value: Any) -> bool:
    return type(value).__module__.startswith("torchvision.tv_tensors")


def _is_label(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_label, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim <= 2 and value.dtype.kind in "biuf"
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim <= 2)


def _apply_to_image(function: Callable[[Tensor, Tensor | None], Tensor], image: Any, label: Any) -> Any:
    if isinstance(image, Image.Image):
        from torchvision.transforms.v2 import functional  # Slow to import, and needed only here.

        return functional.to_pil_image(_apply_to_image(function, functional.pil_to_tensor(image), label))
    pixels = image.as_subclass(Tensor) / 255 if image.dtype == torch.uint8 else image.as_subclass(Tensor)
    labels = None if label is None else torch.as_tensor(label)
    if image.ndim == 3:
        result = function(pixels[None], None if labels is None else labels.reshape(1, -1))[0]
    else:
        result = function(pixels, labels)
    if image.dtype == torch.uint8:
        result = (result * 255).round().clamp(0, 255).to(torch.uint8)
    return result.as_subclass(type(image)) if _is_tv_tensor(image) else result


def _apply_to_sample(function: Callable[[Tensor, Tensor | None], Tensor], sample: Any) -> Any:
    """Return ``sample`` with its first image replaced by ``function(images, labels)``, in the same type and dtype."""
    leaves, structure = tree_flatten(sample)
    for leaf in leaves:
        if _is_tv_tensor(leaf) and type(leaf).__name__ != "Image":
            raise TypeError(f"This transform supports images and labels only, got {type(leaf).__name__}.")
    indices = [i for i, v in enumerate(leaves) if isinstance(v, Image.Image) or (isinstance(v, Tensor) and v.ndim > 2)]
    if not indices:
        found = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves]
        raise TypeError(f"Expected an image shaped (C, H, W) or a batch shaped (N, C, H, W), got {found}.")
    if isinstance(sample, dict):
        label = next((value for key, value in sample.items() if str(key).lower().startswith(("label", "target"))), None)
    else:
        label = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    leaves[indices[0]] = _apply_to_image(function, leaves[indices[0]], label if _is_label(label) else None)
    return tree_unflatten(leaves, structure)


def apply_to_inputs(function: Callable[[Tensor, Tensor | None], Tensor], x: Any, y: Any, *others: Any) -> Any:
    """Return the new images alone for a direct call on a plain batch, and otherwise all inputs, as v2 does."""
    if y is None and not others:
        return _apply_to_sample(function, x)
    if isinstance(x, Tensor) and x.ndim == 4 and not (others or _is_tv_tensor(x) or _is_called_by_container()):
        return _apply_to_image(function, x, y)
    return _apply_to_sample(function, (x, y, *others))
