"""A plain LightningModule and a silent Trainer."""

import logging
import time
import warnings

import lightning as L
import torch
import torch.nn.functional as F

import usmm_lightning.callback  # noqa: F401 (it sets up both namespaces' loggers, which are silenced next)

for namespace in ("lightning.pytorch", "pytorch_lightning"):
    logging.getLogger(namespace).setLevel(logging.ERROR)
warnings.simplefilter("ignore")


def synchronize(device: torch.device) -> float:
    """Return the time at which the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Module(L.LightningModule):
    """Its steps do next to nothing, so that the time is the callback's."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.offset = model, torch.nn.Parameter(torch.zeros(()))
        self.end_times: list[float] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.mse_loss(self.offset, batch[0].mean())

    def validation_step(self, batch: object, batch_idx: int) -> None:
        """The callback measures everything."""

    def on_train_batch_end(self, *_) -> None:
        self.end_times.append(synchronize(self.device))

    on_validation_batch_end = on_train_batch_end

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.offset], 0.1)


def create_trainer(*callbacks: L.Callback, **options) -> L.Trainer:
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(callbacks=list(callbacks), **silent, **{"accelerator": "cpu", "max_epochs": 1} | options)
