"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a quarter of the multiplications.

In channels-last form, padding, cutting into tiles and transforming them is one sparse matrix acting on pixels, and so
is the way back. ``embedding_bag`` is torch's fast kernel for such a product.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from usmm_lightning.freezing.compat import PackedConvolution

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_WEIGHT_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

# Images go through in groups: few enough pixels to stay in the cache, but enough images to repay reading the weights.
CACHED_PIXELS, MIN_GROUP_IMAGES = 2**12, 8
# The sparse matrices grow with the pixels they cover.
MAX_GROUP_PIXELS = 2**15
MAX_IMAGE_PIXELS = 2**16
# A live model's weights are transformed at every step, in blocks of output channels. glibc maps each allocation of
# 32 MiB or more anew, and the page faults cost several times the arithmetic.
MAX_BLOCK_BYTES = 10 * 2**20


def is_winograd_faster(weight: Tensor, x: Tensor) -> bool:
    """It trades arithmetic for memory traffic, which is measured to win in float32 on x86 with wide layers."""
    return (
        weight.shape[2:] == (3, 3)
        and weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and min(weight.shape[:2]) >= 64
        and min(x.shape[2:]) >= 4
        and x[0, 0].numel() <= MAX_IMAGE_PIXELS
    )


def _expand_to_2d(matrix: list[list[int]]) -> Tensor:
    one_axis = torch.tensor(matrix, dtype=torch.float32)
    return torch.kron(one_axis, one_axis)


class _SparseMatrix(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @staticmethod
    def create(columns: Tensor, values: Tensor, images: int, image_stride: int) -> "_SparseMatrix":
        """One image's rows, given as columns and values with zeros among them, repeated for all images."""
        kept = values != 0
        lengths = kept.sum(1).repeat(images)
        columns = columns[kept].int() + image_stride * torch.arange(images, dtype=torch.int32)[:, None]
        return _SparseMatrix(columns.flatten(), (lengths.cumsum(0) - lengths).int(), values[kept].repeat(images))

    def multiply(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values)


@lru_cache(maxsize=24)
def _get_transforms(images: int, height: int, width: int) -> tuple[_SparseMatrix, _SparseMatrix]:
    """From pixels to (image, tile, product) rows, and back."""
    tile_rows, tile_columns = -(-height // 4), -(-width // 4)
    pixels = torch.arange(height * width).view(height, width)
    padded = F.pad(pixels, (1, 4 * tile_columns + 1 - width, 1, 4 * tile_rows + 1 - height), value=-1)
    read = padded.unfold(0, 6, 4).unfold(1, 6, 4).reshape(-1, 36).repeat_interleave(36, 0)
    input_transform = _SparseMatrix.create(
        read, _expand_to_2d(_INPUT).repeat(tile_rows * tile_columns, 1) * (read >= 0), images, height * width
    )
    row, column = pixels.flatten() // width, pixels.flatten() % width
    products = 36 * (row // 4 * tile_columns + column // 4)[:, None] + torch.arange(36)
    return input_transform, _SparseMatrix.create(
        products, _expand_to_2d(_OUTPUT)[row % 4 * 4 + column % 4], images, len(read)
    )


@lru_cache(maxsize=24)
def _get_weight_transform(out_channels: int) -> _SparseMatrix:
    """From (output channel, tap) rows to (product, output channel) rows. Unlike a matmul, it is always float32."""
    columns = torch.arange(9 * out_channels).view(-1, 9).repeat(36, 1)
    values = _expand_to_2d(_WEIGHT_24THS).repeat_interleave(out_channels, 0) / 24**2
    return _SparseMatrix.create(columns, values, 1, 0)


def _create_products(weight: Tensor, bias: Tensor | None) -> PackedConvolution:
    """The 36 matrix products, as a grouped convolution: with packed weights it beats bmm."""
    taps = weight.permute(0, 2, 3, 1).reshape(-1, weight.shape[1]).contiguous()
    if bias is not None:  # The eighth product enters all 16 outputs of a tile with weight 1.
        bias = F.pad(bias, (7 * len(bias), 28 * len(bias)))
    transformed = _get_weight_transform(len(weight)).multiply(taps)
    return PackedConvolution(transformed[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 36)


def _concatenate(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class WinogradConvolution:
    """A convolution with stride 1 and padding 1."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        size = 64 * max(1, MAX_BLOCK_BYTES // (64 * 4 * weight[0].nbytes))
        blocks = (slice(start, start + size) for start in range(0, len(weight), size))
        self._blocks = [_create_products(weight[block], None if bias is None else bias[block]) for block in blocks]

    def __call__(self, x: Tensor) -> Tensor:
        pixels = x[0, 0].numel()
        size = max(1, CACHED_PIXELS // pixels, min(MIN_GROUP_IMAGES, MAX_GROUP_PIXELS // pixels))
        return _concatenate([self._convolve(group) for group in x.detach().split(size)], 0)

    def _convolve(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        input_transform, output_transform = _get_transforms(images, height, width)
        tiles = input_transform.multiply(x.permute(0, 2, 3, 1).reshape(-1, channels)).view(1, 1, -1, 36 * channels)
        products = (block(tiles.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for block in self._blocks)
        output = _concatenate([output_transform.multiply(p.reshape(36 * tiles.shape[2], -1)) for p in products], 1)
        # Detached, the result is not a view, so the next layer may work on it in place.
        return output.view(images, height, width, -1).permute(0, 3, 1, 2).detach()
