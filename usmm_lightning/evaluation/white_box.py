"""Whether a surrogate is the victim itself."""

from itertools import product

import torch
from torch import Tensor

from usmm_lightning.evaluation.sources import ExampleSource, GeneratedSource
from usmm_lightning.evaluation.victim import Victim, describe_model
from usmm_lightning.models import Classifier
from usmm_lightning.models.chunks import compute_outputs
from usmm_lightning.models.ensemble import list_networks
from usmm_lightning.models.state import eval_mode
from usmm_lightning.utils.randomness import seed_global_generators

MAX_RELATIVE_DIFFERENCE = 0.05  # It allows for a victim that runs in half precision.


def _compute_centered_outputs(model: Classifier, x: Tensor) -> Tensor:
    x = x.to(next(model.parameters(), x).device)
    with eval_mode(model), seed_global_generators(0, x.device):
        outputs = compute_outputs(model, x, len(x)).cpu().float()
    return outputs - outputs.mean(1, keepdim=True) if outputs.ndim == 2 else outputs


def _compute_same_function(first: Classifier, second: Classifier, x: Tensor) -> bool:
    if first is second:
        return True
    if repr(first.defense) != repr(second.defense):
        return False
    actual, expected = _compute_centered_outputs(first, x), _compute_centered_outputs(second, x)
    return actual.shape == expected.shape and not (actual - expected).norm() > MAX_RELATIVE_DIFFERENCE * expected.norm()


def is_white_box(source: ExampleSource, victim: Victim, x: Tensor) -> bool:
    """Whether a member of each has the same weights and, where the surrogate can be run, the same outputs.

    The victim's network without its defense is therefore not white-box. ``x`` is a batch of the images.
    """
    fingerprints = source.description.get("sha256", [])
    if not isinstance(source, GeneratedSource):
        has_same_defense = source.description.get("defense") == describe_model(victim.model, []).get("defense")
        return has_same_defense and not set(victim.fingerprints).isdisjoint(fingerprints)
    # An input defense changes noise far more than it changes a photograph.
    image_count = len(x) if victim.get_properties(x).depends_on_batch else 1
    noise = torch.rand(image_count, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
    members = (
        zip(list_networks(model), hashes, strict=True)
        for model, hashes in ((victim.model, victim.fingerprints), (source.surrogate.model, fingerprints))
    )
    return any(a == b and _compute_same_function(first, second, noise) for (first, a), (second, b) in product(*members))
