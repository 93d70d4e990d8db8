"""Training for a fixed time, so that a cheaper defence gets more steps."""

import time
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from loading import augment_images
from torch import Tensor, nn
from torch.utils.data import DataLoader

from usmm_lightning.freezing.network import get_native_dtype

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARMUP_FRACTION = 0.15
# On a CPU, processor time: other programs on the machine then cannot shorten a run.
read_clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time


class TimedModule(LightningModule):
    """Its learning rate rises and then falls to zero over ``seconds``."""

    def __init__(self, network: nn.Module, seconds: float, learning_rate: float) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.seconds, self.learning_rate = seconds, learning_rate
        self.start_time: float | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.network(((x - 0.5) / 0.25).contiguous(memory_format=torch.channels_last))

    def on_after_batch_transfer(self, batch: tuple[Tensor, Tensor], dataloader_idx: int) -> tuple[Tensor, Tensor]:
        return augment_images(batch[0] / 255), batch[1]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        self.start_time = self.start_time or read_clock()
        progress = min(1.0, (read_clock() - self.start_time) / self.seconds)
        self.trainer.should_stop = progress == 1
        factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        self.optimizers().param_groups[0]["lr"] = self.learning_rate * factor
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.05, fused=True)


def fit_module(module: TimedModule, loader: DataLoader, *callbacks: Callback) -> dict[str, Any]:
    """Return the trained weights and the number of epochs."""
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        precision="bf16-mixed" if get_native_dtype(DEVICE) == torch.bfloat16 else "32-true",
        max_epochs=-1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module.train(), loader)
    return {"weights": module.state_dict(), "epochs": trainer.global_step / len(loader)}
