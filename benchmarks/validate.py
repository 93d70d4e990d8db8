"""A default Trainer and a default callback on real photographs: ResNet-18's examples against Inception-v3."""

import argparse
from pathlib import Path

import lightning as L
import torch
from images import load_split
from torch.utils.data import DataLoader, TensorDataset

from usmm_lightning import Classifier, USMMCallback


class Inception(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Classifier.pretrained("inception_v3.tv_in1k")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)

    def validation_step(self, batch: object, batch_idx: int) -> None:
        """The callback measures everything."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="WordNet-id directories of ImageNet images")
    parser.add_argument("--images", type=int, default=100)
    arguments = parser.parse_args()
    callback = USMMCallback(surrogates=["resnet18.tv_in1k"])
    loader = DataLoader(TensorDataset(*load_split(arguments.data, "report", arguments.images)), batch_size=20)
    L.Trainer(callbacks=[callback], logger=False).validate(Inception(), loader)
    print(callback.report)
