"""What one probe finds out about a model."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from usmm_lightning.models.chunks import compute_outputs
from usmm_lightning.models.classifier import Classifier
from usmm_lightning.models.embeddings import check_returns_scores
from usmm_lightning.utils.memory import is_out_of_memory
from usmm_lightning.utils.randomness import get_global_state_hash, seed_global_generators


@dataclass(frozen=True)
class ModelProperties:
    """``class_count`` is None for a model that returns class indices.

    ``depends_on_batch`` is also True for a model that accepts only the loader's batch size.
    """

    class_count: int | None
    outputs_probabilities: bool
    is_randomized: bool
    depends_on_batch: bool


def probe_model(model: Classifier, x: Tensor) -> ModelProperties:
    """Run ``model``, in its current mode, on the first two images of the batch ``x``.

    Raises:
        ValueError: If it returns embeddings or features.
    """
    draws: list[bool] = []

    def compute_first_output(images: Tensor) -> Tensor:
        with seed_global_generators(0, x.device):
            state = get_global_state_hash(x.device)
            output = compute_outputs(model, images, len(images))[0]
            draws.append(state != get_global_state_hash(x.device))
        return output

    with check_returns_scores(model):
        try:
            output = compute_first_output(x[:2])
            is_equal = partial(torch.allclose, output, rtol=1e-4, atol=1e-5, equal_nan=True)
            differs = not is_equal(compute_first_output(torch.cat([x[:1], 1 - x[1:2]])))
            has_own_generator = differs and not is_equal(compute_first_output(x[:2]))
        except (RuntimeError, ValueError):  # It may need the loader's batch size; any other error is raised again.
            output, differs, has_own_generator = compute_first_output(x), True, False
    class_count = len(output) if output.ndim else None
    return ModelProperties(class_count, model.output_format.is_probability, has_own_generator or any(draws), differs)


def is_differentiable(model: Classifier, x: Tensor) -> bool:
    """Whether autograd connects the logits of ``model``, in its current mode, to images like the batch ``x``.

    A gradient of zero counts, since that is masking and not a missing graph.
    """
    for images in (x[:2], x):  # It may need the loader's batch size.
        with torch.inference_mode(False), torch.enable_grad(), seed_global_generators(0, x.device):
            pixels = images.detach().clone().requires_grad_()
            try:
                torch.autograd.grad(model(pixels.clone()).sum(), pixels)
            except (RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
            else:
                return True
    return False
