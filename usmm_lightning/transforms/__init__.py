"""Transforms make copies of an image. Each is an ``nn.Module`` and also works as an ordinary augmentation."""

from usmm_lightning.transforms.adversarial import AdversarialTransform
from usmm_lightning.transforms.base import AtCopy, Compose, ModuleTransform, Transform, WithOriginal
from usmm_lightning.transforms.block_operations import BlockOperations
from usmm_lightning.transforms.block_shuffle import BlockShuffle
from usmm_lightning.transforms.intensity import AddPartner, HalvingScale, MixMask, UniformNoise, UniformScale
from usmm_lightning.transforms.operator_chain import OperatorChain
from usmm_lightning.transforms.patch_out import PatchOut
from usmm_lightning.transforms.resize_pad import ResizePad
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.shift_rotate import ShiftRotate

__all__ = [
    "AddPartner",
    "AdversarialTransform",
    "AtCopy",
    "BlockOperations",
    "BlockShuffle",
    "Compose",
    "Draws",
    "HalvingScale",
    "MixMask",
    "ModuleTransform",
    "OperatorChain",
    "PatchOut",
    "ResizePad",
    "Rows",
    "ShiftRotate",
    "Transform",
    "UniformNoise",
    "UniformScale",
    "WithOriginal",
]
