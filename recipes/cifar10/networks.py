"""Networks of different designs for 32 x 32 pixels. A width of 32 suits a CPU."""

import timm
import torch
from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def create_convolution(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1, activation: type = nn.ReLU
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def create_classifier(*body: nn.Module, features: int) -> nn.Module:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10))


def create_residual_network(width: int) -> nn.Module:
    stem = (
        create_convolution(3, width // 2),
        create_convolution(width // 2, width, stride=2),
        create_convolution(width, 2 * width, stride=2),
    )
    block = Residual(create_convolution(2 * width, 2 * width), create_convolution(2 * width, 2 * width))
    return create_classifier(
        *stem,
        block,
        create_convolution(2 * width, 4 * width, stride=2),
        Residual(create_convolution(4 * width, 4 * width)),
        features=4 * width,
    )


def create_plain_network(width: int) -> nn.Module:
    stages = (
        create_convolution(3, width // 2),
        nn.MaxPool2d(2),
        create_convolution(width // 2, width),
        nn.MaxPool2d(2),
        create_convolution(width, 2 * width),
        create_convolution(2 * width, 2 * width),
    )
    return create_classifier(*stages, nn.MaxPool2d(2), create_convolution(2 * width, 4 * width), features=4 * width)


def create_smooth_network(width: int) -> nn.Module:
    shapes = (
        (3, width, 5, 2),
        (width, width, 3, 1),
        (width, 2 * width, 3, 2),
        (2 * width, 2 * width, 3, 1),
        (2 * width, 4 * width, 3, 2),
    )
    return create_classifier(*(create_convolution(*shape, activation=nn.SiLU) for shape in shapes), features=4 * width)


def create_dense_network(width: int) -> nn.Module:
    def create_block(inputs: int, growth: int) -> nn.Module:
        return nn.Sequential(
            *(Branches([nn.Identity(), create_convolution(inputs + i * growth, growth)]) for i in range(2))
        )

    stem = create_convolution(3, width // 2), nn.MaxPool2d(2), create_convolution(width // 2, width), nn.AvgPool2d(2)
    return create_classifier(
        *stem, create_block(width, width), nn.MaxPool2d(2), create_block(3 * width, 2 * width), features=7 * width
    )


def create_bottleneck_network(width: int) -> nn.Module:
    def create_block(channels: int) -> nn.Module:
        return Residual(
            create_convolution(channels, channels // 2, 1),
            create_convolution(channels // 2, channels // 2),
            create_convolution(channels // 2, channels, 1, activation=nn.Identity),
        )

    stem = (
        create_convolution(3, width // 2),
        create_convolution(width // 2, width, stride=2),
        create_convolution(width, 2 * width, stride=2),
    )
    return create_classifier(
        *stem,
        create_block(2 * width),
        create_convolution(2 * width, 4 * width, stride=2),
        create_block(4 * width),
        features=4 * width,
    )


def create_pretrained_network(name: str) -> nn.Module:
    """An ImageNet network at 64 pixels. Its head starts at zero, so that the first steps keep its features."""
    network = timm.create_model(name, pretrained=True, num_classes=10)
    nn.init.zeros_(network.get_classifier().weight)
    return nn.Sequential(nn.Upsample(64, mode="bilinear"), network)
