"""A CPU linear layer on oneDNN with packed weights. On AMD's Zen 5, torch's own float32 product is half as fast."""

import torch
from torch import Tensor, nn

from usmm_lightning.freezing.compat import PackedLinear, is_onednn_supported
from usmm_lightning.freezing.layer import FrozenLayer


class FrozenLinear(FrozenLayer):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.in_features, self.out_features = linear.in_features, linear.out_features

    @staticmethod
    def supports(linear: nn.Linear) -> bool:
        # Without AVX-512 it is no faster than torch's own, and the packed copies would only cost memory.
        return is_onednn_supported(linear.weight) and torch.backends.cpu.get_cpu_capability() == "AVX512"

    def _create_forward_kernel(self, x: Tensor) -> PackedLinear:
        return PackedLinear(self.weight, self.bias)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if "backward" not in self._kernels:
            self._kernels["backward"] = PackedLinear(self.weight.T, None)
        return self._kernels["backward"](gradient)
