"""Finding the scores or class indices in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _has_one_item_per_image(items: Sequence[Any], row_count: int) -> bool:
    """Otherwise ``items`` are several outputs for the whole batch, such as logits and features."""
    if not isinstance(items[0], Tensor | np.ndarray) or not items[0].ndim:
        return np.isscalar(items[0]) or isinstance(items[0], list | Tensor | np.ndarray)
    shapes = {getattr(item, "shape", None) for item in items}
    is_row = items[0].ndim == 1 or len(items[0]) == 1
    return isinstance(items, list) and len(items) == row_count and len(shapes) == 1 and is_row


def _find_tensor(output: Any, row_count: int) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out", "output") if key in output] or list(output)
        if len(keys) != 1 and keys[:1] != ["logits"]:
            raise TypeError(
                f"The model returned a dict with keys {list(output)}. Put its logits under 'logits'; embeddings and "
                "features need a classification head."
            )
        return _find_tensor(output[keys[0]], row_count)
    if hasattr(output, "logits"):
        return _find_tensor(output.logits, row_count)
    if isinstance(output, tuple | list) and output:
        if not _has_one_item_per_image(output, row_count):
            return _find_tensor(output[0], row_count)
        if isinstance(output[0], Tensor):
            return torch.stack([item.squeeze() for item in output])
    array = np.array(output)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The model must return scores or class indices, got {output!r:.80}.")
    tensor = torch.from_numpy(array if array.dtype.kind == "f" else array.astype(np.int64))
    return tensor.squeeze(1) if tensor.ndim == 3 else tensor


def extract_outputs(output: Any, row_count: int) -> Tensor:
    """Return scores shaped (row_count, classes), or class indices shaped (row_count,).

    ``output`` holds a tensor, an array or a list: alone, first in a tuple, or under ``logits``.
    """
    tensor = _find_tensor(output, row_count)
    if row_count == 1 and tensor.ndim < 2 and (tensor.is_floating_point() or not tensor.ndim):
        tensor = tensor.reshape(1, -1)  # squeeze() also drops the batch dimension of a single row.
    if not tensor.ndim or len(tensor) != row_count or any(size != 1 for size in tensor.shape[2:]):
        raise ValueError(
            f"The model must return logits shaped ({row_count}, classes) or {row_count} class indices, got shape "
            f"{tuple(tensor.shape)}. Features need a classification head."
        )
    tensor = tensor.reshape(row_count, -1)
    if tensor.is_floating_point():
        return tensor
    return tensor[:, 0].long() if tensor.shape[1] == 1 else tensor.float()  # Votes, or one-hot rows.


def extract_scores(output: Any, row_count: int) -> Tensor:
    """As ``extract_outputs``, but class indices are a TypeError."""
    scores = extract_outputs(output, row_count)
    if scores.ndim == 1:
        raise TypeError(
            "The model must return floating-point logits, got class indices. These have no gradient, so the model can "
            "only be scored as a victim of examples made on a surrogate."
        )
    return scores
