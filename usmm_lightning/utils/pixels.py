"""Validation of images and budgets, and rounding within a budget."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

Statistic = float | Sequence[float] | Tensor

# How far values may lie outside [0, 1]: over much of an image, and over a connected region.
MAX_COMMON_OVERSHOOT, MAX_LOCAL_OVERSHOOT = 0.15, 0.35
MAX_OUTSIDE_FRACTION, MAX_ERASED_FRACTION = 0.3, 0.4


def parse_fraction(value: float | str, name: str) -> float:
    """Read a non-negative number that may be written as a fraction, such as ``"16/255"``."""
    try:
        number = float(Fraction(value.replace(" ", "")) if isinstance(value, str) else value)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{name}={value!r} is not a number. Write it as 16/255 or 0.0627.") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}.")
    return number


def check_count(name: str, value: int | None, minimum: int = 1) -> None:
    if value is not None and (not isinstance(value, int) or value < minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def get_working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Pixels are never iterated in half precision, where a small step rounds away."""
    return torch.promote_types(dtype, torch.float32)


def check_layout(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"Images must be one tensor shaped (N, C, H, W), got {type(x).__name__}.")
    if not x.is_floating_point():
        raise TypeError(f"Images must be floating point in [0, 1], got {x.dtype}. Convert with x.float() / 255.")
    if x.ndim != 4:
        remedy = "Add the missing dimensions" if x.ndim < 4 else "Volumes and videos must be split into 2-D images"
        raise ValueError(f"Images must be shaped (N, C, H, W), got {tuple(x.shape)}. {remedy}.")
    if x.shape[3] in (1, 3, 4) and x.shape[1] > 4:
        raise ValueError(
            f"Images must be shaped (N, C, H, W), but {tuple(x.shape)} looks channels-last. Use x.permute(0, 3, 1, 2)."
        )


def _is_augmentation(pixels: Tensor, is_declared: bool) -> bool:
    """Whether values outside [0, 1] are overshoot or erasing noise, rather than a wrong normalisation.

    Each image is judged alone, so that the result does not depend on how images are batched.
    """
    is_outside = (pixels - 0.5).abs() > 0.5 + MAX_COMMON_OVERSHOOT
    side = (pixels > 1 + MAX_LOCAL_OVERSHOOT).float() - (pixels < -MAX_LOCAL_OVERSHOOT).float()
    counts = side.abs().sum((1, 2, 3))
    adjacent_counts = torch.maximum(*((s[..., 1:] * s[..., :-1] > 0).sum((1, 2, 3)) for s in (side, side.mT)))
    is_suspect = is_outside.float().mean((1, 2, 3)) > MAX_OUTSIDE_FRACTION
    is_suspect |= adjacent_counts > 0.6 * counts + counts.sqrt()
    if is_declared:  # A rectangle may be erased with one random colour in normalised space.
        is_suspect &= is_outside.any(1).float().mean((1, 2)) > MAX_ERASED_FRACTION
    return not is_suspect.any() and float(pixels.abs().max()) < 8


