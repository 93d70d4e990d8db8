"""Telling embeddings and features, whose largest coordinate is no class, from class scores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from usmm_lightning.models.classifier import Classifier
from usmm_lightning.utils.scores import extract_scores

# Narrower outputs of unit length are more likely to be normalised logits.
MIN_EMBEDDING_WIDTH = 11


def _is_headless(module: nn.Module) -> bool:
    has_no_classes = hasattr(module, "pretrained_cfg") and getattr(module, "num_classes", None) == 0
    heads = (getattr(module, name, None) for name in ("fc", "head", "heads", "classifier"))
    return has_no_classes or any(isinstance(head, nn.Identity) for head in heads)


def _has_unit_length(scores: Tensor) -> bool:
    scores, tolerance = scores.float(), max(1e-4, torch.finfo(scores.dtype).eps)
    is_one_hot = scores.amax(1) > 1 - 2 * tolerance
    return scores.shape[1] >= MIN_EMBEDDING_WIDTH and bool(
        (((scores.norm(dim=1) - 1).abs() <= tolerance) & ~is_one_hot).all()
    )


@contextmanager
def check_returns_scores(model: Classifier) -> Iterator[None]:
    """On exit, raise ValueError if ``model``'s calls returned unit vectors or the output of a network without a head.

    A class map declares that the outputs are scores.
    """
    outputs: dict[nn.Module, list[Tensor]] = {}

    def record(module: nn.Module, arguments: Any, output: Any) -> None:
        with suppress(TypeError, ValueError, IndexError):  # An inner module may return anything.
            outputs.setdefault(module, []).append(extract_scores(output, len(arguments[0])))

    def returns_output_of(module: nn.Module) -> bool:
        return any(output.equal(outputs[model.module][-1].to(output)) for output in outputs.get(module, [])[-1:])

    headless = [module for module in model.network.modules() if _is_headless(module)]
    # An identity may also follow a backbone that has its own head.
    heads = [layer for module in headless for layer in module.modules() if isinstance(layer, nn.Linear)]
    with ExitStack() as stack:
        for member in getattr(model, "members", []):
            stack.enter_context(check_returns_scores(member))
        for module in {model.module, *headless, *heads}:
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript does not support hooks.
                stack.callback(module.register_forward_hook(record).remove)
        yield
    if model.classes is not None or not outputs.get(model.module):
        return
    if any(map(returns_output_of, headless)) and not any(map(returns_output_of, heads)):
        reason = "it has no classification head"
    elif all(map(_has_unit_length, outputs[model.module])):
        reason = "each output has length 1"
    else:
        return
    width = outputs[model.module][-1].shape[1]
    raise ValueError(
        f"{model.name} returns {width} embedding features and not class scores: {reason}. Add a classification head. "
        f"If they are scores, declare them with Classifier(model, classes=range({width}))."
    )
