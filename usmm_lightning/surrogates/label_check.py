"""Whether a surrogate's outputs correspond to the labels."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.metrics.counts import Counts

MIN_CLASS_IMAGES = 3
MIN_MAPPED_FRACTION = 0.7
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class LabelCheck:
    """What a labelled sample shows about a surrogate.

    Attributes:
        reason: Why no label can be used.
        mismatched_classes: Single labels that cannot.
        accuracy: The mean accuracy over classes.
        max_accuracy: Its upper confidence bound.
    """

    reason: str | None = None
    mismatched_classes: tuple[int, ...] = ()
    accuracy: float | None = None
    max_accuracy: float = 1.0

    def describe(self, name: str) -> tuple[str, ...]:
        if self.reason:
            return (f"{name} {self.reason}, so its own predictions were attacked in place of the labels.",)
        if self.mismatched_classes:
            classes = ", ".join(map(str, self.mismatched_classes))
            return (f"{name} maps the labels {classes} to other classes, so its own predictions were attacked there.",)
        return ()


def _find_mismatched_classes(predictions: Tensor, labels: Tensor) -> tuple[int, ...]:
    """Classes whose images go to a class whose own images go elsewhere too. Mere confusion or a prior does not."""
    by_class = {label: predictions[labels == label] for label in labels.unique().tolist()}
    missed = {
        label: found for label, found in by_class.items() if len(found) >= MIN_CLASS_IMAGES and label not in found
    }
    return tuple(
        label
        for label, found in missed.items()
        if int(found.mode().values) in missed and found.bincount().max() >= MIN_MAPPED_FRACTION * len(found)
    )


def check_logits(logits: Tensor, labels: Tensor) -> LabelCheck:
    """Compare a surrogate's logits on a sample with the labels."""
    class_count, predictions = logits.shape[1], logits.argmax(1)
    if int(labels.max()) >= class_count:
        return LabelCheck(f"has {class_count} classes and the labels more")
    members = F.one_hot(labels.unique(return_inverse=True)[1]).T.to(logits.dtype)  # (class, image)
    sizes, correct = members.sum(1), members @ (predictions == labels).to(logits.dtype)
    accuracy, smoothed = float((correct / sizes).mean()), (correct + 0.5) / (sizes + 1)
    standard_error = math.sqrt((smoothed * (1 - smoothed) / sizes).sum()) / len(sizes)
    # A prior can hide the right class order, so the logits are also read without each class's offset.
    centered = logits - (members @ logits / sizes[:, None]).mean(0)
    counts = Counts(len(labels), int(max(correct.sum(), (centered.argmax(1) == labels).sum())))
    if counts.is_at_chance(class_count) or (len(labels) > 1 and not counts.clean_correct):
        return LabelCheck(
            f"is at chance on the labels ({accuracy:.0%} of {len(labels)} images)", (), accuracy, accuracy
        )
    mismatched = _find_mismatched_classes(predictions, labels)
    return LabelCheck(None, mismatched, accuracy, accuracy + STANDARD_ERRORS * standard_error)
