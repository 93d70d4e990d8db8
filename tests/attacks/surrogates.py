"""Small networks with the layers that the architecture-specific presets need."""

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock
from timm.models.vision_transformer import Block
from torch import nn

from tests.support import create_network, randomize_statistics


class HybridNetwork(nn.Module):
    """Max pooling, residual stages and a transformer block, for images of any size. Every preset can attack it."""

    def __init__(self, class_count, channel_count, dropout):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channel_count, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.layer2 = nn.Sequential(BasicBlock(8, 8))
        self.layer3 = nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))
        self.blocks = nn.Sequential(Block(8, 2, mlp_ratio=1))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(128, class_count))

    def forward(self, x):
        tokens = F.adaptive_avg_pool2d(self.layer3(self.layer2(self.stem(x))), 4).flatten(2).mT
        return self.head(self.blocks(tokens))


def spread_logits(model):
    """Give an untrained network logits as far apart as a trained one's, on which the default loss is cross-entropy."""
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    head.bias.data += torch.linspace(-3, 3, len(head.bias))
    return model


def build_float64_network(seed=0):
    return spread_logits(create_network(seed)).double()


def build_seeded(factory, *arguments, seed=0, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return spread_logits(randomize_statistics(factory(*arguments, **options))).eval()


def build_hybrid_network(seed=0, classes=4, channels=3, dropout=0.0):
    return build_seeded(HybridNetwork, classes, channels, dropout, seed=seed)
