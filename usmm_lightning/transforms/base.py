"""The transform protocol, and the ways to combine transforms."""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from usmm_lightning.models.defenses import apply_defense
from usmm_lightning.transforms.partners import PartnerPool, Partners
from usmm_lightning.transforms.random_source import SEED_COUNT, RandomSource
from usmm_lightning.transforms.rows import Draws, Rows
from usmm_lightning.transforms.samples import apply_to_inputs
from usmm_lightning.utils.labels import to_classes
from usmm_lightning.utils.pixels import cast_within_budget, check_count, to_pixels
from usmm_lightning.utils.randomness import seed_global_generators


def broadcast_per_row(values: Tensor) -> Tensor:
    """One value per row, shaped to broadcast over images."""
    return values.view(-1, 1, 1, 1)


class Transform(nn.Module):
    """Makes copies of images. Subclasses ``draw`` small parameters for all rows, then ``transform`` a chunk.

    The base class is the identity. Called as a module, a transform returns one random copy of each image.

    Attributes:
        copies: The number of copies per image that an attack makes by default.
        needs_partners: Whether ``draw`` calls ``rows.partners``.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import Draws, Transform
        >>> class RandomGain(Transform):
        ...     def draw(self, rows):
        ...         return Draws(gain=rows.uniform(1, 1, 1))
        ...
        ...     def transform(self, x, draws):
        ...         return x * draws["gain"]
        >>> RandomGain()(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    copies: int = 1
    needs_partners: bool = False
    _partners: Partners | None = None

    def draw(self, rows: Rows) -> Draws:
        """Return the random parameters of each row."""
        return Draws()

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        """Return one copy for each row of ``x``."""
        return x

    def with_partners(self, images: Tensor, labels: Tensor) -> Self:
        """Return a copy that uses these partners when it is called without any, as it is in a pipeline."""
        duplicate = deepcopy(self)
        duplicate._partners = images / 255 if images.dtype == torch.uint8 else images, labels
        return duplicate

    def forward(
        self,
        x: Any,
        y: Any = None,
        *others: Any,
        partners: Partners | None = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Return one random copy of each image, in the type and dtype of ``x``.

        A direct call on a plain (N, C, H, W) tensor returns only the images. Any other call, and any call inside a
        torchvision v2 pipeline, returns all of its inputs, as a v2 transform does.

        Args:
            x: A batch or a single image, as floats in [0, 1], uint8 or PIL; or a tuple or dict that holds one.
            y: The labels, which mixing transforms need.
            *others: Further inputs to pass through.
            partners: ``(images, labels)`` for the mixing transforms; the batch by default.
            generator: The source of all draws; the global one by default.

        Returns:
            The new images, or all inputs with the first image replaced.

        Raises:
            TypeError: If the inputs hold no image, or hold boxes or masks.
            ValueError: If a mixing transform has no labels, or no partner of another class.
        """
        augment = partial(self._augment, partners=partners or self._partners, generator=generator)
        return apply_to_inputs(augment, x, y, *others)

    def _augment(
        self, x: Tensor, y: Tensor | None, partners: Partners | None, generator: torch.Generator | None
    ) -> Tensor:
        pixels, pool = to_pixels(x), None
        if self.needs_partners:
            pool = PartnerPool(pixels, None if y is None else to_classes(y, len(x)).to(x.device), partners)
        random = RandomSource(pixels, generator)
        copy = torch.randint(self.copies, (len(x),), generator=random.generator, device=x.device)
        draws = self.draw(Rows.create(pixels, 1, copy, self.copies, pool, random)).take(slice(None))
        result = self.transform(x.to(pixels.dtype), draws)
        return cast_within_budget(result, x) if result.shape == x.shape else result.to(x.dtype)

    def extra_repr(self) -> str:
        names = (k for k in vars(self) if not k.startswith("_") and k not in ("training", "needs_partners"))
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class ModuleTransform(Transform):
    """Adapts a torchvision transform, or any pixels-to-pixels module, for use inside an attack.

    The module runs once per row, under that row's seed, so rows get independent and reproducible parameters. Where its
    gradient is missing or zero, the identity is used.

    Args:
        module: Maps a (1, C, H, W) batch to a batch of a fixed size.
        copies: The number of copies per image that an attack makes by default.

    Examples:
        >>> import torch
        >>> from usmm_lightning.transforms import ModuleTransform
        >>> ModuleTransform(torch.nn.Dropout(0.1))(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, module: nn.Module, copies: int = 1) -> None:
        super().__init__()
        check_count("copies", copies)
        self.module, self.copies = module, copies

    def draw(self, rows: Rows) -> Draws:
        return Draws(seed=rows.integers(SEED_COUNT))

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        results = []
        for row, seed in zip(x.split(1), draws["seed"].tolist(), strict=True):
            with seed_global_generators(seed, x.device):
                results.append(apply_defense(self.module, row))
        if len(shapes := {tuple(result.shape[1:]) for result in results}) > 1:
            raise ValueError(f"{self.module} must return images of one size, got {sorted(shapes)}. Append a resize.")
        return torch.cat(results)


def _to_transform(part: object) -> Transform:
    if isinstance(part, Transform):
        return part
    if any(base.__module__.startswith("torchvision.transforms") for base in type(part).__mro__):
        return ModuleTransform(part)  # type: ignore[arg-type]
    raise TypeError(
        f"{type(part).__name__} is neither a torchvision transform nor a usmm_lightning.transforms.Transform: "
        "subclass that, or wrap it in ModuleTransform."
    )


class Compose(Transform):
    """Applies transforms in order. Its copies are every combination of theirs.

    Args:
        *parts: Our transforms or torchvision's, or lists of them.

    Raises:
        TypeError: If a part is any other module. Wrap that in ``ModuleTransform``.

    Examples:
        >>> from usmm_lightning.transforms import Compose, MixMask, UniformScale
        >>> Compose(UniformScale(scales=5), MixMask(mixes=3)).copies
        15
    """

    def __init__(self, *parts: nn.Module | Sequence[nn.Module]) -> None:
        super().__init__()
        flat = (part for item in parts for part in (item if isinstance(item, list | tuple) else [item]))
        self._parts = [_to_transform(part) for part in flat]
        for index, part in enumerate(self._parts):
            self.add_module(str(index), part)
        self.copies = math.prod(part.copies for part in self._parts)
        self.needs_partners = any(part.needs_partners for part in self._parts)

    def draw(self, rows: Rows) -> Draws:
        draws, copy, remaining_copies = Draws(), rows.copy, rows.copies
        for index, part in enumerate(self._parts):
            draws[str(index)] = part.draw(rows.renumber(copy, part.copies))
            remaining_copies //= part.copies
            # Walk the grid of combinations diagonally, so that a short run of copies varies every part.
            copy = (copy + copy // math.lcm(part.copies, remaining_copies)) % remaining_copies
        return draws

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        for index, part in enumerate(self._parts):
            x = part.transform(x, draws[str(index)])
        return x


class _IdentityJacobian(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor, parts: Compose, draws: Draws) -> Tensor:
        return Compose.transform(parts, x, draws)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient, None, None


class AtCopy(Compose):
    """A ``Compose`` whose gradient is taken at the copy, not through the parts. They must not move pixels.

    Args:
        *parts: Our transforms or torchvision's, or lists of them.

    Examples:
        >>> from usmm_lightning.transforms import AtCopy, UniformScale
        >>> AtCopy(UniformScale(scales=5)).copies
        5
    """

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        copy: Tensor = _IdentityJacobian.apply(x, self, draws)
        return copy


class WithOriginal(Compose):
    """A ``Compose`` with one more copy: the image itself.

    Args:
        *parts: Our transforms or torchvision's, or lists of them.

    Examples:
        >>> from usmm_lightning.transforms import UniformScale, WithOriginal
        >>> WithOriginal(UniformScale(scales=5)).copies
        6
    """

    def __init__(self, *parts: nn.Module | Sequence[nn.Module]) -> None:
        super().__init__(*parts)
        self.copies += 1

    def draw(self, rows: Rows) -> Draws:
        return Draws(super().draw(rows.renumber(rows.copy - 1, self.copies - 1)), original=rows.copy == 0)

    def transform(self, x: Tensor, draws: Draws) -> Tensor:
        return torch.where(broadcast_per_row(draws["original"]), x, super().transform(x, draws))
