"""Attacks inside a Lightning Trainer."""

from usmm_lightning.callback.callback import USMMCallback
from usmm_lightning.callback.transfer import transfer_report

__all__ = ["USMMCallback", "transfer_report"]
