"""Recognising that a device has run out of memory."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    # Apple's MPS raises a plain RuntimeError, which only its message identifies.
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)
