"""Presets that modify the operations of one family of architectures."""

from dataclasses import dataclass

from usmm_lightning.attacks.attack import Attack
from usmm_lightning.attacks.backward import BackwardModifier, ComposedModifier
from usmm_lightning.attacks.modifiers.activation import SiLUDerivative
from usmm_lightning.attacks.modifiers.attention import (
    AttentionDiversification,
    AttentionGradient,
    MomentumEmbedding,
    TokenGradientRegularization,
)
from usmm_lightning.attacks.modifiers.pooling import SoftMaxPool
from usmm_lightning.attacks.modifiers.residual import SkipGradient
from usmm_lightning.transforms import PatchOut, Transform


@dataclass(kw_only=True, eq=False)
class SGM(Attack):
    """Skip Gradient Method (Wu et al., 2020), for networks with skip connections. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        decay: The factor on each branch's gradient; by default 0.2, or 0.5 in a DenseNet.

    Examples:
        >>> from usmm_lightning import SGM
        >>> SGM(decay=0.5).passes
        10
    """

    decay: float | None = None

    def build_backward(self) -> BackwardModifier:
        return SkipGradient(self.decay)


@dataclass(kw_only=True, eq=False)
class BPA(Attack):
    """Backward Propagation Attack (Wang et al., 2023), for ResNets. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        start_layer: The layer from which ReLUs get SiLU's derivative; None changes all of them.
        sharpness: The inverse temperature of max pooling's softmax derivative.

    Examples:
        >>> from usmm_lightning import BPA
        >>> BPA(start_layer="layer4").passes
        10
    """

    start_layer: str | None = "layer3.1"
    sharpness: float = 10.0

    def build_backward(self) -> BackwardModifier:
        return ComposedModifier((SiLUDerivative(self.start_layer), SoftMaxPool(self.sharpness)))


@dataclass(kw_only=True, eq=False)
class PNA(Attack):
    """Pay No Attention with PatchOut (Wei et al., 2022), for transformers. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        patch_size: The side of a patch, in pixels.
        keep_fraction: The fraction of patches that are perturbed in each forward pass.

    Examples:
        >>> from usmm_lightning import PNA
        >>> PNA(patch_size=14).passes
        10
    """

    patch_size: int = 16
    keep_fraction: float = 130 / 196

    def build_transforms(self) -> list[Transform]:
        return [PatchOut(self.patch_size, self.keep_fraction)]

    def build_backward(self) -> BackwardModifier:
        return AttentionGradient(0.0)


@dataclass(kw_only=True, eq=False)
class TGR(Attack):
    """Token Gradient Regularization (Zhang et al., 2023), for timm's transformers. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        attention_factor: The factor on the gradient of the attention weights.
        qkv_factor: The factor on the gradient of each ``qkv`` layer's output.
        mlp_factor: The factor on the gradient of each ``mlp`` layer's output.

    Examples:
        >>> from usmm_lightning import TGR
        >>> TGR(mlp_factor=0.25).passes
        10
    """

    attention_factor: float = 0.25
    qkv_factor: float = 0.75
    mlp_factor: float = 0.5

    def build_backward(self) -> BackwardModifier:
        return TokenGradientRegularization(self.attention_factor, self.qkv_factor, self.mlp_factor)


@dataclass(kw_only=True, eq=False)
class FPR(Attack):
    """Forward Propagation Refinement (Ren et al., 2025), for timm's transformers. 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        blocks: The indices of the blocks whose attention weights are randomised.
        spread: The half-width of that multiplicative noise.
        scale: The weight of the current output of each ``attn`` and ``mlp`` layer.
        decay: The weight of its previous result.

    Examples:
        >>> from usmm_lightning import FPR
        >>> FPR(blocks=(0, 1)).passes
        10
    """

    blocks: tuple[int, ...] = (0, 1, 4, 9, 11)
    spread: float = 25.0
    scale: float = 0.8
    decay: float = 0.3

    def build_backward(self) -> BackwardModifier:
        diversification = AttentionDiversification(tuple(self.blocks), self.spread)
        return ComposedModifier((diversification, MomentumEmbedding(self.scale, self.decay)))
