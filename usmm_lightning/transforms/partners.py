"""The pool that mixing transforms take images of other classes from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.utils.labels import IGNORE_INDEX, to_classes
from usmm_lightning.utils.pixels import to_pixels

Partners = tuple[Tensor, Tensor]


def _drop_ignored(images: Tensor, classes: Tensor) -> Partners:
    is_kept = classes != IGNORE_INDEX
    if (kept_count := int(is_kept.sum())) == 0:
        raise ValueError(f"Mixing needs a partner whose label is not {IGNORE_INDEX}, got none among {len(images)}.")
    return (images, classes) if kept_count == len(images) else (images[is_kept], classes[is_kept])


def match_partners(partners: Partners, x: Tensor) -> Partners:
    """Validate partners, and return those whose label is not ignored, with the size, dtype and device of ``x``."""
    images = to_pixels(partners[0]).to(x)
    classes = to_classes(partners[1], len(images)).to(x.device)
    if images.shape[1] != x.shape[1]:
        raise ValueError(f"Partners have {images.shape[1]} channel(s), but the images have {x.shape[1]}.")
    if images.shape[2:] != x.shape[2:]:
        images = F.interpolate(images, x.shape[2:], mode="bilinear", antialias=True)
    return _drop_ignored(images, classes)


class PartnerPool:
    """Clean images from which each of ``x``, of class ``labels``, can be given one of another class."""

    def __init__(self, x: Tensor, labels: Tensor | None, partners: Partners | None = None) -> None:
        if labels is None:
            raise ValueError("Mixing takes partners from other classes, so it needs the labels: pass y.")
        self.images, classes = _drop_ignored(x, labels) if partners is None else match_partners(partners, x)
        sorted_classes, self._order = classes.sort(stable=True)
        self._class_start = torch.searchsorted(sorted_classes, labels)
        self._class_size = torch.searchsorted(sorted_classes, labels, right=True) - self._class_start
        unmatched_labels = labels[self._class_size == len(classes)]
        if len(unmatched_labels):
            raise ValueError(
                f"Mixing needs an image of another class than {int(unmatched_labels[0])}, and the "
                f"{'batch' if partners is None else 'pool'} has none. Pass partners=(images, labels) "
                "with two classes, or call with_partners on the transform."
            )

    def select_indices(self, image: Tensor, uniform: Tensor) -> Tensor:
        """Map a uniform draw per row to a pool index, evenly over the images of other classes."""
        class_size, candidate_count = self._class_size[image], len(self._order) - self._class_size[image]
        rank = torch.minimum((uniform * candidate_count).long(), candidate_count - 1)
        return self._order[rank + class_size * (rank >= self._class_start[image])]
