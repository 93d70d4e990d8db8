"""bfloat16 arithmetic on float32 kernels, for measuring its effect on a processor that lacks it."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm}


class EmulatedBfloat16(TorchDispatchMode):
    """Does what the hardware does: exact products of bfloat16 values, summed in float32 and rounded once.

    Only the order of the sums differs. All other operations run in torch's own bfloat16.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        return tree_map_only(Tensor, Tensor.bfloat16, func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {}))
