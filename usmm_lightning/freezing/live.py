"""The fast path for a model that is still training: a copy whose weights are refreshed in place."""

import copy
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor, nn

from usmm_lightning.freezing.folding import Pairs, compute_folding
from usmm_lightning.freezing.layer import FrozenLayer
from usmm_lightning.freezing.network import OptimizedNetwork, Variant
from usmm_lightning.utils.modules import MODULE_INTERNALS, ModuleCall
from usmm_lightning.utils.tensors import copy_tensors

# Attributes in which the copy deliberately differs.
_OWN_ATTRIBUTES = MODULE_INTERNALS | {"fused_attn", "_flat_weights", "_flat_weight_refs", "_dtype"}


def _is_metric(module: nn.Module) -> bool:
    """Metrics change at every step and are no part of the output. By name, so that attacks import no torchmetrics."""
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)


def _clone_module(module: nn.Module, clones: dict[nn.Module, nn.Module]) -> nn.Module:
    """Copy the module tree, its tensors and its containers. Other attributes may be large or hold a Trainer."""
    if module not in clones:
        clones[module] = clone = object.__new__(type(module))
        vars(clone).update(
            {k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()}
        )
        for name, weight in module._parameters.items():
            clone._parameters[name] = None if weight is None else nn.Parameter(weight.detach().clone(), False)
        clone._buffers.update({name: value.clone() for name, value in module._buffers.items() if value is not None})
        for name, child in module._modules.items():
            clone._modules[name] = None if child is None or _is_metric(child) else _clone_module(child, clones)
    return clones[module]


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in (module._parameters | module._buffers).items() if value is not None}


def _describe_structure(module: nn.Module) -> tuple[Any, ...]:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    tensors = ((name, value.shape, value.dtype) for name, value in _get_tensors(module).items())
    return id(module), *map(tuple, hooks), *tensors


@dataclass
class _Link:
    """How to update one variant from the source."""

    clones: dict[nn.Module, nn.Module]
    pairs: list[tuple[nn.Module, nn.Module]]
    layers: list[FrozenLayer]

    def refresh(self) -> None:
        folded = {module for pair in self.pairs for module in pair}
        sources: list[Tensor] = []
        targets: list[Any] = []
        for (conv, _), (factor, bias) in zip(self.pairs, compute_folding(self.pairs), strict=True):
            torch.mul(conv.weight, factor, out=self.clones[conv].weight)  # type: ignore[arg-type]
            sources.append(bias)
            targets.append(self.clones[conv].bias)
        for module, clone in self.clones.items():
            vars(clone).update({name: vars(module)[name] for name in vars(module).keys() - _OWN_ATTRIBUTES})
            for name, value in ({} if module in folded else _get_tensors(module)).items():
                sources.append(value)
                targets.append(clone._parameters[name] if name in clone._parameters else clone._buffers[name])
        copy_tensors(targets, sources)
        for layer in self.layers:
            layer.clear_packed_weights()


class LiveNetwork(OptimizedNetwork):
    """Computes what ``source`` computed at the last ``refresh``. The source's weights and statistics are only read."""

    source: ModuleCall

    def __init__(self, source: ModuleCall) -> None:
        super().__init__(None)
        self.source = source
        self._links: dict[nn.Module, _Link] = {}
        self._structure: list[tuple[Any, ...]] = []

    @override
    def _create_plain_network(self, device: torch.device) -> nn.Module:
        return self.source

    @override
    def _copy_source(self) -> nn.Module:
        clones: dict[nn.Module, nn.Module] = {}
        # The copy has its own dtype, so it runs without the Trainer's autocast.
        network = ModuleCall(_clone_module(self.source.owner, clones), *self.source.method).eval()
        self._clones = clones
        return network

    @override
    def _register_variant(self, variant: Variant, pairs: Pairs) -> None:
        modules = [(self.source.get_submodule(conv), self.source.get_submodule(norm)) for conv, norm in pairs]
        self._links[variant.network] = _Link(self._clones, modules, variant.layers)

    @torch.no_grad()
    def refresh(self, verify: bool = False) -> None:
        """Read the source's current weights. A change of structure discards the copies."""
        structure = [_describe_structure(module) for module in self.source.modules()]
        if structure != self._structure:
            self._structure, self._links = structure, {}
            self.clear_variants()
        for link in self._links.values():
            link.refresh()
