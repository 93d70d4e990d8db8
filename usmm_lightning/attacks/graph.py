"""What the autograd graph of a forward pass reveals about a model, whichever modules or functions built it."""

import re
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

_LAYER_NODE = re.compile("Conv|[Mm]m|Linear|Pool|Attention|Rnn|Fft")
_SQUASHING = "Tanh|Sigmoid|Softmax|Hardtanh|Hardsigmoid|Clamp|Atan|Erf"
_AFFINE = "Add|Sub|Mul|Div|MaskedFill|View|UnsafeView|ReshapeAlias|Squeeze|Slice|IndexSelect|ConstantPadNd|ToCopy|Clone"
_SQUASHING_NODE = re.compile(f"({_SQUASHING})Backward")
_OUTPUT_NODE = re.compile(f"({_SQUASHING}|{_AFFINE})Backward")
_COSINE_NODE = re.compile(f"({_SQUASHING}|{_AFFINE}|ClampMin|Expand|Unsqueeze|Permute|T|Stack|Sum)Backward")
_NORM_NODE = re.compile("(LinalgVector)?NormBackward")


def _get_parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def _is_layer(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or bool(_LAYER_NODE.search(node.name()))  # Frozen, or plain.


def _collect_nodes(roots: list[Any], traversable: re.Pattern[str]) -> set[Any]:
    """Return ``roots`` and the nodes that reach them through ``traversable`` ones only."""
    nodes, pending = set(), [root for root in roots if root is not None]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += _get_parents(node) if traversable.match(node.name()) else []
    return nodes


def bypass_squashing(scores: Tensor) -> Tensor:
    """Give a function such as tanh that ends the model the identity's derivative, since its own vanishes."""
    for node in _collect_nodes([scores.grad_fn], _OUTPUT_NODE):
        if _SQUASHING_NODE.match(node.name()):
            node.register_hook(lambda inputs, outputs: (outputs[0], *inputs[1:]))
    return scores


def has_cosine_head(scores: Tensor) -> bool:
    """Return whether the last layer's input or output is divided by its norm, which makes the scale arbitrary."""
    nodes = _collect_nodes([scores.grad_fn], _COSINE_NODE)
    nodes |= _collect_nodes(
        [parent for node in nodes if _is_layer(node) for parent in _get_parents(node)], _COSINE_NODE
    )
    # The norm of a weight has only a leaf as its parent.
    return any(_NORM_NODE.match(node.name()) and any(map(_get_parents, _get_parents(node))) for node in nodes)


class Ancestry(NamedTuple):
    """How a node depends on the input.

    Attributes:
        depth: The length of the longest path from the input.
        layers: The last layer, such as a convolution or a matrix product, on each path.
    """

    depth: int
    layers: frozenset[Any]


def find_ancestry(node: Any, known: dict[Any, Ancestry | None]) -> Ancestry | None:
    """Return None if ``node`` does not depend on the input. ``known`` is a cache that starts with the input's node."""
    pending = [node]
    while pending:  # A deep network would exceed the recursion limit.
        if (current := pending[-1]) in known:
            pending.pop()
        elif unknown := [parent for parent in _get_parents(current) if parent not in known]:
            pending += unknown
        elif parents := [ancestry for parent in _get_parents(current) if (ancestry := known[parent])]:
            layers = [current] if _is_layer(current) else [layer for parent in parents for layer in parent.layers]
            known[current] = Ancestry(1 + max(parent.depth for parent in parents), frozenset(layers))
        else:
            known[current] = None
    return known[node]
