"""Reusing CPU activation memory between chunks, without changing any allocator setting."""

from typing import Any

import torch
from torch import Tensor

# Below the 32 MiB that glibc serves from its heap, and above most gaps between activations. It is never written.
BLOCK_BYTES = 31 * 2**20


class HeapAnchor:
    """Holds one block above a model's activations for as long as the model exists.

    glibc returns the free top of its heap to the system, so each chunk would otherwise page-fault all its activations.
    """

    _block: Tensor | None = None

    def update(self) -> None:
        """Call it while the activations are alive."""
        # The first block of this size is mapped outside the heap; once it is freed, later ones are not.
        torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        block = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        if self._block is None or block.data_ptr() > self._block.data_ptr():
            self._block = block

    def __getstate__(self) -> dict[str, Any]:
        return {}
