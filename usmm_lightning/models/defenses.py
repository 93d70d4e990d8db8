"""Input defenses, and a usable gradient through any of them."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from usmm_lightning.models.resize import apply_axis_matrices
from usmm_lightning.utils.memory import is_out_of_memory
from usmm_lightning.utils.pixels import parse_fraction
from usmm_lightning.utils.randomness import seed_global_generators

# Of the size of an attack's perturbation, and large enough to cross the levels of a coarse quantiser.
PROBE_STEP = 1 / 16


def _to_levels(pixels: Tensor) -> Tensor:
    # The offset keeps k / 255 from truncating to k - 1 after rounding error.
    return (pixels.detach() * 255 + 1e-3).floor_().clamp_(0, 255)


def _attach_identity_gradient(output: Tensor, pixels: Tensor) -> Tensor:
    return output + (pixels - pixels.detach()) if pixels.requires_grad else output


def _check_range(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {value!r}.")


class Defense(nn.Module):
    """A pixels-to-pixels module that supplies its own gradient."""

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in vars(self).items() if not k.startswith("_") and k != "training")


class JPEG(Defense):
    """Truncates to 8 bits, then encodes and decodes with Pillow (Guo et al., 2018). Its gradient is the identity.

    Args:
        quality: The JPEG quality, from 1 to 100.

    Raises:
        ValueError: If ``quality`` is out of range, or, on a call, the images have neither 1 nor 3 channels.

    Examples:
        >>> import torch
        >>> JPEG(quality=50)(torch.rand(2, 3, 16, 16)).shape
        torch.Size([2, 3, 16, 16])
    """

    def __init__(self, quality: int = 75) -> None:
        super().__init__()
        _check_range("quality", quality, 1, 100)
        self.quality = quality

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1] not in (1, 3):
            raise ValueError(f"JPEG needs images with 1 or 3 channels, got shape {tuple(pixels.shape)}.")
        levels = _to_levels(pixels).to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu()
        for array in levels.squeeze(3).numpy():
            buffer = io.BytesIO()
            Image.fromarray(array).save(buffer, "JPEG", quality=self.quality)
            array[...] = np.asarray(Image.open(buffer))
        return _attach_identity_gradient(levels.permute(0, 3, 1, 2).contiguous().to(pixels) / 255, pixels)


class BitDepth(Defense):
    """Keeps the high bits of each 8-bit value (Guo et al., 2018). Its gradient is the identity.

    Args:
        bits: The number of bits kept, from 1 to 8. With 3, white becomes 224/255.

    Raises:
        ValueError: If ``bits`` is out of range.

    Examples:
        >>> import torch
        >>> 255 * BitDepth(bits=3)(torch.ones(1, 1, 1, 1))
        tensor([[[[224.]]]])
    """

    def __init__(self, bits: int = 3) -> None:
        super().__init__()
        _check_range("bits", bits, 1, 8)
        self.bits = bits

    def forward(self, pixels: Tensor) -> Tensor:
        interval = 2 ** (8 - self.bits)
        return _attach_identity_gradient((_to_levels(pixels) / interval).floor_() * interval / 255, pixels)


class RandomResizePad(Defense):
    """Enlarges each image by a random factor and pads it with grey at a random offset (Xie et al., 2018).

    It draws from the global random state, independently for each image.

    Args:
        ratio: The side of the padded image, relative to the input's.
        keep_size: Whether to resize the result back, which networks with a fixed input size need.

    Raises:
        ValueError: If ``ratio`` is outside [1, 4].

    Examples:
        >>> import torch
        >>> RandomResizePad(ratio=1.5, keep_size=False)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 3, 12, 12])
    """

    def __init__(self, ratio: float = 331 / 299, keep_size: bool = True) -> None:
        super().__init__()
        if not 1 <= ratio <= 4:
            raise ValueError(f"ratio must lie in [1, 4], got {ratio}.")
        self.ratio, self.keep_size = ratio, keep_size

    def _build_matrix(self, side: int, zoom: Tensor, placement: Tensor) -> Tensor:
        canvas = round(side * self.ratio)
        length = side + (zoom * (canvas - side)).long()
        position = torch.arange(canvas, device=zoom.device) - (placement * (canvas - length + 1)).long()
        # Positions in the padding map outside [0, side), so their matrix rows are zero.
        selects = (position * side // length)[:, None, None] == torch.arange(side, device=zoom.device)[:, None]
        matrix = selects.to(zoom.dtype)
        if self.keep_size:
            matrix = F.interpolate(matrix[:, 0], side, mode="linear")[:, None]
        return matrix.mT

    def forward(self, pixels: Tensor) -> Tensor:
        zoom, *placements = torch.rand(3, len(pixels), 1, device=pixels.device, dtype=pixels.dtype)
        matrices = (self._build_matrix(side, zoom, p) for side, p in zip(pixels.shape[2:], placements, strict=True))
        return (apply_axis_matrices(pixels - 0.5, *matrices) + 0.5).clamp(0, 1)


class GaussianSmoothing(Defense):
    """Blurs with a Gaussian, renormalised at the borders. It is a spatial filter, not randomized smoothing.

    Args:
        sigma: The standard deviation, in pixels.
        kernel_size: The odd side of the filter; by default it spans 3 sigma in each direction.

    Raises:
        ValueError: If ``sigma`` is not positive, or ``kernel_size`` is not odd and positive.

    Examples:
        >>> import torch
        >>> GaussianSmoothing(sigma=1)(torch.tensor([[[[0.0, 1.0]]]]))
        tensor([[[[0.3775, 0.6225]]]])
    """

    def __init__(self, sigma: float = 1.0, kernel_size: int | None = None) -> None:
        super().__init__()
        if not parse_fraction(sigma, "sigma"):
            raise ValueError(f"sigma must be positive, got {sigma}.")
        if kernel_size is not None and (kernel_size < 1 or kernel_size % 2 == 0):
            raise ValueError(f"kernel_size must be odd and positive, got {kernel_size}.")
        self.sigma, self.kernel_size = sigma, kernel_size or 2 * int(np.ceil(3 * sigma)) + 1

    def _build_matrix(self, side: int, like: Tensor) -> Tensor:
        position = torch.arange(side, device=like.device, dtype=like.dtype)
        distance = (position[:, None] - position).abs()
        return (
            (-((distance / self.sigma) ** 2) / 2).masked_fill(distance > self.kernel_size // 2, -torch.inf).softmax(1)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return apply_axis_matrices(pixels, *(self._build_matrix(side, pixels) for side in pixels.shape[2:]))


def _run_defense(defense: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    output = defense(pixels.clone())  # A defense may write into its input.
    if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != len(pixels):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"defense must return images shaped ({len(pixels)}, C, H, W), got {found}.")
    if not output.is_floating_point():
        raise TypeError(f"defense must return floating-point pixels in [0, 1], got {output.dtype}.")
    return output.to(pixels)


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _match_shape(gradient: Tensor, pixels: Tensor) -> Tensor:
    if gradient.shape[2:] != pixels.shape[2:]:
        gradient = F.interpolate(gradient, pixels.shape[2:], mode="bilinear")
    return gradient if gradient.shape[1] == pixels.shape[1] else gradient.mean(1, keepdim=True).expand_as(pixels)


class _BPDAFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, defense: Callable[[Tensor], Tensor], ignores_gradient: bool) -> Tensor:
        ctx.source = pixels.detach().requires_grad_(not ignores_gradient)
        try:
            # Saved tensors are copied, because image operations often overwrite their intermediate results.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_copy_tensor, lambda saved: saved):
                ctx.output = _run_defense(defense, ctx.source)
        except RuntimeError as error:  # numpy() rejects a tensor that requires a gradient; others are raised again.
            if is_out_of_memory(error):
                raise
            ctx.output = _run_defense(defense, pixels.detach())
        output: Tensor = ctx.output.detach().clone()
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        source, identity = ctx.source, _match_shape(gradient, ctx.source)
        if not (source.requires_grad and ctx.output.requires_grad):
            return identity, None, None
        (exact,) = torch.autograd.grad(ctx.output, source, gradient, retain_graph=True, materialize_grads=True)
        total = exact.abs().sum((1, 2, 3), keepdim=True)
        return torch.where(total.isfinite() & (total > 0), exact, identity), None, None


def _has_misleading_gradient(defense: Callable[[Tensor], Tensor], pixels: Tensor) -> bool:
    """Whether the identity predicts the effect of a finite step on fixed images, and the true gradient does not.

    Counting zeros cannot tell: a crop's gradient is sparse and right, and that of quantising between an image's
    extremes is dense if many pixels equal them.
    """
    shape, generator = (min(2, len(pixels)), *pixels.shape[1:]), torch.Generator().manual_seed(0)
    x = (PROBE_STEP + (1 - 2 * PROBE_STEP) * torch.rand(shape, generator=generator)).to(pixels).requires_grad_()
    step = PROBE_STEP * (2 * torch.randint(2, shape, generator=generator) - 1).to(pixels)

    def run(images: Tensor) -> Tensor:
        with seed_global_generators(0, x.device):
            output: Tensor = _BPDAFunction.apply(images, defense, False)
        return output

    try:
        output, stepped, repeated = run(x), run(x.detach() + step), run(x.detach())
        change = stepped - output.detach()
    except (RuntimeError, ValueError):  # It needs the batch size of the real call, which raises any other error.
        return False
    (gradient,) = torch.autograd.grad(output, x, change)
    by_gradient, by_identity = (float((value * step).sum()) for value in (gradient, _match_shape(change, x)))
    is_unexplained = by_gradient < 0.25 * float(change.square().sum()) and by_gradient < 0.5 * by_identity
    return is_unexplained and by_identity > 0.1 * float(step.square().sum()) and torch.allclose(output, repeated)


def apply_defense(
    defense: Callable[[Tensor], Tensor], pixels: Tensor, gradient_checks: dict[object, bool] | None = None
) -> Tensor:
    """Return ``defense(pixels)`` with a gradient that an attack can use.

    Where an image's true gradient is missing, zero or not finite, the backward pass is the identity (BPDA; Athalye et
    al., 2018). With ``gradient_checks``, which caches the results, it also is if the true gradient is misleading.
    """
    if isinstance(defense, nn.Sequential) and type(defense).forward is nn.Sequential.forward:
        for stage in defense:  # One stage without a gradient must not discard the gradients of the others.
            pixels = apply_defense(stage, pixels, gradient_checks)
        return pixels
    if isinstance(defense, Defense) or not (pixels.requires_grad and torch.is_grad_enabled()):
        return _run_defense(defense, pixels)
    key = id(defense), pixels.shape[1:]
    if gradient_checks is not None and key not in gradient_checks:
        gradient_checks[key] = _has_misleading_gradient(defense, pixels)
    output: Tensor = _BPDAFunction.apply(pixels, defense, gradient_checks is not None and gradient_checks[key])
    return output


@torch.no_grad()
def is_randomized(defense: Callable[[Tensor], Tensor], pixels: Tensor) -> bool:
    """Return whether repeated calls on ``pixels`` differ. It advances the global random state."""
    first = _run_defense(defense, pixels)
    return any(not torch.equal(first, _run_defense(defense, pixels)) for _ in range(16))
