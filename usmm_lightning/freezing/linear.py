"""A CPU linear layer on oneDNN with packed weights. On AMD's Zen 5, torch's own float32 product is half as fast."""

import torch
from torch import Tensor, nn

from usmm_lightning.freezing.layer import FrozenLayer, is_onednn_supported

# The rows that weights are laid out for. Any number works with that layout.
TYPICAL_ROWS = 1024


class FrozenLinear(FrozenLayer):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.in_features, self.out_features = linear.in_features, linear.out_features

    @staticmethod
    def supports(linear: nn.Linear) -> bool:
        # Without AVX-512 it is no faster than torch's own, and the packed copies would only cost memory.
        return is_onednn_supported(linear.weight) and torch.backends.cpu.get_cpu_capability() == "AVX512"

    def _multiply(self, x: Tensor, direction: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        if direction not in self._kernels:
            self._kernels[direction] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
        result: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.contiguous(), self._kernels[direction], bias, "none", [], ""
        )
        return result.detach()  # No longer a view, so the next layer may work on it in place.

    def compute_output(self, x: Tensor) -> Tensor:
        return self._multiply(x, "forward", self.weight, self.bias)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self._multiply(gradient, "backward", self.weight.T, None)
