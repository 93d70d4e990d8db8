"""Rejecting unsupported modules and strategies before any work starts."""

import inspect
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

# By name, so that both Lightning namespaces match.
_BASE_CLASSES = {"LightningModule", "LightningDataModule"}
_SHARDED = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def defines_method(owner: object, method: str) -> bool:
    """Whether the user's module or DataModule, of either Lightning namespace, overrides ``method``."""
    parent = next(kind for kind in type(owner).__mro__[::-1] if kind.__name__ in _BASE_CLASSES)
    return is_overridden(method, owner, parent)


def has_image_forward(module: LightningModule) -> bool:
    """Whether the user's ``forward`` can be called with the images alone."""
    try:
        inspect.signature(module.forward).bind(None)
    except TypeError:
        return False
    return defines_method(module, "forward")


def is_sharded(trainer: Trainer) -> bool:
    strategy = trainer.strategy
    # DeepSpeed shards parameters only in stage 3.
    return any(kind.__name__ in _SHARDED for kind in type(strategy).__mro__) and getattr(strategy, "zero_stage_3", True)


def check_step(module: LightningModule, step: str) -> None:
    if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
        raise ValueError(
            f"USMMCallback never sees the batches of a {step} that takes dataloader_iter. Take a batch instead."
        )


def check_live(trainer: Trainer, module: LightningModule, forward: Any) -> None:
    """For a run that attacks or scores the LightningModule itself."""
    if is_sharded(trainer):
        raise ValueError(
            f"Under {type(trainer.strategy).__name__} every forward pass is a collective, so USMMCallback can neither "
            "attack nor score the module itself. Pass surrogates= and score_module=False, and audit a checkpoint later."
        )
    if isinstance(forward, str) and not callable(getattr(module, forward, None)):
        raise ValueError(f"forward={forward!r} is not a method of {type(module).__name__}.")
    if forward is None and not defines_method(module, "forward"):
        raise ValueError(
            f"{type(module).__name__} has no forward(). Define it, or tell USMMCallback how to get logits: "
            "forward=lambda module, x: module.net(x)."
        )
