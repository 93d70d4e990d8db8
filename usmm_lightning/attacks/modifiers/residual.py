"""Decay of the gradient through residual branches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs, intercept_functions, scale_gradient
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.graph import Ancestry, find_ancestry
from usmm_lightning.models.features import get_layers, hook_layers, run_probe
from usmm_lightning.utils.pixels import parse_fraction

RESIDUAL_DECAY, DENSE_DECAY = 0.2, 0.5
_OUT_OF_PLACE = (torch.add, Tensor.add, Tensor.__add__)
_IN_PLACE = (Tensor.add_, Tensor.__iadd__)


def _intercept_additions(handler: Callable[..., Any], required: str | None = None) -> AbstractContextManager[None]:
    def handle_addition(function: Any, first: Tensor, second: Any = None, **options: Any) -> Any:
        is_candidate = isinstance(second, Tensor) and second.requires_grad and not options
        return handler(function, first, second) if is_candidate else NotImplemented

    return intercept_functions(dict.fromkeys(_OUT_OF_PLACE + _IN_PLACE, handle_addition), required)


def _select_branch(first: Ancestry | None, second: Ancestry | None) -> int:
    if not first or not second or first.depth == second.depth:
        return -1
    shortcut, branch = (first, second) if first.depth < second.depth else (second, first)
    # The terms of a rotary embedding or of an activation function come from the same layers.
    return -1 if branch.layers <= shortcut.layers else int(branch is second)


def _find_branches(context: AttackContext) -> tuple[int, ...]:
    """Return, for each addition in a forward pass, which operand is a residual branch: 0, 1, or -1 for neither."""
    x = context.x[:1].detach().requires_grad_().clone()
    known = {None: None, x.grad_fn: Ancestry(0, frozenset())}
    branches = []

    def record(_function: Any, first: Tensor, second: Tensor) -> Any:
        operands = find_ancestry(first.grad_fn, known), find_ancestry(second.grad_fn, known)
        branches.append(_select_branch(*operands) if first.shape == second.shape else -1)
        return NotImplemented

    run_probe(context.model, context.x)
    with _intercept_additions(record):
        context.model(x)
    return tuple(branches)


class _Branches(NamedTuple):
    operands: tuple[int, ...]
    dense_layers: list[str]


@dataclass(frozen=True)
class SkipGradient(BackwardModifier):
    """Multiplies the gradient through each residual branch by ``decay``, and leaves skip connections unchanged.

    Of two activations that are added, the branch is the one computed by the longer chain of operations, if that chain
    has a layer of its own. In a DenseNet, each dense layer is a branch.

    Args:
        decay: The factor; by default 0.2 for additions and 0.5 for dense layers.
        required: Whether a surrogate without a residual branch is an error.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, SkipGradient
        >>> MIFGSM(backward=SkipGradient(decay=0.5)).passes
        10
    """

    decay: float | None = None
    required: bool = True

    def __post_init__(self) -> None:
        parse_fraction(self.decay or 0, "decay")

    @override
    def initialize(self, context: AttackContext) -> _Branches:
        layers = get_layers(context.model, context.x)
        dense_names = [name for name, layer in layers.items() if type(layer).__name__.endswith("DenseLayer")]
        return _Branches(_find_branches(context), dense_names)

    @override
    @contextmanager
    def apply(self, inputs: ModifierInputs) -> Iterator[None]:
        decay, dense_decay = (RESIDUAL_DECAY, DENSE_DECAY) if self.decay is None else (self.decay, self.decay)
        operands = iter(inputs.state.operands)

        def decay_branch(function: Any, first: Tensor, second: Tensor) -> Any:
            operand = next(operands, -1)
            if operand < 0:
                return NotImplemented
            if operand == 1:
                return function(first, scale_gradient(second, decay))
            total = scale_gradient(first, decay).add(second)
            return first.copy_(total) if function in _IN_PLACE else total

        hooks = dict.fromkeys(inputs.state.dense_layers, partial(scale_gradient, factor=dense_decay))
        required = "residual connections" if self.required and not hooks else None
        with hook_layers(inputs.model, inputs.x, hooks), _intercept_additions(decay_branch, required):
            yield
