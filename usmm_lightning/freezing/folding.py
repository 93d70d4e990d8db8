"""Finding the BatchNorms that can be folded into a convolution, and rewriting a network's layers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from usmm_lightning.freezing import compat
from usmm_lightning.freezing.convolution import FrozenConv
from usmm_lightning.freezing.linear import FrozenLinear

Pairs = frozenset[tuple[str, str]]

# Exact types only: a subclass may compute something else, as weight standardisation does. timm's are named, so that
# freezing does not import timm.
_CONVOLUTIONS = {"torch.nn.modules.conv.Conv2d", "timm.layers.conv2d_same.Conv2dSame"}
_NORMS = {"torch.nn.modules.batchnorm.BatchNorm2d", "torch.nn.modules.batchnorm.SyncBatchNorm"}
_NORMS_WITH_ACTIVATION = {"timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct"}
_FROZEN: dict[str, Any] = {"torch.nn.modules.conv.Conv2d": FrozenConv, "torch.nn.modules.linear.Linear": FrozenLinear}
_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def _is_unmodified(module: nn.Module, kinds: set[str]) -> bool:
    hooked = has_hooks(module) or "forward" in vars(module)
    return f"{type(module).__module__}.{type(module).__name__}" in kinds and not hooked


def _is_fixed_norm(module: nn.Module) -> bool:
    return _is_unmodified(module, _NORMS | _NORMS_WITH_ACTIVATION) and module.running_var is not None


class _ReadCounter(TorchFunctionMode):
    """Counts the operations that read each tensor's values."""

    def __init__(self) -> None:
        super().__init__()
        self.count: Counter[int] = Counter()
        self.operations: list[tuple[Any, ...]] = []
        self._alive: list[Any] = []  # so that no id is reused

    def record(self, leaves: list[Any]) -> None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.count.update(map(id, tensors))
        self._alive += tensors

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves = compat.tree_leaves((args, kwargs))
        self.operations.append((getattr(func, "__name__", ""), *(v for v in leaves if isinstance(v, int | str))))
        if result is None or any(isinstance(leaf, Tensor) for leaf in compat.tree_leaves(result)):
            self.record(leaves)
        return result


class Trace(NamedTuple):
    """What a copy assumes of its network. ``operations`` are names with their integer and string arguments."""

    pairs: Pairs
    operations: list[tuple[Any, ...]]


def trace_network(network: nn.Module, x: Tensor) -> tuple[Trace, Any]:
    """Return the trace and the output of one call.

    The pairs name a convolution and a BatchNorm, where nothing else reads the convolution's output or weight. That
    holds for every input of this shape, unless the network reads values into Python and so may branch on them. Then
    there are no pairs.
    """
    outputs_by_layer: dict[str, list[Tensor]] = defaultdict(list)
    inputs_by_layer: dict[str, list[Tensor]] = defaultdict(list)
    hooks = []
    for name, module in network.named_modules():
        if _is_unmodified(module, _CONVOLUTIONS):
            hooks.append(module.register_forward_hook(lambda _, __, out, name=name: outputs_by_layer[name].append(out)))
        elif _is_fixed_norm(module):
            hooks.append(
                module.register_forward_pre_hook(lambda _, args, name=name: inputs_by_layer[name].extend(args))
            )
    try:
        with torch.no_grad(), _ReadCounter() as uses:
            output = network(x)
    finally:
        for hook in hooks:
            hook.remove()
    uses.record(compat.tree_leaves([output, getattr(output, "__dict__", None)]))
    branches_on_values = any(name in _READS_VALUES for name, *_ in uses.operations)
    readers = {tuple(map(id, inputs)): name for name, inputs in inputs_by_layer.items()}
    pairs = frozenset(
        (name, readers[ids])
        for name, outputs in outputs_by_layer.items()
        if not branches_on_values
        and (ids := tuple(map(id, outputs))) in readers
        and all(uses.count[output] == 1 for output in ids)
        and uses.count[id(network.get_submodule(name).weight)] == len(outputs)
    )
    return Trace(pairs, uses.operations), output


def compute_folding(pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Tensor, Tensor]]:
    """For each (convolution, BatchNorm), the weight factor and the bias of one convolution that equals both."""
    if not pairs:
        return []
    convs, norms = zip(*pairs, strict=True)
    means = [norm.running_mean for norm in norms]

    def get_values(layers: Sequence[Any], name: str, default: float) -> list[Tensor]:
        values = zip((getattr(layer, name) for layer in layers), means, strict=True)
        return [torch.full_like(mean, default) if value is None else value for value, mean in values]

    variances = compat.foreach_add([norm.running_var for norm in norms], [norm.eps for norm in norms])
    scales = compat.foreach_mul(compat.foreach_rsqrt(variances), get_values(norms, "weight", 1))
    shifts = compat.foreach_sub(get_values(norms, "bias", 0), compat.foreach_mul(means, scales))
    return [
        (scale.view(-1, 1, 1, 1), shift if conv.bias is None else shift + conv.bias * scale)
        for conv, scale, shift in zip(convs, scales, shifts, strict=True)
    ]


def rewrite_layers(network: nn.Module, pairs: Pairs, dtype: torch.dtype, device: torch.device) -> None:
    """Fold ``pairs``, cast, and swap in layers that are faster for input gradients. Changes ``network``."""
    swaps: dict[nn.Module, nn.Module] = {}
    layers: list[tuple[Any, Any]] = [(network.get_submodule(conv), network.get_submodule(norm)) for conv, norm in pairs]
    for (conv, norm), (factor, bias) in zip(layers, compute_folding(layers), strict=True):
        conv.weight, conv.bias = (nn.Parameter(value, requires_grad=False) for value in (conv.weight * factor, bias))
        swaps[norm] = norm.get_submodule("act") if _is_unmodified(norm, _NORMS_WITH_ACTIVATION) else nn.Identity()
    network.to(device=device, dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # Without AMX, torch's bf16 attention kernel takes three times as long as the plain products.
    slow_fused_attention = (device.type, dtype) == ("cpu", torch.bfloat16) and not compat.has_amx()
    for module in network.modules():
        for kind, frozen in _FROZEN.items():
            if _is_unmodified(module, {kind}) and frozen.supports(module):
                swaps[module] = frozen(module)
        if slow_fused_attention and getattr(module, "fused_attn", None) is True:  # timm's switch
            vars(module)["fused_attn"] = False
    for parent in list(network.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
