"""Operations on many tensors at once."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def copy_tensors(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copy each source into its target. On CUDA, a group with equal dtypes and matching strides is one kernel."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        group = groups[target.device, target.dtype, source.dtype, target.stride() == source.stride()]
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)
