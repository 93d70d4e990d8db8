"""Modifiers for transformers. They intercept torch's attention functions, so fused attention does not bypass them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usmm_lightning.attacks.backward import (
    BackwardModifier,
    ModifierInputs,
    intercept_functions,
    map_gradient,
    scale_gradient,
)
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.modifiers.mixing import is_linear_layer
from usmm_lightning.models.features import get_layers, hook_layers, match_layer_names, run_probe, trace_layers
from usmm_lightning.transforms import Draws, Rows
from usmm_lightning.transforms.rows import Lookup
from usmm_lightning.utils.pixels import parse_fraction

Edit = Callable[[Tensor], Tensor]
_SOFTMAX_FUNCTIONS = (Tensor.softmax, torch.softmax, F.softmax)


def _handle_softmax(edit: Edit, function: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
    dim = args[0] if args else kwargs.get("dim")
    if scores.ndim < 3 or dim not in (-1, scores.ndim - 1):
        return NotImplemented
    return edit(function(scores, *args, **kwargs))


def _handle_fused_attention(
    edit: Edit,
    _function: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or is_causal or enable_gqa:
        raise ValueError("Attention weights cannot be modified with dropout_p, is_causal or enable_gqa set.")
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return edit(scores.softmax(-1)) @ value


def _edit_attention_weights(edit: Edit) -> AbstractContextManager[None]:
    handlers = dict.fromkeys(_SOFTMAX_FUNCTIONS, partial(_handle_softmax, edit))
    fused_handler = {F.scaled_dot_product_attention: partial(_handle_fused_attention, edit)}
    return intercept_functions({**handlers, **fused_handler}, "attention weights")


def _find_block_layers(names: Collection[str], *suffixes: str) -> list[str]:
    if matches := [name for suffix in suffixes for name in match_layer_names(names, suffix)]:
        return matches
    raise ValueError(
        f"The surrogate has no layer named {suffixes[0]!r}. This attack needs timm's transformer block layout."
    )


@dataclass(frozen=True)
class AttentionGradient(BackwardModifier):
    """Multiplies the gradient through all attention weights by ``factor``. With 0 it is PNA.

    Args:
        factor: The factor.
        required: Whether a surrogate without attention is an error.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, AttentionGradient
        >>> MIFGSM(backward=AttentionGradient(0.5)).passes
        10
    """

    factor: float = 0.0
    required: bool = True

    def __post_init__(self) -> None:
        parse_fraction(self.factor, "factor")

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        scale = partial(scale_gradient, factor=self.factor)

        def handle_fused(function: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The query and key reach the output only through the weights, so the fused kernel can stay.
            return function(scale(query), scale(key), *args, **kwargs)

        handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(_SOFTMAX_FUNCTIONS, partial(_handle_softmax, scale)),
            **dict.fromkeys((F.scaled_dot_product_attention, F.multi_head_attention_forward), handle_fused),
        }
        return intercept_functions(handlers, "attention weights" if self.required else None)


def _zero_extreme_weights(factor: float, gradient: Tensor) -> Tensor:
    row_count, column_count = gradient.shape[-2:]
    flat = gradient.flatten(-2)
    extrema = torch.stack([flat.argmax(-1), flat.argmin(-1)], -1)[..., None]
    kept_rows = (extrema // column_count != torch.arange(row_count, device=flat.device)).all(-2)
    kept_columns = (extrema % column_count != torch.arange(column_count, device=flat.device)).all(-2)
    return gradient * (kept_rows[..., None] & kept_columns[..., None, :]) * factor


def _zero_extreme_tokens(factor: float, channel_dim: int, gradient: Tensor) -> Tensor:
    channels_last = gradient.movedim(channel_dim, -1)
    tokens = channels_last.flatten(1, -2)
    index = torch.arange(tokens.shape[1], device=tokens.device)[:, None]
    kept = (index != tokens.argmax(1, keepdim=True)) & (index != tokens.argmin(1, keepdim=True))
    return (tokens * kept * factor).reshape(channels_last.shape).movedim(-1, channel_dim)


def _build_token_edit(layer: nn.Module, factor: float) -> Edit:
    channel_dim = -1 if any(map(is_linear_layer, layer.modules())) else 1  # Otherwise it is convolutional.
    return partial(map_gradient, function=partial(_zero_extreme_tokens, factor, channel_dim))


@dataclass(frozen=True)
class TokenGradientRegularization(BackwardModifier):
    """Scales three gradients in every block and zeroes their extrema, separately for each row (TGR).

    Args:
        attention_factor: For attention weights, where each head loses the rows and columns of its extrema.
        qkv_factor: For the queries, keys and values, where each channel loses its two extreme tokens.
        mlp_factor: For the output of each ``mlp`` layer, likewise.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, TokenGradientRegularization
        >>> MIFGSM(backward=TokenGradientRegularization(mlp_factor=0.25)).passes
        10
    """

    attention_factor: float = 0.25
    qkv_factor: float = 0.75
    mlp_factor: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            parse_fraction(value, name)

    @override
    def initialize(self, context: AttackContext) -> set[str]:
        """Return the names of the layers that are called."""
        return set(trace_layers(context.model, context.x))

    @override
    @contextmanager
    def apply(self, inputs: ModifierInputs) -> Iterator[None]:
        layers = get_layers(inputs.model, inputs.x)
        projections = _find_block_layers(layers, "qkv", "q_proj", "k_proj", "v_proj")
        hooks = {name: _build_token_edit(layers[name], self.qkv_factor) for name in projections}
        # BEiT, EVA-02 and Swin-v2 do not call their qkv layer, but pass its weight to F.linear.
        edits_by_weight = {id(layers[name].weight): hooks.pop(name) for name in projections if name not in inputs.state}
        hooks |= {name: _build_token_edit(layers[name], self.mlp_factor) for name in _find_block_layers(layers, "mlp")}

        def handle_linear(function: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            edit = edits_by_weight.get(id(weight))
            return edit(function(x, weight, bias)) if edit else NotImplemented

        with (
            hook_layers(inputs.model, inputs.x, hooks),
            intercept_functions({F.linear: handle_linear}, "qkv") if edits_by_weight else nullcontext(),
            _edit_attention_weights(
                partial(map_gradient, function=partial(_zero_extreme_weights, self.attention_factor))
            ),
        ):
            yield


@dataclass(frozen=True)
class AttentionDiversification(BackwardModifier):
    """Replaces attention weights A with softmax(A * U(1 - spread, 1 + spread)), as FPR does. It changes the output.

    Args:
        blocks: The indices of the attention layers to change; those beyond the surrogate's depth are ignored.
        spread: The half-width of the noise, which all rows share.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, AttentionDiversification
        >>> MIFGSM(backward=AttentionDiversification(blocks=(0, 1))).passes
        10
    """

    blocks: tuple[int, ...] = (0, 1, 4, 9, 11)
    spread: float = 25.0

    def __post_init__(self) -> None:
        parse_fraction(self.spread, "spread")

    @override
    def initialize(self, context: AttackContext) -> dict[str, tuple[int, ...]]:
        shapes = []

        def record_shape(weights: Tensor) -> Tensor:
            shapes.append(tuple(weights.shape[1:]))
            return weights

        run_probe(context.model, context.x)
        with _edit_attention_weights(record_shape):
            run_probe(context.model, context.x)
        if not any(0 <= index < len(shapes) for index in self.blocks):
            raise ValueError(f"blocks must contain an index from 0 to {len(shapes) - 1}, got {self.blocks}.")
        return {str(index): shape for index, shape in enumerate(shapes) if index in self.blocks}

    @override
    def draw(self, rows: Rows, state: dict[str, tuple[int, ...]]) -> Draws:
        index = torch.zeros_like(rows.image)
        return Draws({block: Lookup(rows.random.draw_shared_uniform(1, *state[block]), index) for block in state})

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        indices = count()

        def diversify(weights: Tensor) -> Tensor:
            uniform: Tensor | None = inputs.draws.get(str(next(indices)))
            if uniform is None:
                return weights
            return (weights * (1 + self.spread * (2 * uniform[:1] - 1)).to(weights.dtype)).softmax(-1)

        return _edit_attention_weights(diversify)


@dataclass(frozen=True)
class MomentumEmbedding(BackwardModifier):
    """Replaces each ``attn`` and ``mlp`` output F with e = scale * F + decay * e, as FPR does. It changes the output.

    Each row has its own e, which starts at zero in every call of the attack.

    Args:
        scale: The weight of the current output.
        decay: The weight of the previous forward pass's result, which is detached.

    Examples:
        >>> from usmm_lightning.attacks import MIFGSM, MomentumEmbedding
        >>> MIFGSM(backward=MomentumEmbedding(decay=0.2)).passes
        10
    """

    scale: float = 0.8
    decay: float = 0.3

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            parse_fraction(value, name)

    @override
    def initialize_memory(self, context: AttackContext) -> dict[str, Tensor]:
        outputs = trace_layers(context.model, context.x)
        names = _find_block_layers(outputs, "attn") + _find_block_layers(outputs, "mlp")
        return {name: torch.zeros_like(outputs[name]).flatten() for name in names}

    @override
    def apply(self, inputs: ModifierInputs) -> AbstractContextManager[Any]:
        def accumulate(name: str, output: Tensor) -> Tensor:
            embedding = output * self.scale + inputs.memory[name].view(output.shape) * self.decay
            inputs.memory[name] = embedding.detach().reshape(len(inputs.x), -1).clone()
            return embedding

        names = match_layer_names(inputs.memory, "attn") + match_layer_names(inputs.memory, "mlp")
        return hook_layers(inputs.model, inputs.x, {name: partial(accumulate, name) for name in names})
