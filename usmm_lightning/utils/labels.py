"""Validation of labels."""

import torch
from torch import Tensor

IGNORE_INDEX = -100  # cross_entropy's default
NO_CLASS = -1  # a missing label or target, or the prediction of NaN logits


def to_classes(y: Tensor, image_count: int) -> Tensor:
    """One class index per image, from indices, an (N, 1) column or soft labels (their top class)."""
    y = torch.as_tensor(y).detach().as_subclass(Tensor)
    if y.ndim not in (1, 2) or len(y) != image_count:
        raise ValueError(f"Expected one label for each of {image_count} images, got labels shaped {tuple(y.shape)}.")
    if y.ndim == 2 and y.shape[1] > 1:
        y = y.float()
        is_multi_label = ((y > 0.55).sum(1) > 1) | (y == 0).all(1)
        if is_multi_label.any() & ((y >= 0) & (y <= 1)).all():  # Other values are a teacher's logits.
            raise ValueError(
                "The labels are multi-label targets: a row has several classes, or none. Only single-label "
                "classification is supported; pass class indices, or score one output at a time as a binary head."
            )
        return y.argmax(1)
    return (y.round() if y.is_floating_point() else y).reshape(image_count).to(torch.long, copy=True)


def check_labels(labels: Tensor, class_count: int, model_name: str) -> None:
    low, high = (int(bound) for bound in labels.aminmax())
    if low < 0 or high >= class_count:
        raise ValueError(
            f"Label {low if low < 0 else high} is out of range: {model_name} has classes 0 to {class_count - 1}. "
            "Correct the labels, or map them to the model's outputs with Classifier(classes=...)."
        )


def predict_from_logits(logits: Tensor) -> Tensor:
    return logits.argmax(1).masked_fill_(logits.isnan().any(1), NO_CLASS)
