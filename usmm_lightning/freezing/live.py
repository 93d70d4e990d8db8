"""The fast path for a model that is still training: a copy whose weights are refreshed in place."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor, nn

from usmm_lightning.freezing.folding import Pairs, Trace, compute_folding, trace_network
from usmm_lightning.freezing.network import OptimizedNetwork, Variant, check_scores, log_failure
from usmm_lightning.freezing.snapshot import Snapshot, get_tensors
from usmm_lightning.utils.modules import MODULE_INTERNALS, ModuleCall
from usmm_lightning.utils.scores import extract_scores
from usmm_lightning.utils.tensors import copy_tensors

# Attributes in which the copy deliberately differs.
_OWN_ATTRIBUTES = MODULE_INTERNALS | {"fused_attn", "_flat_weights", "_flat_weight_refs", "_dtype"}

# A verification costs about three forward passes of two images. This many refreshes make that negligible.
VERIFICATION_INTERVAL = 50
# A setting that has changed this often without effect, such as a step counter, is left to the regular verifications.
MAX_HARMLESS_CHANGES = 32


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


@dataclass
class _Link:
    """How to update one variant from the source."""

    clones: dict[nn.Module, nn.Module]
    pairs: list[tuple[nn.Module, nn.Module]]
    variant: Variant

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
            for name, value in ({} if module in folded else get_tensors(module)).items():
                sources.append(value)
                targets.append(clone._parameters[name] if name in clone._parameters else clone._buffers[name])
        copy_tensors(targets, sources)
        self.variant.clear_packed_weights()


class LiveNetwork(OptimizedNetwork):
    """Computes what ``source`` computed at the last ``refresh``. The source's weights and statistics are only read.

    Folding and the layout hold only for the operations that the source ran when the copy was built. So after any
    setting has changed, and at regular intervals, the source is traced again, and the copy is rebuilt if the trace or
    the scores differ.
    """

    source: ModuleCall

    def __init__(self, source: ModuleCall) -> None:
        super().__init__(None)
        self.source = source
        self._snapshots: list[Snapshot] = []
        self._change_counts: Counter[Any] = Counter()
        self._refresh_count = 0

    @override
    def clear_variants(self) -> None:
        super().clear_variants()
        self._links: dict[nn.Module, _Link] = {}
        self._needs_verification = False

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
        self._links[variant.network] = _Link(self._clones, modules, variant)

    @override
    def get_variant(self, x: Tensor) -> Variant:
        if self._needs_verification:  # Not in refresh, where the source may be in training mode.
            self._needs_verification = False
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                if not all(self._is_current(self._variants_by_input[k], *v) for k, v in self._traces.items()):
                    self.clear_variants()
                    self._change_counts.clear()
        return super().get_variant(x)

    def _is_current(self, variant: Variant, probe: Tensor, expected_trace: Trace) -> bool:
        with log_failure("The outdated copy"):
            trace, output = trace_network(self.source, probe.clone())
            if trace != expected_trace:
                raise ValueError("the module now runs other operations")
            if variant.network is not self.source:
                scores, expected = (extract_scores(value, len(probe)) for value in (variant(probe.clone()), output))
                check_scores(scores, expected, variant, probe.device)
                variant.clear_packed_weights()
            return True
        return False

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_snapshots": [], "_links": {}}

    def _update_snapshots(self) -> set[Any] | None:
        """Return the settings that have changed, or None if the structure has."""
        changed_settings: set[Any] = set()
        for index, old in enumerate(self._snapshots):
            if not old.is_current():
                self._snapshots[index] = new = Snapshot(old.module)
                if new.structure != old.structure:
                    return None
                changed_settings |= {key for key, _ in new.settings.items() ^ old.settings.items()}
        return changed_settings if self._snapshots else None

    @torch.no_grad()
    def refresh(self, verify: bool = False) -> None:
        """Read the source's current weights and settings.

        With ``verify``, or after a change of structure, the copy is built and checked anew on its next use.
        """
        if verify or (changed_settings := self._update_snapshots()) is None:
            self._snapshots = [Snapshot(module) for module in self.source.modules() if not _is_metric(module)]
            self.clear_variants()
            return
        self._refresh_count += 1
        self._change_counts.update(changed_settings)
        is_suspect = any(self._change_counts[key] <= MAX_HARMLESS_CHANGES for key in changed_settings)
        self._needs_verification |= is_suspect or self._refresh_count % VERIFICATION_INTERVAL == 0
        for link in self._links.values():
            link.refresh()