def to_pixels(
    x: Tensor, mean: Tensor | None = None, std: Tensor | None = None, allow_augmentation: bool = False
) -> Tensor:
    """Check a batch and return a new tensor of its pixels in [0, 1], undoing any declared normalisation.

    With ``allow_augmentation``, values that an augmentation moved outside [0, 1] are kept.
    """
    check_layout(x)
    pixels = x.detach().as_subclass(Tensor).to(get_working_dtype(x.dtype), copy=True)
    if mean is not None and std is not None:
        pixels.mul_(broadcast_statistic(std, pixels)).add_(broadcast_statistic(mean, pixels))
    if not pixels.numel():
        return pixels
    low, high = (float(bound) for bound in pixels.aminmax())
    if not math.isfinite(low + high):
        raise ValueError("The images contain NaN or infinite pixels. Check the loader's transforms.")
    tolerance = max(1e-4, torch.finfo(x.dtype).eps)
    if low < -tolerance or high > 1 + tolerance:
        if allow_augmentation and _is_augmentation(pixels, mean is not None):
            return pixels
        remedy = (
            "Check that mean and std are the ones that the loader normalises with."
            if mean is not None
            else "If they are normalised, declare mean= and std= on USMMCallback, or pass plain pixels and wrap the "
            "model in Classifier(model, mean, std). If they run to 255, divide by 255."
        )
        raise ValueError(f"Pixels must lie in [0, 1], but span [{low:.3g}, {high:.3g}]. {remedy}")
    if mean is not None and std is not None and mean.min() > 0.1:
        raw_low, raw_high = (float(bound) for bound in x.aminmax())
        if 0 <= raw_low < 0.2 and 0.7 < raw_high <= 1 and x.numel() > 100:
            raise ValueError(
                f"mean and std are declared, but a whole batch spans [{raw_low:.2f}, {raw_high:.2f}] as if it were not "
                "normalised. They must describe the batches; leave them out if the module normalises its own input."
            )
    return pixels.clamp_(0, 1)


def compute_norms(x: Tensor, order: float) -> Tensor:
    """Each image's norm, shaped (N, 1, 1, 1)."""
    norms: Tensor = torch.linalg.vector_norm(x, order, (1, 2, 3), keepdim=True)
    return norms


def parse_channel_statistics(mean: Statistic | None, std: Statistic | None) -> tuple[Tensor | None, Tensor | None]:
    if mean is None and std is None:
        return None, None
    if mean is None or std is None:
        raise ValueError(f"mean and std must be given together, got mean={mean} and std={std}.")
    channel_mean, channel_std = (torch.as_tensor(v, dtype=torch.float64).reshape(-1, 1, 1) for v in (mean, std))
    if not (channel_std > 0).all():
        raise ValueError(f"std must be positive, got {std}.")
    return channel_mean, channel_std


def broadcast_statistic(statistic: Tensor, x: Tensor) -> Tensor:
    if len(statistic) not in (1, x.shape[1]):
        raise ValueError(
            f"mean and std have {len(statistic)} values, but the images have {x.shape[1]} channel(s). "
            "Convert the images, or give one value per channel."
        )
    return statistic.to(x)


def cast_within_budget(adversarial: Tensor, clean: Tensor) -> Tensor:
    """Cast to ``clean``'s dtype, rounding towards ``clean`` so that no norm of the perturbation grows."""
    if adversarial.dtype == clean.dtype:
        return adversarial
    cast, origin = adversarial.to(clean.dtype), clean.to(adversarial.dtype)
    overshot = (cast - origin).abs() > (adversarial - origin).abs()
    return torch.where(overshot, torch.nextafter(cast, clean), cast)


def round_to_bit_depth(adversarial: Tensor, clean: Tensor, norm: str, eps: float | None, bit_depth: int) -> Tensor:
    """Round to the values a file of ``bit_depth`` can hold, staying within ``eps`` of the rounded ``clean`` image.

    With no ``eps``, the budget is the size of each image's own perturbation.
    """
    max_level: int = 2**bit_depth - 1
    origin = (clean * max_level).round()
    exact = (adversarial - clean) * max_level
    if norm == "linf":
        limit = exact.abs().amax((1, 2, 3), keepdim=True) if eps is None else exact.new_tensor(eps * max_level)
        limit = (limit + 1e-3).floor()
        levels = exact.round().clamp(-limit, limit)
    else:
        # Truncation alone wastes much of an L2 budget, so round up the largest remainders that still fit.
        levels = exact.trunc().flatten(1)
        order = (exact.flatten(1) - levels).abs().argsort(dim=1, descending=True, stable=True)
        remaining_budget = (exact.flatten(1).square().sum(1) - levels.square().sum(1))[:, None]
        fits = (2 * levels.abs() + 1).gather(1, order).cumsum(1) <= remaining_budget
        levels += torch.zeros_like(fits).scatter(1, order, fits) * exact.flatten(1).sign()
    return (origin + levels.view_as(origin)).clamp(0, max_level) / max_level
