"""The few examples that reports display."""

from dataclasses import dataclass

from torch import Tensor

GALLERY_IMAGES = 4


@dataclass
class Example:
    """One image before and after an attack, with each victim's (clean, adversarial) prediction."""

    attack: str
    surrogate: str
    clean: Tensor
    adversarial: Tensor
    label: int | None
    predictions: dict[str, tuple[int, int]]
    heatmaps: tuple[str, Tensor, Tensor] | None = None  # a victim, and its Grad-CAM before and after

    def magnified(self) -> Tensor:
        """The perturbation, stretched to fill [0, 1]."""
        delta = self.adversarial - self.clean
        return 0.5 + delta / (2 * delta.abs().max().clamp(min=1e-12))
