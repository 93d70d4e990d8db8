"""Surrogates fitted to the user's classes."""

from usmm_lightning.surrogates.pool import fit_pretrained_surrogate, fit_surrogates

__all__ = ["fit_pretrained_surrogate", "fit_surrogates"]
