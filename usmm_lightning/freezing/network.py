"""The fast path: a private copy of a network, rebuilt for input gradients and checked against the original."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usmm_lightning.freezing.compat import has_native_cpu_bfloat16
from usmm_lightning.freezing.folding import Pairs, Trace, rewrite_layers, trace_network
from usmm_lightning.freezing.layer import FrozenLayer
from usmm_lightning.utils.memory import is_out_of_memory
from usmm_lightning.utils.modules import enable_recurrent_backward, get_parameter_dtype
from usmm_lightning.utils.scores import extract_scores

logger = logging.getLogger(__name__)

# How far a rebuilt network's output may lie from the original's, relative to its norm.
EXACT_TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-3, 2e-2, 0.2
# In bfloat16, common ImageNet networks reach about 0.75 to 0.95, and weight-standardised ones about 0.4.
MIN_GRADIENT_COSINE = 0.6


def get_native_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes in it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and has_native_cpu_bfloat16()
    return torch.bfloat16 if native else torch.float32


def _copy_for_inference(network: nn.Module) -> nn.Module:
    # deepcopy refuses tensors that are part of a graph, such as the weight that weight_norm leaves on a layer.
    attached = (v for module in network.modules() for v in vars(module).values() if isinstance(v, Tensor) and v.grad_fn)
    memo = {id(tensor): tensor.detach().clone() for tensor in attached}
    with torch.inference_mode(False), torch.no_grad():
        duplicate = copy.deepcopy(network, memo).eval()
    for weight in duplicate.parameters():
        weight.requires_grad_(False)
    return duplicate


@dataclass(frozen=True)
class Variant:
    network: nn.Module
    dtype: torch.dtype
    layout: torch.memory_format

    @cached_property
    def layers(self) -> list[FrozenLayer]:
        return [layer for layer in self.network.modules() if isinstance(layer, FrozenLayer)]

    def clear_packed_weights(self) -> None:
        for layer in self.layers:
            layer.clear_packed_weights()

    def __call__(self, x: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return self.network(x.to(self.dtype).contiguous(memory_format=self.layout))


def _create_probe(shape: torch.Size) -> Tensor:
    """Fixed images, so that the choice of variant does not depend on what happens to be attacked first.

    There are two, because some views are valid only in a batch of one. They have texture and are exact in bfloat16. On
    a smooth image, rounding alone would change most gradients.
    """
    generator = torch.Generator().manual_seed(0)
    smooth = F.interpolate(torch.rand(2, shape[0], 8, 8, generator=generator), shape[1:], mode="bilinear")
    return (128 * (smooth + torch.rand(2, *shape, generator=generator))).ceil() / 256


def _run_probe(variant: Variant, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores and an input gradient, on the CPU."""
    x = probe.clone().requires_grad_()
    with enable_recurrent_backward(variant.network, x):
        scores = extract_scores(variant(x.clone()), len(x))
    (gradient,) = torch.autograd.grad(scores[:, 0].sum(), x)
    return scores.detach(), gradient.cpu().double().flatten()


def check_scores(scores: Tensor, expected: Tensor, variant: Variant, device: torch.device) -> None:
    scores, expected = scores.cpu().double(), expected.cpu().double()
    exact_tolerance = EXACT_TOLERANCE if device.type == "cpu" else TF32_TOLERANCE
    tolerance = HALF_TOLERANCE if variant.dtype.itemsize < 4 else exact_tolerance
    is_finite = expected.isfinite()  # A masked class has a score of -inf.
    if not (scores - expected)[is_finite].norm() <= tolerance * expected[is_finite].norm():
        raise ValueError(f"its scores differ from the model's by more than {tolerance} of their norm")


def _check_variant(variant: Variant, probe: Tensor, expected_scores: Tensor, expected_gradient: Tensor) -> None:
    scores, gradient = _run_probe(variant, probe)
    check_scores(scores, expected_scores, variant, probe.device)
    is_aligned = gradient @ expected_gradient >= MIN_GRADIENT_COSINE * gradient.norm() * expected_gradient.norm()
    if not is_aligned or gradient.any() != expected_gradient.any():
        raise ValueError(f"its input gradient has a cosine below {MIN_GRADIENT_COSINE} with the model's")


