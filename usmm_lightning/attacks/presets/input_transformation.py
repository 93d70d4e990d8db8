"""Presets that average the gradient over transformed copies."""

from dataclasses import dataclass

from usmm_lightning import transforms as T
from usmm_lightning.attacks.attack import Attack


@dataclass(kw_only=True, eq=False)
class USM(Attack):
    """Uniform Scale (arXiv:2311.12051): US-MM without masks. ``scales`` passes per step.

    The gradient is taken at the copy, as in Algorithm 1; ``at_copy=False`` takes it through the transform.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        scales: The number of scale factors.
        scale_range: The smallest and the largest scale factor.
        at_copy: Whether the gradient is taken at the copy, and not through the transform.

    Examples:
        >>> from usmm_lightning import USM
        >>> USM(scales=3).passes
        30
    """

    scales: int = 5
    scale_range: tuple[float, float] = (0.1, 0.75)
    at_copy: bool = True

    def _build_scale_and_mask(self) -> list[T.Transform]:
        return [T.UniformScale(self.scales, self.scale_range)]

    def build_transforms(self) -> list[T.Transform]:
        return [T.AtCopy(self._build_scale_and_mask())] if self.at_copy else self._build_scale_and_mask()


@dataclass(kw_only=True, eq=False)
class USMM(USM):
    """Uniform Scale and Mix Mask (arXiv:2311.12051, Algorithm 1, with the momentum of its experiments).

    A copy is clip(s * (1 - r + 2r * partner) * x), with a new clean partner of another class each time.
    ``scales * mixes`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        scales: The number of scale factors.
        scale_range: The smallest and the largest scale factor.
        at_copy: Whether the gradient is taken at the copy, and not through the transform.
        mixes: The number of masks for each scale.
        mix_range: The r of the mask 1 - r + 2r * partner, from 0 to 1.

    Examples:
        >>> import torch
        >>> from usmm_lightning import USMM
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> USMM(eps="8/255", steps=2)(model, x, y).shape
        torch.Size([2, 3, 8, 8])
    """

    mixes: int = 3
    mix_range: float = 0.5

    def _build_scale_and_mask(self) -> list[T.Transform]:
        return [T.UniformScale(self.scales, self.scale_range), T.MixMask(self.mixes, self.mix_range)]


@dataclass(kw_only=True, eq=False)
class SIMMM(USMM):
    """The US-MM paper's ablation with masks on SIM's scales. ``scales * mixes`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        scales: The number of scale factors.
        scale_range: ``(low, high)``; scale i is low + (high - low) / 2^i.
        at_copy: Whether the gradient is taken at the copy, and not through the transform.
        mixes: The number of masks for each scale.
        mix_range: The r of the mask 1 - r + 2r * partner, from 0 to 1.

    Examples:
        >>> from usmm_lightning import SIMMM
        >>> SIMMM(mixes=2).passes
        100
    """

    scale_range: tuple[float, float] = (0.0, 1.0)

    def _build_scale_and_mask(self) -> list[T.Transform]:
        return [T.HalvingScale(self.scales, self.scale_range), T.MixMask(self.mixes, self.mix_range)]


@dataclass(kw_only=True, eq=False)
class SIM(USM):
    """Copies x / 2^i (Lin et al., 2020); another ``scale_range`` bounds them. ``scales`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        scales: The number of scale factors.
        scale_range: ``(low, high)``; scale i is low + (high - low) / 2^i.
        at_copy: Whether the gradient is taken at the copy, and not through the transform.

    Examples:
        >>> from usmm_lightning import SIM
        >>> SIM(scales=3).passes
        30
    """

    scale_range: tuple[float, float] = (0.0, 1.0)
    at_copy: bool = False

    def _build_scale_and_mask(self) -> list[T.Transform]:
        return [T.HalvingScale(self.scales, self.scale_range)]


@dataclass(kw_only=True, eq=False)
class Admix(SIM):
    """Copies (x + weight * partner) / 2^i (Wang et al., 2021). ``scales * mixes`` passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        scales: The number of scale factors.
        scale_range: ``(low, high)``; scale i is low + (high - low) / 2^i.
        at_copy: Whether the gradient is taken at the copy, and not through the transform.
        mixes: The number of partners, which all scales share.
        weight: The factor on the partner.

    Examples:
        >>> from usmm_lightning import Admix
        >>> Admix(mixes=2, weight=0.1).passes
        100
    """

    mixes: int = 3
    weight: float = 0.2

    def _build_scale_and_mask(self) -> list[T.Transform]:
        return [T.AddPartner(self.mixes, self.weight), *super()._build_scale_and_mask()]


@dataclass(kw_only=True, eq=False)
class DIM(Attack):
    """A random resize and pad (Xie et al., 2019). 1 pass per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        ratio: The side of the canvas, as a multiple of the image's.
        probability: The probability that a copy is transformed.

    Examples:
        >>> from usmm_lightning import DIM
        >>> DIM(ratio=1.2, copies=3).passes
        30
    """

    ratio: float = 1.1
    probability: float = 0.7

    def build_transforms(self) -> list[T.Transform]:
        return [T.ResizePad(self.ratio, self.probability)]


@dataclass(kw_only=True, eq=False)
class SIT(Attack):
    """One of ten operations on each block (Wang et al., 2023; also called SIA). 15 passes per step, as US-MM ran it.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        blocks: The number of blocks along each axis.

    Examples:
        >>> from usmm_lightning import SIT
        >>> SIT(blocks=2, copies=3).passes
        30
    """

    blocks: int = 3

    def build_transforms(self) -> list[T.Transform]:
        return [T.BlockOperations(self.blocks)]


@dataclass(kw_only=True, eq=False)
class BSR(Attack):
    """Block shuffle and rotation (Wang et al., 2024), in TransferAttack's form. 20 passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        blocks: The number of blocks along each axis.
        degrees: The bound of each strip's rotation.

    Examples:
        >>> from usmm_lightning import BSR
        >>> BSR(degrees=12, copies=3).passes
        30
    """

    blocks: int = 3
    degrees: float = 24.0

    def build_transforms(self) -> list[T.Transform]:
        return [T.BlockShuffle(self.blocks, self.degrees)]


@dataclass(kw_only=True, eq=False)
class OPS(Attack):
    """The image, and random operator chains on noisy copies (Guo et al., 2025). 1 + noises * chains passes per step.

    ``Attack`` describes the shared arguments, such as ``eps`` and ``steps``, and the call.

    Args:
        noises: The number of noise images per step.
        chains: The number of operator chains for each noise image.

    Examples:
        >>> from usmm_lightning import OPS
        >>> OPS(noises=2, chains=3).passes
        70
    """

    noises: int = 10
    chains: int = 20

    def build_transforms(self) -> list[T.Transform]:
        # Under L2 the radius would dwarf the pixels, so the noise keeps the scale of the default budget.
        unit = float(self.eps) if self.norm == "linf" else 16 / 255
        radii = [unit * halves / 2 for halves in range(1, 7)]
        return [T.WithOriginal(T.UniformNoise(radii, self.noises), T.OperatorChain(self.chains))]
