"""The figure of ``surrogates="auto"`` beside that of an attacker who repeats the victim's recipe on other images."""

import argparse
from functools import partial
from pathlib import Path

import pandas as pd
import timm
import torch
import torch.nn.functional as F
from audit import Images, create_imagenet_task, create_loader, get_or_compute, train_model
from torch import nn

from usmm_lightning import Classifier, StrongTransfer, transfer_report

# Each backbone, and the epochs for which all of its weights are fine-tuned.
RECIPES = {"vit_small_patch14_dinov2.lvd142m": 0, "convnext_tiny.fb_in1k": 0, "resnet18.a1_in1k": 5}


def train_victim(name: str, data: Images) -> Classifier:
    """Fit a logistic head until it converges, and then all weights if the recipe says so."""
    x, y = data
    backbone = timm.create_model(name, True, num_classes=0, **({"img_size": 224} if "patch" in name else {})).eval()
    mean, std = backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
    with torch.no_grad():
        features = torch.cat([Classifier(backbone, mean, std)(part / 255) for part in x.split(16)])
    head = nn.Linear(features.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.AdamW(head.parameters(), 3e-3, weight_decay=0.1)
    for _ in range(300):
        F.cross_entropy(head(features), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    model = Classifier(nn.Sequential(backbone, head), mean, std, 224).eval()
    return train_model(model, data, RECIPES[name], 3e-4, 16) if RECIPES[name] else model


def measure_accuracy(frame: pd.DataFrame, surrogates: list[str]) -> float:
    """The worst case per image over the clean image and the examples of ``surrogates``, in %."""
    is_fooled = (frame.adversarial_prediction != frame.label) & frame.surrogate.isin(surrogates)
    return 100 * (1 - (is_fooled | (frame.clean_prediction != frame.label)).groupby(frame.image_id).any().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ImageNet photographs in WordNet-id directories")
    parser.add_argument("--out", type=Path, default=Path("runs/backbones"), help="where the run resumes")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    task = create_imagenet_task(arguments.data, arguments.out, "report", None)
    owner_data, attacker_data = ((task.train[0][start::2], task.train[1][start::2]) for start in (0, 1))
    victims, references = (
        {
            name: get_or_compute(arguments.out / f"{role}-{name}.pt", partial(train_victim, name, data))[0]
            for name in RECIPES
        }
        for role, data in (("victim", owner_data), ("reference", attacker_data))
    )
    report = transfer_report(
        create_loader(*task.test),
        surrogates={"auto": "auto"} | {f"reference {name}": model for name, model in references.items()},
        surrogate_data=create_loader(*attacker_data),
        victims=victims,
        attack=StrongTransfer(eps="8/255", copies=1),
        resume_dir=arguments.out / "scores",
    )
    pool, rows = ["auto_ensemble", "auto_scratch", "auto_adversarial"], {}
    for name, frame in report.to_frame("image").groupby("victim", sort=False):
        # One run serves all victims, so each is judged without the other victims' backbones.
        own = [key for key, model in report.models.items() if "pool" in model and name in model["weights"]]
        columns = {"clean": [], "pool alone": pool, "auto": pool + own, "reference": [f"reference {name}"]}
        rows[name] = {column: measure_accuracy(frame, surrogates) for column, surrogates in columns.items()}
    print(f"Accuracy in %, n = {len(task.test[1])}, fitted on {len(attacker_data[1])} images")
    print(pd.DataFrame(rows).T.round(1).to_markdown())
