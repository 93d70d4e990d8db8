"""Presets that read or mix a surrogate's intermediate features."""

from dataclasses import dataclass

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.backward import BackwardModifier
from usmm_lightning.attacks.estimators import GradientEstimator, SmoothingEstimator
from usmm_lightning.attacks.feature_losses import BlackBoxFeatureLoss, FeatureImportanceLoss
from usmm_lightning.attacks.losses import LogitLoss, Loss
from usmm_lightning.attacks.modifiers.mixing import CleanFeatureMixup
from usmm_lightning.transforms import ResizePad, Transform


@dataclass(kw_only=True, eq=False)
class FIA(Attack):
    """Feature Importance-aware Attack (Wang et al., 2021). 1 pass per step, after ``samples`` for the weights.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        layer: The layer's name. By default it is the published one, or a block a third of the way through.
        samples: The number of masked images that the weights are summed over.
        drop_probability: The probability that a mask zeroes a value.

    Examples:
        >>> from usmm_lightning import FIA
        >>> FIA(layer="layer2", samples=5).passes
        15
    """

    layer: str | None = None
    samples: int = 30
    drop_probability: float = 0.3

    def build_loss(self) -> Loss:
        return FeatureImportanceLoss(self.layer, self.samples, self.drop_probability)


@dataclass(kw_only=True, eq=False)
class BFA(Attack):
    """Black-box Feature-driven Attack (Wang et al., 2024). 1 pass per step, after ``2 * samples`` for the weights.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        layer: The layer's name. By default it is the published one, or a block a third of the way through.
        samples: The number of offset images that the weights are summed over.
        offset: The L2 length of an offset. By default it is 28 at 3 x 224 x 224, and as large per value at other sizes.

    Examples:
        >>> from usmm_lightning import BFA
        >>> BFA(layer="layer2", samples=5).passes
        20
    """

    layer: str | None = None
    samples: int = 30
    offset: float | None = None

    def build_loss(self) -> Loss:
        return BlackBoxFeatureLoss(self.layer, self.samples, self.offset)


@dataclass(kw_only=True, eq=False)
class CFM(Attack):
    """Clean Feature Mixup (Byun et al., 2023), with the logit loss, DIM, TIM and 300 steps of 2/255. 1 pass per step.

    It was designed for ``targeted=True``.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        probability: The probability that a layer is mixed, for each image and step.
        max_ratio: The upper bound of the clean features' weight.
        pool_size: The maximum number of partner images whose features are stored.

    Examples:
        >>> from usmm_lightning import CFM
        >>> CFM(targeted=True, steps=100).passes
        100
    """

    steps: int = 300
    probability: float = 0.1
    max_ratio: float = 0.75
    pool_size: int = 16

    def get_default_step_size(self) -> float:
        return 2 / 255 if self.norm == "linf" else float(self.eps) / 8

    def build_transforms(self) -> list[Transform]:
        return [ResizePad(340 / 299, 1.0)]

    def build_loss(self) -> Loss:
        return LogitLoss()

    def build_estimator(self) -> GradientEstimator:
        return SmoothingEstimator(5)

    def build_backward(self) -> BackwardModifier:
        return CleanFeatureMixup(self.probability, self.max_ratio, self.pool_size)
