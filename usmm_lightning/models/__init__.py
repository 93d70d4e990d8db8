"""Pixels-to-logits models, their fast frozen copies, and input defenses."""

from usmm_lightning.models.classifier import Classifier
from usmm_lightning.models.defenses import JPEG, BitDepth, GaussianSmoothing, RandomResizePad
from usmm_lightning.models.ensemble import Ensemble

__all__ = ["JPEG", "BitDepth", "Classifier", "Ensemble", "GaussianSmoothing", "RandomResizePad"]
