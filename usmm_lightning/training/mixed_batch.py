"""The clean and adversarial views of a training batch."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class MixedBatch:
    """One training batch. Both views have the loader's shape, dtype and normalisation.

    Attributes:
        clean: The images as the loader made them.
        adversarial: The images that ``training_step`` receives. They equal ``clean`` where ``mask`` is False.
        labels: The labels as the loader made them, or None if the batch has none.
        mask: Which rows were attacked.
    """

    clean: Tensor
    adversarial: Tensor
    labels: Tensor | None
    mask: Tensor
