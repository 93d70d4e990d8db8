"""Finding the scores in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def extract_scores(output: Any, rows: int) -> Tensor:
    """The (rows, classes) tensor in a tensor, tuple, dict or object with ``.logits``."""
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out", "output") if key in output] or list(output)
        if len(keys) != 1 and keys[:1] != ["logits"]:
            raise TypeError(f"The model returned a dict with keys {list(output)}. Put its logits under 'logits'.")
        return extract_scores(output[keys[0]], rows)
    if hasattr(output, "logits"):
        return extract_scores(output.logits, rows)
    if isinstance(output, tuple | list) and output:
        return extract_scores(output[0], rows)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"The model must return floating-point logits, got {kind}.")
    if rows == 1 and output.ndim < 2:  # squeeze() also drops the batch dimension of a single row
        return output.reshape(1, -1)
    if not output.ndim or len(output) != rows or any(size != 1 for size in output.shape[2:]):
        raise ValueError(f"The model must return logits shaped ({rows}, classes), got {tuple(output.shape)}.")
    return output.reshape(rows, -1)