@contextmanager
def log_failure(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Any layer may reject a layout or dtype, in any way.
        logger.info("%s is not used: %r", description, error)


class OptimizedNetwork(nn.Module):
    """Runs ``source`` in the fastest variant whose outputs and input gradients match it."""

    source: nn.Module

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, got {dtype}.")
        self.dtype = dtype
        self.clear_variants()

    def _create_plain_network(self, device: torch.device) -> nn.Module:
        return self._copy_source().to(device)

    def _copy_source(self) -> nn.Module:
        return _copy_for_inference(self.source)

    def _register_variant(self, variant: Variant, pairs: Pairs) -> None:
        """Called with each accepted variant, and the pairs that were folded in it."""

    def clear_variants(self) -> None:
        self._variants_by_input: dict[tuple[torch.device, torch.Size], Variant] = {}
        self._traces: dict[tuple[torch.device, torch.Size], tuple[Tensor, Trace]] = {}  # with their probes
        self._variants_by_folding: dict[tuple[torch.device, Pairs], Variant] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights cannot be pickled.
        return {**vars(self), "_variants_by_input": {}, "_variants_by_folding": {}, "_traces": {}}

    def forward(self, x: Tensor) -> Any:
        variant = self.get_variant(x)
        try:
            return variant(x)
        except RuntimeError as error:  # A branch that the probe did not take may reject the layout or the dtype.
            if is_out_of_memory(error) or variant not in self._variants_by_folding.values():
                raise
            plain = self._create_plain_variant(x.device, x.dtype)
            output = plain(x)
            logger.info("The fast copy is no longer used: %r", error)
            self._variants_by_input[x.device, x.shape[1:]] = plain
            return output

    def get_variant(self, x: Tensor) -> Variant:
        key = (x.device, x.shape[1:])
        if key not in self._variants_by_input:
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
                self._variants_by_input[key] = self._build_variant(x.device, x.shape[1:], x.dtype)
        return self._variants_by_input[key]

    def _create_plain_variant(self, device: torch.device, input_dtype: torch.dtype) -> Variant:
        dtype = get_parameter_dtype(self.source) or input_dtype
        with torch.inference_mode(False):
            return Variant(self._create_plain_network(device), dtype, torch.contiguous_format)

    def _build_variant(self, device: torch.device, shape: torch.Size, input_dtype: torch.dtype) -> Variant:
        plain = self._create_plain_variant(device, input_dtype)
        if get_parameter_dtype(self.source):  # A function hides its weights, so they can be neither cast nor folded.
            with log_failure("A fast copy"):
                return self._find_fast_variant(plain, _create_probe(shape).to(device, plain.dtype)) or plain
        return plain

    def _find_fast_variant(self, plain: Variant, probe: Tensor) -> Variant | None:
        expected, device = _run_probe(plain, probe), probe.device
        trace, _ = trace_network(plain.network, probe.clone())
        self._traces[device, probe.shape[1:]], pairs = (probe, trace), trace.pairs
        if variant := self._variants_by_folding.get((device, pairs)):
            with log_failure("The copy for another image size"):
                _check_variant(variant, probe, *expected)
                return variant
        fastest_dtype = self.dtype or (get_native_dtype(device) if plain.dtype == torch.float32 else plain.dtype)
        forms = ((True, torch.channels_last), (False, torch.channels_last), (False, torch.contiguous_format))
        for dtype, (is_rewritten, layout) in product(dict.fromkeys([fastest_dtype, plain.dtype]), forms):
            with log_failure(f"The copy with {dtype=}, {layout=} and {is_rewritten=}"):
                variant = Variant(self._copy_source(), dtype, layout)
                if is_rewritten:
                    rewrite_layers(variant.network, pairs, dtype, device)
                else:
                    variant.network.to(device=device, dtype=dtype, memory_format=layout)  # type: ignore[call-overload]
                _check_variant(variant, probe, *expected)
                variant.clear_packed_weights()  # A batch needs other layouts than the probe.
                self._register_variant(variant, pairs if is_rewritten else frozenset())
                self._variants_by_folding[device, pairs] = variant
                return variant
        return None


class FrozenNetwork(OptimizedNetwork):
    """Computes what ``network`` computed when it was copied.

    The weights are not registered, so casts, optimisers and checkpoints of a module that holds it ignore them.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        with torch.inference_mode(False):
            vars(self)["source"] = _copy_for_inference(network).cpu()
