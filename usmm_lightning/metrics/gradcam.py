"""Grad-CAM before and after an attack, through Captum."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from torch import Tensor, nn

from usmm_lightning.models import Classifier
from usmm_lightning.models.state import eval_mode


class Report(Protocol):
    cells: list[Any]
    examples: list[Any]


def _find_last_feature_layer(model: Classifier, x: Tensor) -> nn.Module | None:
    """The module that yields a convolutional network's last feature map. A transformer has none.

    The result is also None if no gradient reaches the input.
    """
    calls: list[tuple[nn.Module, torch.Size]] = []

    def record(module: nn.Module, _: object, output: object) -> None:
        calls.append((module, output.shape if isinstance(output, Tensor) else torch.Size()))

    hooks = [module.register_forward_hook(record) for module in model.modules()]
    try:
        has_gradient = model(x.clone().requires_grad_()).requires_grad
    finally:
        for hook in hooks:
            hook.remove()
    maps = [shape[2:] for module, shape in calls if isinstance(module, nn.Conv2d) and shape[2:].numel() > 1]
    only_embeds_patches = len(maps) == 1 and any(isinstance(module, nn.LayerNorm) for module, _ in calls)
    if not maps or not has_gradient or only_embeds_patches:
        return None
    call_counts = Counter(module for module, _ in calls)
    return next(
        (module for module, shape in reversed(calls) if shape[2:] == maps[-1] and call_counts[module] == 1), None
    )


def add_grad_cam(report: Report, victims: Mapping[str, Classifier]) -> None:
    """Give the report's examples heat maps of the clean prediction's evidence, on a convolutional victim.

    A victim that is not white-box is preferred. Without a convolutional victim, the examples stay as they are.

    Args:
        report: A ``TransferReport``, whose examples are changed in place.
        victims: The report's victims, by name.
    """
    white_box = {(cell.surrogate, cell.victim) for cell in report.cells if cell.white_box}
    for example in report.examples:
        for name in sorted(victims, key=lambda victim: (example.surrogate, victim) in white_box):
            model = victims[name]
            pair = torch.stack([example.clean, example.adversarial]).to(next(model.parameters(), example.clean).device)
            with eval_mode(model):
                layer = _find_last_feature_layer(model, pair[:1])
                if layer is None or example.predictions[name][0] < 0:
                    continue
                heat = LayerGradCam(model, layer).attribute(
                    pair.requires_grad_(), example.predictions[name][0], relu_attributions=True
                )
            heat = F.interpolate(heat.detach().float().cpu(), pair.shape[2:], mode="bilinear")[:, 0]
            heat /= heat.amax((1, 2), keepdim=True).clamp(min=1e-12)
            example.heatmaps = name, heat[0], heat[1]
            break
