"""Content hashes."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def compute_hash(tensors: Iterable[Tensor], *context: object) -> str:
    """A hash of the tensors' contents and of the ``repr`` of ``context``."""
    hasher = hashlib.sha256(repr(context).encode())
    for tensor in tensors:
        hasher.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        if tensor.is_quantized or tensor.layout != torch.strided:
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        values = tensor.detach().cpu().contiguous()
        hasher.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:24]
