"""Adversarial training, surrogate fitting, and the stock LightningModule and DataModule."""

from usmm_lightning.surrogates import fit_pretrained_surrogate, fit_surrogates
from usmm_lightning.training.losses import mart_loss, trades_loss
from usmm_lightning.training.mixed_batch import MixedBatch

__all__ = ["MixedBatch", "fit_pretrained_surrogate", "fit_surrogates", "mart_loss", "trades_loss"]
