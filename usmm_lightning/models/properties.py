"""What one probe finds out about a model."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from usmm_lightning.models.chunks import compute_logits
from usmm_lightning.models.classifier import Classifier
from usmm_lightning.utils.randomness import get_global_state_hash, seed_global_generators


@dataclass(frozen=True)
class ModelProperties:
    """``depends_on_batch`` is also True for a model that accepts only the loader's batch size."""

    class_count: int
    outputs_probabilities: bool
    is_randomized: bool
    depends_on_batch: bool


def probe_model(model: Classifier, x: Tensor) -> ModelProperties:
    """Run ``model``, in its current mode, on the first two images of the batch ``x``."""
    draws: list[bool] = []

    def run(images: Tensor) -> Tensor:
        with seed_global_generators(0, x.device):
            state = get_global_state_hash(x.device)
            logits = compute_logits(model, images, len(images))[0]
            draws.append(state != get_global_state_hash(x.device))
        return logits

    try:
        logits = run(x[:2])
        is_equal = partial(torch.allclose, logits, rtol=1e-4, atol=1e-5, equal_nan=True)
        differs = not is_equal(run(torch.cat([x[:1], 1 - x[1:2]])))
        has_own_generator = differs and not is_equal(run(x[:2]))
    except (RuntimeError, ValueError):  # It may need the loader's batch size; any other error is raised again.
        logits, differs, has_own_generator = run(x), True, False
    return ModelProperties(len(logits), model.output_format.is_probability, has_own_generator or any(draws), differs)
