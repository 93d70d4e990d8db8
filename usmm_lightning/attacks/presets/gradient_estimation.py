"""Presets that average the gradient over a neighborhood of the iterate."""

from dataclasses import dataclass

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.estimators import GradientEstimator
from usmm_lightning.attacks.neighborhood import FlatnessEstimator, GradientNormPenaltyEstimator, VarianceTuningEstimator


@dataclass(kw_only=True, eq=False)
class VMIFGSM(Attack):
    """MI-FGSM with variance tuning (Wang and He, 2021). ``samples + 1`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        samples: The number of neighbors per step.
        radius: The half-width of the neighborhood, as a multiple of ``eps``.

    Examples:
        >>> from usmm_lightning import VMIFGSM
        >>> VMIFGSM(samples=4).passes
        50
    """

    samples: int = 20
    radius: float = 1.5

    def build_estimator(self) -> GradientEstimator:
        return VarianceTuningEstimator(self.samples, self.radius)


@dataclass(kw_only=True, eq=False)
class PGN(Attack):
    """Penalizing Gradient Norm (Ge et al., 2023). ``2 * samples`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        samples: The number of neighbors per step.
        radius: The half-width of the neighborhood, as a multiple of ``eps``.
        balance: The weight of the gradient one step downhill from each neighbor.

    Examples:
        >>> from usmm_lightning import PGN
        >>> PGN(samples=2).passes
        40
    """

    samples: int = 20
    radius: float = 3.0
    balance: float = 0.5

    def build_estimator(self) -> GradientEstimator:
        return GradientNormPenaltyEstimator(self.samples, self.radius, self.balance)


@dataclass(kw_only=True, eq=False)
class MEF(Attack):
    """Maximin Expected Flatness (Qiu et al., 2024), with 20 steps of 1.6/255. ``samples`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        samples: The number of neighbors per step. Each keeps one image-sized state.
        radius: The half-width of the neighborhood, as a multiple of ``eps``.
        exploration: The scale of each neighbor's offset along its state, as a multiple of ``eps``.
        inner_decay: The weight with which a state is subtracted from its neighbor's normalised gradient.

    Examples:
        >>> from usmm_lightning import MEF
        >>> MEF(samples=2).passes
        40
    """

    steps: int = 20
    momentum: float = 0.5
    samples: int = 20
    radius: float = 2.0
    exploration: float = 0.15
    inner_decay: float = 0.9

    def get_default_step_size(self) -> float:
        return 1.6 / 255 if self.norm == "linf" else float(self.eps) / 10

    def build_estimator(self) -> GradientEstimator:
        return FlatnessEstimator(self.samples, self.radius, self.exploration, self.inner_decay)
