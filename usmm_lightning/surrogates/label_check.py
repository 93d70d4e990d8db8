"""Whether a surrogate's outputs correspond to the labels."""

from dataclasses import dataclass

from torch import Tensor

from usmm_lightning.metrics.counts import Counts

MIN_CLASS_IMAGES = 3


@dataclass(frozen=True)
class LabelCheck:
    """``reason`` says why no label can be used; ``mismatched_classes`` are single labels that cannot."""

    reason: str | None = None
    mismatched_classes: tuple[int, ...] = ()
    accuracy: float | None = None

    def describe(self, name: str) -> tuple[str, ...]:
        if self.reason:
            return (f"{name} {self.reason}, so its own predictions were attacked in place of the labels.",)
        if self.mismatched_classes:
            classes = ", ".join(map(str, self.mismatched_classes))
            return (f"{name} maps the labels {classes} to other classes, so its own predictions were attacked there.",)
        return ()


def check_predictions(predictions: Tensor, labels: Tensor, own_class_count: int) -> LabelCheck:
    """Compare a surrogate's predictions on a sample with the labels."""
    if int(labels.max()) >= own_class_count:
        return LabelCheck(f"has {own_class_count} classes and the labels more")
    counts = Counts(len(labels), int((predictions == labels).sum()))
    accuracy = counts.rate("clean_acc")
    if counts.is_at_chance(own_class_count) or (len(labels) > 1 and not accuracy):
        return LabelCheck(f"is at chance on the labels ({accuracy:.0%} of {len(labels)} images)", (), accuracy)
    mismatched = []
    for label in labels.unique().tolist():
        found = predictions[labels == label]
        if len(found) >= MIN_CLASS_IMAGES and label not in found and found.bincount().max() >= 0.7 * len(found):
            mismatched.append(label)
    return LabelCheck(None, tuple(mismatched), accuracy)
