"""Accuracy under MI-FGSM against the scale of a cosine classifier's scores. It needs no data, and takes seconds."""

from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning import MIFGSM

CLASS_COUNT, EPS, SCALES = 200, 13 / 255, (0.01, 1, 5, 10, 30, 100, 10_000)


def compute_scores(prototypes: Tensor, scale: float, x: Tensor) -> Tensor:
    return scale * F.normalize(x.flatten(1) - 0.5) @ F.normalize(prototypes.flatten(1)).T


def main() -> None:
    prototypes, noise = 0.06 * torch.randn(2, CLASS_COUNT, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    x, y = (0.5 + prototypes + noise).clamp(0, 1), torch.arange(CLASS_COUNT)
    table = pd.DataFrame(dtype=float)
    for scale in SCALES:
        model = partial(compute_scores, prototypes, scale)
        for loss in ("adaptive", "cross_entropy"):
            is_correct = model(MIFGSM(eps=EPS, loss=loss)(model, x, y)).argmax(1) == y
            table.loc[loss, f"{scale:g}"] = 100 * float(is_correct.float().mean())
    print(f"Accuracy in %, n = {CLASS_COUNT}\n{table.round(1).to_markdown()}")


if __name__ == "__main__":
    main()
