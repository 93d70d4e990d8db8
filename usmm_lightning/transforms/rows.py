"""The (image, copy) pairs of one step, and the random draws made for them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from usmm_lightning.transforms.partners import PartnerPool
from usmm_lightning.transforms.random_source import RandomSource


class Draws(dict[str, Any]):
    """A transform's parameters. Each value has one entry per row and can be sliced.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import Draws
        >>> Draws(gain=torch.arange(4)).take(slice(1, 3))
        {'gain': tensor([1, 2])}
    """

    def take(self, chunk: slice) -> "Draws":
        return Draws({k: v.take(chunk) if isinstance(v, Draws) else v[chunk] for k, v in self.items()})


@dataclass(frozen=True)
class Lookup:
    """An image-sized parameter, fetched only for the chunk that is being built."""

    table: Tensor
    index: Tensor

    def __getitem__(self, chunk: slice) -> Tensor:
        return self.table.index_select(0, self.index[chunk])


@dataclass(frozen=True)
class Rows:
    """What a transform draws for: ``len(rows)`` copies of the images ``x``, image by image.

    Attributes:
        x: The clean pixels.
        image: Each row's index into ``x``.
        copy: Each row's copy number, which is less than ``copies``.
        copies: The number of distinct copies that the transform has.
        cycle: Each row's index among the ``cycle_count`` runs of an image through its copies.
        cycle_count: The number of those runs, over all images.
        pool: The source of ``partners``.
        random: The source of all draws.
    """

    x: Tensor
    image: Tensor
    copy: Tensor
    copies: int
    cycle: Tensor
    cycle_count: int
    pool: PartnerPool | None
    random: RandomSource

    @classmethod
    def create(
        cls, x: Tensor, per_image: int, first_copy: Tensor, copies: int, pool: PartnerPool | None, random: RandomSource
    ) -> Self:
        """``per_image`` rows for each image, which cycle through ``copies`` from that image's ``first_copy``."""
        row = torch.arange(len(x) * per_image, device=x.device)
        image, copy_offset = row // per_image, row % per_image
        image_cycles = -(-per_image // copies)
        copy = (first_copy[image] + copy_offset) % copies
        return cls(
            x, image, copy, copies, image * image_cycles + copy_offset // copies, len(x) * image_cycles, pool, random
        )

    def __len__(self) -> int:
        return len(self.image)

    def renumber(self, copy: Tensor, copies: int) -> Self:
        """The same rows, as a part with ``copies`` copies of its own sees them."""
        return replace(self, copy=copy % copies, copies=copies)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0, shared: bool = False) -> Tensor:
        """Uniform draws shaped (rows, *shape). With ``shared``, an image's rows with one copy number get one draw."""
        if shared:
            return (
                low
                + (high - low) * self.random.draw_uniform(self.cycle_count, self.copies, *shape)[self.cycle, self.copy]
            )
        return low + (high - low) * self.random.draw_uniform(len(self), *shape)

    def integers(self, high: int | Tensor, *shape: int, shared: bool = False) -> Tensor:
        """Integers in [0, high), shaped (rows, *shape)."""
        # The factor keeps a draw just under 1 from rounding up to high.
        return (self.uniform(*shape, shared=shared) * (1 - 2**-22) * high).long()

    def partners(self, *, shared: bool = False) -> Lookup:
        """A clean image of another class for each row."""
        if self.pool is None:
            raise RuntimeError("A transform that draws partners must set needs_partners = True.")
        return Lookup(self.pool.images, self.pool.select_indices(self.image, self.uniform(shared=shared)))

    def noise(self, *, shared: bool = False) -> Lookup:
        """An image of uniform noise in [-1, 1] for each row.

        Rows are windows into one stream, so memory does not grow with them and chunking changes nothing.
        """
        channels, height, width = self.x.shape[1:]
        size = channels * height * width
        stream = self.random.draw_shared_uniform(2 * size).mul_(2).sub_(1)
        windows = stream.as_strided((size, channels, height, width), (1, height * width, width, 1))
        return Lookup(windows, self.integers(size, shared=shared))
