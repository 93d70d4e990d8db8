"""Transforms that change each pixel's value and do not move it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from usmm_lightning.transforms.base import Transform, broadcast_per_row
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.utils.pixels import check_count


class _Scale(Transform):
    def __init__(self, scales: int, scale_range: tuple[float, float]) -> None:
        super().__init__()
        check_count("scales", scales)
        if len(scale_range) != 2 or not 0 <= scale_range[0] <= scale_range[1] <= 1:
            raise ValueError(f"scale_range must be (low, high) with 0 <= low <= high <= 1, got {scale_range}.")
        self.copies = scales
        self.low, self.high = scale_range

    def get_position(self, copy: Tensor) -> Tensor:
        """Where each copy's scale lies, from 0 at ``low`` to 1 at ``high``."""
        raise NotImplementedError

    def draw(self, rows: Rows) -> Draws:
        return Draws(scale=self.low + (self.high - self.low) * self.get_position(rows.copy.to(rows.x.dtype)))

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        return x * broadcast_per_row(draws["scale"])


class UniformScale(_Scale):
    """Multiplies by one of ``scales`` evenly spaced factors; a single one is the upper bound (US-MM, Eq. 7).

    Args:
        scales: The number of scale factors.
        scale_range: The smallest and the largest scale factor.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import UniformScale
        >>> UniformScale(scales=3)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, scales: int = 5, scale_range: tuple[float, float] = (0.1, 0.75)) -> None:
        super().__init__(scales, scale_range)

    def get_position(self, copy: Tensor) -> Tensor:
        return copy / (self.copies - 1) if self.copies > 1 else torch.ones_like(copy)


class HalvingScale(_Scale):
    """Multiplies copy i by low + (high - low) / 2^i (US-MM, Eq. 6). The default range is SIM's.

    Args:
        scales: The number of scale factors.
        scale_range: ``(low, high)``; scale i is low + (high - low) / 2^i.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import HalvingScale
        >>> HalvingScale(scales=3)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, scales: int = 5, scale_range: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__(scales, scale_range)

    def get_position(self, copy: Tensor) -> Tensor:
        return torch.exp2(-copy)


class MixMask(Transform):
    """Multiplies by 1 - r + 2r * partner and clips to [0, 1], with a new partner for every copy (US-MM, Eq. 8).

    Args:
        mixes: The number of copies per image that an attack makes by default.
        mix_range: The r of the mask, from 0 to 1.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import MixMask
        >>> MixMask(mix_range=0.3)(torch.rand(2, 3, 8, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, mixes: int = 3, mix_range: float = 0.5) -> None:
        super().__init__()
        check_count("mixes", mixes)
        if not 0 <= mix_range <= 1:
            raise ValueError(f"mix_range must lie in [0, 1], got {mix_range}.")
        self.copies, self.mix_range, self.needs_partners = mixes, mix_range, mix_range > 0

    def draw(self, rows: Rows) -> Draws:
        return Draws(partner=rows.partners()) if self.needs_partners else Draws()

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        if self.needs_partners:
            x = draws["partner"].mul(2 * self.mix_range).add_(1 - self.mix_range) * x
        return x.clamp(0, 1)


class AddPartner(Transform):
    """Adds ``weight`` times one of ``mixes`` partners, which the copies of other parts share (Admix). Unclipped.

    Args:
        mixes: The number of partners for each image and step.
        weight: The factor on the partner.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import AddPartner
        >>> AddPartner(weight=0.1)(torch.rand(2, 3, 8, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 3, 8, 8])
    """

    needs_partners = True

    def __init__(self, mixes: int = 3, weight: float = 0.2) -> None:
        super().__init__()
        check_count("mixes", mixes)
        self.copies, self.weight = mixes, weight

    def draw(self, rows: Rows) -> Draws:
        return Draws(partner=rows.partners(shared=True))

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        return x.add(draws["partner"], alpha=self.weight)


class UniformNoise(Transform):
    """Adds one of ``copies`` noise images, each uniform within a radius chosen from ``radii``. Unclipped.

    Args:
        radii: The half-widths to choose from, in pixel units.
        copies: The number of copies per image that an attack makes by default.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import UniformNoise
        >>> UniformNoise(radii=[0.05, 0.1])(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, radii: Sequence[float] = (16 / 255,), copies: int = 1) -> None:
        super().__init__()
        check_count("copies", copies)
        self.copies, self.radii = copies, tuple(radii)

    def draw(self, rows: Rows) -> Draws:
        choice = rows.integers(len(self.radii), shared=True)
        radius = sum((choice == index).to(rows.x.dtype) * value for index, value in enumerate(self.radii))
        return Draws(noise=rows.noise(shared=True), radius=radius)

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        return x.addcmul(draws["noise"], broadcast_per_row(draws["radius"]))
