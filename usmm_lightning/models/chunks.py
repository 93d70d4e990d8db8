"""How many rows go through a model at once."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from usmm_lightning.models.classifier import Classifier
from usmm_lightning.utils.labels import predict_from_logits
from usmm_lightning.utils.memory import is_out_of_memory

# Pixels per model call. On a CPU a small chunk keeps activations in the cache; a GPU needs many rows to be busy.
# Both are fixed, so that timing cannot change a seeded result.
CPU_PIXELS = 8 * 224 * 224
GPU_PIXELS_PER_GIB = 3 * 224 * 224
MAX_CPU_ROWS, MAX_GPU_ROWS, MAX_GPU_GIB = 256, 4096, 64


def get_default_chunk_size(model: Classifier, x: Tensor) -> int:
    height, width = model.size or x.shape[2:]
    # An image that the model shrinks costs only its copies, which are far smaller than a network's activations.
    pixels = max(height * width * len(getattr(model, "members", [model])), x.shape[2] * x.shape[3] // 16)
    if x.device.type != "cuda":
        return max(1, min(CPU_PIXELS // pixels, MAX_CPU_ROWS))
    gib = min(torch.cuda.get_device_properties(x.device).total_memory // 2**30, MAX_GPU_GIB)
    return max(1, min(GPU_PIXELS_PER_GIB * gib // pixels, MAX_GPU_ROWS))


def retry_on_oom[T](compute: Callable[[int], T], chunk_size: int) -> tuple[T, int]:
    """``compute(chunk_size)`` and the size that worked, halving it while the device runs out of memory."""
    while chunk_size > 1:
        try:
            return compute(chunk_size), chunk_size
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            chunk_size //= 2
    return compute(1), 1


def _split_evenly(total: int, max_length: int) -> Iterator[slice]:
    parts = -(-total // max_length)
    return (slice(total * part // parts, total * (part + 1) // parts) for part in range(parts))


def iterate_chunks(image_count: int, copies: int, chunk_size: int) -> Iterator[tuple[slice, slice]]:
    """(images, their rows) with at most ``chunk_size`` rows each: whole images, or some copies of one.

    Such a chunk's gradients add up by a plain sum, which unlike a scatter is deterministic on every device.
    """
    for group in _split_evenly(image_count, max(1, chunk_size // copies)):
        for part in _split_evenly(copies, chunk_size):
            yield group, slice(group.start * copies + part.start, (group.stop - 1) * copies + part.stop)


@torch.no_grad()
def _iterate_outputs(model: Classifier, x: Tensor, chunk_size: int | None) -> Iterator[Tensor]:
    options = {"allow_indices": True} if type(model).forward is Classifier.forward else {}
    for part in _split_evenly(len(x), chunk_size or get_default_chunk_size(model, x)):
        yield model(x[part].clone(), **options)  # A model may write into its input.


def compute_outputs(model: Classifier, x: Tensor, chunk_size: int | None = None) -> Tensor:
    """Return the model's logits, or its class indices if it returns those, computed a chunk at a time."""
    return torch.cat(list(_iterate_outputs(model, x, chunk_size)))


@torch.no_grad()
def compute_logits(model: Classifier, x: Tensor, chunk_size: int | None = None) -> Tensor:
    parts = _split_evenly(len(x), chunk_size or get_default_chunk_size(model, x))
    return torch.cat([model(x[part].clone()) for part in parts])


def predict_classes(model: Classifier, x: Tensor, chunk_size: int | None = None) -> Tensor:
    """Return each image's class, or ``NO_CLASS`` where its scores are NaN or its index is negative."""
    chunks = _iterate_outputs(model, x, chunk_size)
    return torch.cat([outputs if outputs.ndim == 1 else predict_from_logits(outputs) for outputs in chunks])
