"""Where an attack's random numbers come from."""

import math
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

BLOCK_SIZE = 1024
SEED_COUNT = 2**24  # As many as a float32 uniform draw distinguishes.


class RandomSource:
    """One generator for a whole batch; None is the global one. Draws have the dtype and device of ``x``.

    The first dimension of every draw is a multiple of ``len(x)``, and is ordered by image.
    """

    def __init__(self, x: Tensor, generator: torch.Generator | None) -> None:
        if generator is not None and generator.device.type != x.device.type:
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            generator = torch.Generator(x.device).manual_seed(int(seed))
        self.generator, self.image_count, self.dtype, self.device = generator, len(x), x.dtype, x.device

    def draw_uniform(self, *shape: int) -> Tensor:
        return self.draw_shared_uniform(*shape)

    def draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device=self.device)

    def draw_shared_uniform(self, *shape: int) -> Tensor:
        """Values of any shape, which belong to no single image."""
        return torch.rand(shape, generator=self.generator, dtype=self.dtype, device=self.device)

    def draw_copy_offsets(self, copies: int) -> Tensor:
        """Each image's first copy number, evenly distributed over ``copies``."""
        offset = torch.randint(copies, (), generator=self.generator, device=self.device)
        return torch.arange(self.image_count, device=self.device) + offset


class PerImageRandomSource(RandomSource):
    """A generator for each image, so that an image's draws do not depend on the rest of its batch."""

    def __init__(self, x: Tensor, image_seeds: Sequence[int], shared_seed: int) -> None:
        super().__init__(x, torch.Generator(x.device).manual_seed(shared_seed))
        self._generators = [torch.Generator().manual_seed(seed) for seed in image_seeds]
        self._buffer = x.new_empty(len(x), 0)

    @override
    def draw_uniform(self, *shape: int) -> Tensor:
        count = math.prod(shape) // self.image_count
        if self._buffer.shape[1] < count:  # Values are drawn in blocks, since each refill loops over the images.
            blocks = [torch.rand(max(count, BLOCK_SIZE), generator=g, dtype=self.dtype) for g in self._generators]
            self._buffer = torch.stack(blocks).to(self.device)
        values, self._buffer = self._buffer[:, :count], self._buffer[:, count:]
        return values.reshape(shape)

    @override
    def draw_normal(self, *shape: int) -> Tensor:
        uniform = self.draw_uniform(*shape).clamp(min=torch.finfo(self.dtype).eps / 4)
        return (2 * uniform - 1).erfinv_().mul_(math.sqrt(2))  # special.ndtri has no MPS kernel.

    @override
    def draw_copy_offsets(self, copies: int) -> Tensor:
        return (self.draw_uniform(self.image_count) * copies).long()
