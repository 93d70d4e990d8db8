"""Batched transforms against per-image references that use the same draws, and the draws' distributions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import fft, ndimage, stats
from torchvision.transforms.v2 import functional as vision

from tests.support import create_generator
from usmm_lightning import transforms as T
from usmm_lightning.transforms.random_source import RandomSource


def draw_parameters(transform, x):
    return transform.draw(
        T.Rows.create(
            x, 1, torch.zeros(len(x), dtype=torch.long), transform.copies, None, RandomSource(x, create_generator())
        )
    )


def generate_copies(transform, image_count=40, shape=(2, 21, 30), smooth=False):
    x = torch.rand(image_count, *shape, generator=create_generator(1), dtype=torch.float64)
    if smooth:
        x = F.interpolate(x[..., :2, :2], shape[1:], mode="bilinear", align_corners=True)
    draws = draw_parameters(transform, x).take(slice(None))
    results = transform.transform(x, draws)
    return [(x[i], results[i], {name: value[i] for name, value in draws.items()}) for i in range(image_count)]


def draw_large_sample(transform, side=30):
    return draw_parameters(transform, torch.zeros(1, 3, side, side).expand(4000, -1, -1, -1))


def resize_image(image, size):
    return F.interpolate(image[None], [int(side) for side in size], mode="bilinear")[0]


def resize_and_pad(image, ratio, size, corner):
    (height, width), (top, left) = map(int, size), map(int, corner)
    canvas = image.new_zeros(len(image), *(int(side * ratio + 1e-9) for side in image.shape[1:]))
    canvas[:, top : top + height, left : left + width] = resize_image(image, size)
    return resize_image(canvas, image.shape[1:])


def rotate_image(image, degrees):
    return vision.rotate(image, degrees, vision.InterpolationMode.BILINEAR)


def is_uniform_discrete(values, outcome_count):
    return stats.chisquare(torch.bincount(values.flatten().long(), minlength=outcome_count)).pvalue > 1e-3


def is_uniform(values, low, high):
    return stats.kstest(values.flatten(), "uniform", (low, high - low)).pvalue > 1e-3


def test_resize_pad():
    for image, result, draws in generate_copies(T.ResizePad(ratio=1.3)):
        placed = resize_and_pad(
            image, 1.3, (draws["y_length"], draws["x_length"]), (draws["y_offset"], draws["x_offset"])
        )
        torch.testing.assert_close(result, placed if draws["applied"] else image)


def test_resize_pad_distribution():
    draws = draw_large_sample(T.ResizePad(), side=100)
    assert abs(draws["applied"].float().mean() - 0.7) < 0.03
    assert torch.equal(draws["y_length"], draws["x_length"])
    assert (draws["y_length"].min(), draws["y_length"].max()) == (100, 109)
    assert is_uniform_discrete(draws["y_length"] - 100, 10)
    assert is_uniform_discrete(draws["x_offset"][draws["x_length"] == 105], 6)


def test_block_shuffle():
    for image, result, draws in generate_copies(T.BlockShuffle()):
        orient = (lambda z: z) if draws["horizontal"] else (lambda z: z.mT)
        strips = []
        for (start, length), blocks, angle in zip(
            draws["strips"].long(), draws["blocks"].long(), draws["angle"], strict=True
        ):
            strip = rotate_image(orient(image)[:, start : start + length], math.degrees(angle))
            strips.append(torch.cat([strip[:, :, left : left + width] for left, width in blocks], 2))
        torch.testing.assert_close(result, orient(torch.cat(strips, 1)))


def test_block_shuffle_distribution():
    draws = draw_large_sample(T.BlockShuffle(), side=300)
    assert is_uniform_discrete(draws["horizontal"], 2)
    assert is_uniform(draws["angle"], -math.radians(24), math.radians(24))
    assert is_uniform_discrete(draws["strips"][..., 0].argmin(1), 3)
    assert is_uniform_discrete(draws["blocks"][..., 0].argmax(2), 3)
    weights = np.random.default_rng(0).uniform(1, 2, (4000, 3))
    assert stats.ks_2samp(draws["strips"][:, 0, 1], (300 * weights[:, 0] / weights.sum(1)).round()).pvalue > 1e-3


def test_shift_rotate():
    for image, result, draws in generate_copies(T.ShiftRotate(0.75, 24)):
        top, left = int(draws["shift"][0] * 21), int(draws["shift"][1] * 30)
        views = [[rotate_image(image, math.degrees(angle)) for angle in pair] for pair in draws["angle"]]
        views = [[view.flip(2) if draws["mirror"] else view for view in pair] for pair in views]
        bands = [torch.cat([first[:, :, left:], second[:, :, :left]], 2) for first, second in views]
        torch.testing.assert_close(result, torch.cat([bands[0][:, top:], bands[1][:, :top]], 1))


def test_shift_rotate_zooms_about_the_centre_and_reflects():
    x = torch.rand(6, 1, 9, 12, dtype=torch.float64)
    transform = T.ShiftRotate(0, 0, zoom=0.9, reflect=True)
    draws = draw_parameters(transform, x)
    for image, result, scale, is_mirrored in zip(
        x, transform.transform(x, draws), draws["scale"][:, 0, 0].tolist(), draws["mirror"], strict=True
    ):
        offset = np.array([4, 5.5]) * (1 - 1 / scale)
        expected = torch.from_numpy(
            ndimage.affine_transform(image[0], np.eye(2) / scale, offset, order=1, mode="reflect")
        )
        torch.testing.assert_close(result[0], expected.flip(1) if is_mirrored else expected)


def test_shift_rotate_distribution():
    assert is_uniform(draw_large_sample(T.ShiftRotate(zoom=None), side=65)["scale"].log(), -0.25, 0.25)
    small = draw_large_sample(T.ShiftRotate(), side=64)
    assert not small["shift"].any()
    assert is_uniform(small["angle"], -math.radians(8), math.radians(8))
    draws = draw_large_sample(T.ShiftRotate(), side=65)
    assert abs((draws["shift"] > 0).float().mean() - 0.5) < 0.02
    assert is_uniform(draws["shift"][draws["shift"] > 0], 0.2, 0.8)
    assert is_uniform(draws["angle"], -math.radians(24), math.radians(24))
    assert is_uniform_discrete(draws["mirror"], 2)


def apply_low_pass(block):
    spectrum = fft.dctn(block.numpy(), axes=(1, 2))
    spectrum[:, block.shape[1] - int(0.4 * block.shape[1]) :] = 0
    spectrum[:, :, block.shape[2] - int(0.4 * block.shape[2]) :] = 0
    return torch.from_numpy(fft.idctn(spectrum, axes=(1, 2)))


def apply_sit_operations(block, amount, noise, kept):
    height, width = block.shape[1:]
    return [
        block.roll(int(amount * height), 1),
        block.roll(int(amount * width), 2),
        block.flip(1),
        block.flip(2),
        block.rot90(2, (1, 2)),
        block * amount,
        (block + noise * 16 / 255).clamp(0, 1),
        resize_image(resize_image(block, (int(0.8 * height) + 1, int(0.8 * width) + 1)), (height, width)),
        apply_low_pass(block),
        block * kept[:, None, None] / 0.9,
    ]


def test_block_operations():
    for image, result, draws in generate_copies(T.BlockOperations(), image_count=20):
        for i in range(3):
            for j in range(3):
                block = (
                    slice(None),
                    slice(*draws["y_edges"][i : i + 2].long()),
                    slice(*draws["x_edges"][j : j + 2].long()),
                )
                options = apply_sit_operations(
                    image[block], draws["amount"][i, j], draws["noise"][block], draws["kept"][:, i, j]
                )
                torch.testing.assert_close(result[block], options[draws["operation"][i, j]])


def test_block_operations_distribution():
    draws = draw_large_sample(T.BlockOperations())
    assert is_uniform_discrete(draws["operation"], 10)
    assert (draws["y_edges"].diff() > 0).all()
    assert is_uniform_discrete(draws["x_edges"][:, 1:3] - 1, 29)
    assert abs(draws["kept"].float().mean() - 0.9) < 0.01
    assert is_uniform(draws["noise"][:1], -1, 1)


def apply_ops_operator(image, number, zoom, placement):
    sides = image.shape[1:]
    if number >= 21:
        ratio = 1.1 + 0.2 * (number - 21)
        canvas = [int(side * ratio + 1e-9) for side in sides]
        size = [side + int(zoom * (full - side)) for side, full in zip(sides, canvas, strict=True)]
        return resize_and_pad(
            image, ratio, size, [p * (c - s + 1) for p, c, s in zip(placement, canvas, size, strict=True)]
        )
    if number >= 14:
        return image / (number - 12)
    if number >= 5:
        return rotate_image(image, (5, -5, 15, -15, 45, -45, 90, -90, 180)[number - 5])
    shifts = [image.roll(int(placement[axis] * sides[axis]), axis + 1) for axis in (0, 1)]
    return [image, image.flip(1), image.flip(2), *shifts][number]


def test_operator_chain():
    """One resampling differs from several only along edges, so smooth images must agree almost everywhere."""
    for image, result, draws in generate_copies(T.OperatorChain(), image_count=150, shape=(1, 96, 120), smooth=True):
        for position in range(4):
            image = apply_ops_operator(
                image, int(draws["operator"][position]), draws["zoom"][position], draws["placement"][:, position]
            )
        assert ((result - image).abs() > 0.01 * image.max() + 1e-6).float().mean() < 0.12


def test_operator_chain_distribution():
    operator = draw_large_sample(T.OperatorChain())["operator"]
    assert is_uniform_discrete(operator[:, :2], 31)
    torch.testing.assert_close(
        (operator[:, 2:] > 0).float().mean(0), torch.tensor([2, 1]) / 3 * 30 / 31, atol=0.03, rtol=0
    )


@pytest.mark.parametrize(
    "transform", [T.ResizePad(1.5, 1), T.BlockShuffle(), T.BlockOperations(), T.OperatorChain(), T.ShiftRotate()]
)
def test_gradients_go_through_the_transform(transform):
    x = (torch.rand(3, 1, 6, 7, dtype=torch.float64) * 0.8 + 0.1).requires_grad_()
    draws = draw_parameters(transform, x.detach()).take(slice(None))
    assert torch.autograd.gradcheck(lambda z: transform.transform(z, draws), x, fast_mode=True)
