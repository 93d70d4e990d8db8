"""Input defenses against reference implementations, and their gradients."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import nn

from tests.support import create_generator, create_images
from usmm_lightning import Classifier
from usmm_lightning.models.defenses import (
    JPEG,
    BitDepth,
    GaussianSmoothing,
    RandomResizePad,
    apply_defense,
    is_randomized,
)


def compute_input_gradient(defense, x):
    x = x.clone().requires_grad_()
    output = apply_defense(defense, x)
    upstream = torch.rand(output.shape, generator=create_generator(5))
    return torch.autograd.grad(output, x, upstream)[0], upstream


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_equals_pillow(channels):
    levels = torch.randint(256, (2, channels, 19, 24), generator=create_generator(), dtype=torch.uint8)
    for image, actual in zip(levels, JPEG(60)(levels / 255), strict=True):
        buffer = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(buffer, "JPEG", quality=60)
        expected = torch.tensor(np.atleast_3d(Image.open(buffer))).permute(2, 0, 1) / 255
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_bit_depth_keeps_the_high_bits(bits):
    levels = torch.arange(256).view(1, 1, 16, 16)
    assert torch.equal(BitDepth(bits)(levels / 255), (levels >> 8 - bits << 8 - bits) / 255)


def test_gaussian_smoothing_equals_scipy_and_preserves_constants():
    x = create_images(2, (3, 20, 17), dtype=torch.float64)[0]
    expected = torch.from_numpy(ndimage.gaussian_filter(x.numpy(), (0, 0, 1, 1), truncate=3))
    torch.testing.assert_close(GaussianSmoothing()(x)[..., 3:-3, 3:-3], expected[..., 3:-3, 3:-3])
    torch.testing.assert_close(GaussianSmoothing()(torch.ones_like(x)), torch.ones_like(x))


def test_random_resize_pad_is_a_nearest_resize_on_a_grey_canvas():
    x = create_images(1, (1, 8, 8), dtype=torch.float64)[0].expand(60, -1, -1, -1)
    torch.manual_seed(0)
    padded = RandomResizePad(1.5, keep_size=False)(x)
    candidates = torch.cat(
        [
            F.pad(F.interpolate(x[:1], side), (left, 12 - side - left, top, 12 - side - top), value=0.5)
            for side in range(8, 12)
            for top in range(13 - side)
            for left in range(13 - side)
        ]
    )
    distance, index = torch.cdist(padded.flatten(1), candidates.flatten(1)).min(1)
    assert distance.max() < 1e-6
    assert len(index.unique()) > 20
    torch.manual_seed(0)
    torch.testing.assert_close(RandomResizePad(1.5)(x), F.interpolate(padded, 8, mode="bilinear"))


@pytest.mark.parametrize(
    "defense", [JPEG(), BitDepth(), torch.round, torch.Tensor.detach, lambda x: torch.tensor(x.numpy())]
)
def test_a_missing_or_zero_gradient_becomes_the_identity(defense):
    x = create_images()[0]
    assert torch.equal(*compute_input_gradient(defense, x))
    assert torch.equal(apply_defense(defense, x.clone().requires_grad_()), defense(x))


def test_a_true_gradient_is_kept_through_a_sequence():
    x = create_images()[0]
    gradient, upstream = compute_input_gradient(lambda z: z.mul_(0.5).flip(3), x)
    assert torch.equal(gradient, upstream.flip(3) / 2)
    actual, _ = compute_input_gradient(nn.Sequential(nn.AvgPool2d(2), BitDepth()), x)
    assert torch.equal(actual, compute_input_gradient(nn.AvgPool2d(2), x)[0])


def test_bpda_resizes_the_gradient_of_a_defense_that_changes_the_shape():
    gradient, _ = compute_input_gradient(lambda z: z[:, :1, ::2, ::2].round(), create_images()[0])
    assert gradient.shape == (8, 3, 8, 8)
    assert gradient.min() > 0


def test_randomization_is_detected():
    x = create_images(1, (3, 32, 32))[0]
    assert [is_randomized(defense, x) for defense in (RandomResizePad(), JPEG())] == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: JPEG(0), "quality"),
        (lambda: BitDepth(9), "bits"),
        (lambda: RandomResizePad(0.5), "ratio"),
        (lambda: GaussianSmoothing(0), "sigma"),
        (lambda: GaussianSmoothing(kernel_size=4), "kernel_size"),
        (lambda: JPEG()(torch.rand(1, 2, 8, 8)), "channels"),
        (lambda: apply_defense(nn.Flatten(), create_images()[0]), "shaped"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def quantize_between_extremes(x, dims=(1, 2, 3), level_count=15):
    low, high = x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)
    return ((x - low) / (high - low) * level_count).round() / level_count * (high - low) + low


def filter_median(x):
    return F.pad(x, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values


def compute_defended_gradient(defense, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(0)
    output = Classifier(nn.Flatten(), defense=defense)(x)
    return torch.autograd.grad(output, x, torch.rand(output.shape, generator=create_generator(5)))[0]


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 28, 28)])
@pytest.mark.parametrize(
    "defense",
    [
        quantize_between_extremes,
        lambda x: quantize_between_extremes(x, (2, 3), level_count=1),
        lambda x: (8 * (x - x.mean((2, 3), keepdim=True))).round() / 8 + x.mean((2, 3), keepdim=True),
        lambda x: (8 * x).round() / 8 + 1e-6 * x.flip(3),
    ],
    ids=["extremes", "binary per channel", "around the mean", "tiny gradient"],
)
def test_a_gradient_that_misses_the_defenses_effect_becomes_the_identity(defense, shape):
    x = (2 * create_images(2, shape)[0] - 1).clamp(min=0)  # Half of the pixels equal the minimum.
    assert torch.equal(compute_defended_gradient(defense, x), compute_defended_gradient(None, x))


@pytest.mark.parametrize(
    "defense",
    [
        lambda x: x[:, :, 3:5, 3:5],
        lambda x: F.interpolate(x[:, :, 2:4, 2:4], 8),
        lambda x: x[:, :, ::4, ::4],
        lambda x: F.max_pool2d(x, 4),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: x * (torch.rand_like(x) < 0.1),
        lambda x: x.roll(int(torch.randint(3, ())), 3),
        lambda x: (x - x.amin()) / (x.amax() - x.amin()),
        filter_median,
    ],
)
def test_a_sparse_or_indirect_true_gradient_is_kept(defense):
    x = create_images(2)[0].requires_grad_()
    torch.manual_seed(0)
    output = defense(x)
    (expected,) = torch.autograd.grad(output, x, torch.rand(output.shape, generator=create_generator(5)))
    torch.testing.assert_close(compute_defended_gradient(defense, x.detach()), expected)
