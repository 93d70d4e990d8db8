"""Attacks step along the mean gradient of an image's copies."""

from typing import Any

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.backward import BackwardModifier, ModifierInputs, intercept_functions, map_gradient
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.estimators import EstimatorInputs, GradientEstimator, NesterovEstimator, SmoothingEstimator
from usmm_lightning.attacks.feature_losses import BlackBoxFeatureLoss, FeatureImportanceLoss
from usmm_lightning.attacks.losses import (
    AdaptiveLoss,
    CrossEntropyLoss,
    KLLoss,
    LogitLoss,
    Loss,
    LossInputs,
    MarginLoss,
)
from usmm_lightning.attacks.modifiers.activation import SiLUDerivative, SoftReLU
from usmm_lightning.attacks.modifiers.attention import (
    AttentionDiversification,
    AttentionGradient,
    MomentumEmbedding,
    TokenGradientRegularization,
)
from usmm_lightning.attacks.modifiers.mixing import CleanFeatureMixup
from usmm_lightning.attacks.modifiers.pooling import SoftMaxPool
from usmm_lightning.attacks.modifiers.residual import SkipGradient
from usmm_lightning.attacks.neighborhood import FlatnessEstimator, GradientNormPenaltyEstimator, VarianceTuningEstimator
from usmm_lightning.attacks.presets.architecture import BPA, FPR, PNA, SGM, TGR
from usmm_lightning.attacks.presets.feature_level import BFA, CFM, FIA
from usmm_lightning.attacks.presets.gradient_estimation import MEF, PGN, VMIFGSM
from usmm_lightning.attacks.presets.input_transformation import BSR, DIM, OPS, SIM, SIMMM, SIT, USM, USMM, Admix
from usmm_lightning.attacks.presets.iterative import BIM, FGSM, MIFGSM, NIFGSM, PGD, TIM, RandomNoise
from usmm_lightning.attacks.presets.strong_transfer import StrongTransfer
from usmm_lightning.models.features import capture_features, hook_layers

PRESETS: dict[str, type[Attack]] = {
    name.lower(): value
    for name, value in list(globals().items())
    if isinstance(value, type) and issubclass(value, Attack) and value is not Attack
}


def make_attack(name: str, **options: Any) -> Attack:
    """Create a preset by name.

    Args:
        name: The preset's class name, in any letter case and with or without hyphens.
        **options: The preset's arguments.

    Returns:
        The attack.

    Raises:
        ValueError: If no preset has that name.

    Examples:
        >>> from usmm_lightning import make_attack
        >>> make_attack("US-MM", copies=3).passes
        30
    """
    key = name.lower().replace("-", "").replace("_", "")
    if key not in PRESETS:
        raise ValueError(f"There is no attack named {name!r}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[key](**options)


__all__ = [
    "BFA",
    "BIM",
    "BPA",
    "BSR",
    "CFM",
    "DIM",
    "FGSM",
    "FIA",
    "FPR",
    "MEF",
    "MIFGSM",
    "NIFGSM",
    "OPS",
    "PGD",
    "PGN",
    "PNA",
    "PRESETS",
    "SGM",
    "SIM",
    "SIMMM",
    "SIT",
    "TGR",
    "TIM",
    "USM",
    "USMM",
    "VMIFGSM",
    "AdaptiveLoss",
    "Admix",
    "Attack",
    "AttackContext",
    "AttentionDiversification",
    "AttentionGradient",
    "BackwardModifier",
    "BlackBoxFeatureLoss",
    "CleanFeatureMixup",
    "CrossEntropyLoss",
    "EstimatorInputs",
    "FeatureImportanceLoss",
    "FlatnessEstimator",
    "GradientEstimator",
    "GradientNormPenaltyEstimator",
    "KLLoss",
    "LogitLoss",
    "Loss",
    "LossInputs",
    "MarginLoss",
    "ModifierInputs",
    "MomentumEmbedding",
    "NesterovEstimator",
    "RandomNoise",
    "SiLUDerivative",
    "SkipGradient",
    "SmoothingEstimator",
    "SoftMaxPool",
    "SoftReLU",
    "StrongTransfer",
    "TokenGradientRegularization",
    "VarianceTuningEstimator",
    "capture_features",
    "hook_layers",
    "intercept_functions",
    "make_attack",
    "map_gradient",
]
