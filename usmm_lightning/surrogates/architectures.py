"""Small convolutional networks that are trained from scratch. They accept any size and channel count."""

from itertools import pairwise

from torch import Tensor, nn


class ResidualBlock(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        output: Tensor = x + super().forward(x)
        return output


def _create_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _create_pooling_stages(*channel_counts: int) -> list[nn.Module]:
    stages = ((_create_convolution(*pair), nn.MaxPool2d(2, ceil_mode=True)) for pair in pairwise(channel_counts))
    return [layer for stage in stages for layer in stage]


def _create_head(feature_count: int, class_count: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(feature_count, class_count)]


def create_pooling_network(channel_count: int, class_count: int, width: int = 32) -> nn.Module:
    """A VGG-style network that downsamples by max pooling."""
    layers = _create_pooling_stages(channel_count, width // 2, width, 2 * width)
    layers += [_create_convolution(2 * width, 4 * width), _create_convolution(4 * width, 4 * width)]
    return nn.Sequential(*layers, *_create_head(4 * width, class_count))


def create_strided_network(channel_count: int, class_count: int, width: int = 32) -> nn.Module:
    """A residual network that downsamples by strided convolutions."""
    return nn.Sequential(
        _create_convolution(channel_count, width, stride=2),
        _create_convolution(width, 2 * width, stride=2),
        ResidualBlock(_create_convolution(2 * width, 2 * width)),
        _create_convolution(2 * width, 4 * width, stride=2),
        ResidualBlock(_create_convolution(4 * width, 4 * width)),
        *_create_head(4 * width, class_count),
    )


def create_narrow_network(channel_count: int, class_count: int) -> nn.Module:
    """Three stages of max pooling, with few channels."""
    layers = _create_pooling_stages(channel_count, 12, 24, 48)
    return nn.Sequential(*layers, _create_convolution(48, 96), *_create_head(96, class_count))


def create_shallow_network(channel_count: int, class_count: int) -> nn.Module:
    """Three convolutions, with overlapping max pooling as in a ResNet's stem."""
    return nn.Sequential(
        _create_convolution(channel_count, 16),
        nn.MaxPool2d(3, 2, 1),
        _create_convolution(16, 32, stride=2),
        _create_convolution(32, 64),
        *_create_head(64, class_count),
    )


def create_mixed_network(channel_count: int, class_count: int) -> nn.Module:
    """Downsamples by a stride, then by average pooling, then by max pooling."""
    return nn.Sequential(
        _create_convolution(channel_count, 24, stride=2),
        _create_convolution(24, 32),
        nn.AvgPool2d(2, ceil_mode=True),
        _create_convolution(32, 64),
        nn.MaxPool2d(2, ceil_mode=True),
        _create_convolution(64, 64),
        *_create_head(64, class_count),
    )
