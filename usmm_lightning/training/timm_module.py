"""The stock LightningModule. It takes plain pixels, so the callback needs no mean or std."""

from typing import Any, Literal, override

import timm
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor

from usmm_lightning.loading.fit_checkpoint import DATA_KEY
from usmm_lightning.loading.pretrained import check_has_head, get_timm_preprocessing
from usmm_lightning.loading.timm_networks import get_size_arguments
from usmm_lightning.training.losses import mart_loss, trades_loss
from usmm_lightning.training.mixed_batch import MixedBatch

PAIRED_LOSSES = {"trades": trades_loss, "mart": mart_loss}


class TimmClassifier(LightningModule):
    """A timm network trained with AdamW and a cosine schedule.

    Args:
        name: A timm architecture, with or without a weights tag.
        num_classes: The size of the head; by default the weights' own.
        pretrained: Whether to start from the published weights.
        size: The side that images are resized to for the network; by default they are not resized.
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay.
        loss: The training loss. TRADES and MART need a ``USMMCallback`` that trains.
        beta: The weight of their divergence term.

    Attributes:
        training_size: The (height, width) of the training images. It is saved in checkpoints.
        class_names: The name of each output, if the data has names. They are saved in checkpoints.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str = "resnet18.tv_in1k",
        num_classes: int | None = None,
        pretrained: bool = True,
        size: int | None = None,
        lr: float = 3e-4,
        weight_decay: float = 0.01,
        loss: Literal["cross_entropy", "trades", "mart"] = "cross_entropy",
        beta: float = 6.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if loss not in ("cross_entropy", *PAIRED_LOSSES):
            raise ValueError(f"loss must be 'cross_entropy', 'trades' or 'mart', got {loss!r}.")
        if not timm.is_model(name):
            raise ValueError(f"{name!r} is not a timm architecture. See timm.list_models().")
        size_arguments = get_size_arguments(name, (size, size) if size else None)
        self.net = timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **size_arguments)
        check_has_head(self.net, name)
        self.size = size
        self.training_size: tuple[int, ...] | None = None
        self.class_names: list[str] | None = None
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(get_timm_preprocessing(self.net)[statistic]).view(-1, 1, 1))

    @override
    def on_train_start(self) -> None:
        self.class_names = getattr(getattr(self.trainer, "datamodule", None), "class_names", self.class_names)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[DATA_KEY] = {"size": self.training_size, "class_names": self.class_names}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = checkpoint.get(DATA_KEY, {})
        self.training_size, self.class_names = data.get("size"), data.get("class_names")

    def forward(self, x: Tensor) -> Tensor:
        if self.size and x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bilinear", antialias=max(x.shape[2:]) > self.size)
        logits: Tensor = self.net(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        return logits

    def _run_step(self, batch: tuple[Tensor, Tensor], stage: str) -> Tensor:
        x, y = batch
        logits = self(x)
        return self._log_step(F.cross_entropy(logits, y), logits, y, stage)

    def _log_step(self, loss: Tensor, logits: Tensor, y: Tensor, stage: str) -> Tensor:
        accuracy = (logits.argmax(1) == y).float().mean()
        self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": accuracy}, prog_bar=True, sync_dist=stage != "train")
        return loss

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        self.training_size = tuple(batch[0].shape[2:])
        if self.hparams["loss"] not in PAIRED_LOSSES:
            return self._run_step(batch, "train")
        mixed_batch, y = self._get_adversarial_batch(), batch[1]
        clean_logits, adversarial_logits = self(mixed_batch.clean), self(mixed_batch.adversarial)
        loss = PAIRED_LOSSES[self.hparams["loss"]](clean_logits, adversarial_logits, y, self.hparams["beta"])
        return self._log_step(loss, adversarial_logits, y, "train")

    def _get_adversarial_batch(self) -> MixedBatch:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(mixed_batch := getattr(callback, "adversarial_batch", None), MixedBatch):
                return mixed_batch
        raise ValueError(f"loss={self.hparams['loss']!r} needs a USMMCallback with train_fraction above 0.")

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._run_step(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._run_step(batch, "test")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, int(min(self.trainer.estimated_stepping_batches, 1e9))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
