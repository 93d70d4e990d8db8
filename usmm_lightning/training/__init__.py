"""Adversarial training, surrogate fitting, and the stock LightningModule and DataModule."""

from usmm_lightning.training.losses import mart_loss, trades_loss
from usmm_lightning.training.mixed_batch import MixedBatch
from usmm_lightning.training.surrogates import fit_pretrained_surrogate, fit_surrogates

__all__ = ["MixedBatch", "fit_pretrained_surrogate", "fit_surrogates", "mart_loss", "trades_loss"]
