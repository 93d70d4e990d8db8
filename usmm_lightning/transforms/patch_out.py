"""PNA's random subset of perturbed patches."""

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform
from usmm_lightning.transforms.rows import Draws, Lookup, Rows
from usmm_lightning.utils.pixels import check_count


class PatchOut(Transform):
    """Keeps the perturbation on a random subset of patches, and restores the clean pixels elsewhere.

    Args:
        patch_size: The side of a patch, in pixels.
        keep_fraction: The fraction of patches that stay perturbed; at least one does.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import PatchOut
        >>> PatchOut(patch_size=4)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, patch_size: int = 16, keep_fraction: float = 130 / 196) -> None:
        super().__init__()
        check_count("patch_size", patch_size)
        if not 0 < keep_fraction <= 1:
            raise ValueError(f"keep_fraction must lie in (0, 1], got {keep_fraction}.")
        self.patch_size, self.keep_fraction = patch_size, keep_fraction

    def draw(self, rows: Rows) -> Draws:
        height, width = (-(-side // self.patch_size) for side in rows.x.shape[2:])
        ranks = rows.uniform(height * width).argsort(1).view(-1, 1, height, width)
        return Draws(kept=ranks < max(1, round(self.keep_fraction * height * width)), clean=Lookup(rows.x, rows.image))

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        patch_y, patch_x = (torch.arange(side, device=x.device) // self.patch_size for side in x.shape[2:])
        return torch.where(draws["kept"][..., patch_y[:, None], patch_x], x, draws["clean"])
