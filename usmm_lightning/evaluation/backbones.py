"""The public backbones that an informed attacker starts from: those that the victims started from."""

import warnings

from torch import Tensor, nn

from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.loading.loaded_network import Size
from usmm_lightning.models import Classifier


def _measure_input_size(victim: Victim, network: nn.Module, x: Tensor) -> Size | None:
    """Return the size at which ``network`` receives images like ``x``, or None if the victim does not run it."""
    sizes: list[Size] = []
    stem = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), network)
    with stem.register_forward_pre_hook(lambda _, inputs: sizes.extend(item.shape[-2:] for item in inputs[:1])):
        victim.predict(x[:1], None, x)
    return (sizes[0][0], sizes[0][1]) if sizes else None


def load_backbones(victims: list[Victim], x: Tensor, class_count: int | None, notes: list[str]) -> list[Classifier]:
    """Return the victims' public backbones, each with the input size that its victim gives it for images like ``x``."""
    from usmm_lightning.loading.origins import find_origins  # timm and torchvision are slow to import.

    origins = {
        (name, size): None
        for victim in victims
        for name, network in find_origins(victim.model, class_count)
        if (size := _measure_input_size(victim, network, x))
    }
    backbones = []
    for name, size in origins:
        try:
            backbones.append(Classifier.pretrained(name, allows_headless=True, size=size))
            notes.append(f"The attacker knew the public backbone {name}, but no victim's trained weights.")
        except (OSError, ValueError) as error:  # A victim with a public architecture may not have started from them.
            notes.append(f"{name} could not be loaded, so the figure of a victim that started from it is too high.")
            warnings.warn(f"{notes[-1]} {error}", stacklevel=2)
    return backbones
