"""What the benchmarks compare with."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import Normalize

from usmm_lightning import Classifier

EPS = 16 / 255


def peer_attack(kind: type, model: Classifier, **settings):
    """A torchattack attack on ``model``'s bare network, spared the cost of weight gradients."""
    normalize = Normalize(model.mean.flatten().tolist(), model.std.flatten().tolist())
    network = model.network.eval().requires_grad_(False)
    return kind(network, normalize, next(network.parameters()).device, eps=EPS, **settings)


def plain_usmm(model: Classifier, x: Tensor, y: Tensor, steps: int, one_batch: bool) -> Tensor:
    """Algorithm 1 with momentum in float32: a model call per copy as it is printed, or all copies in one batch."""
    adversarial, velocity = x.clone(), torch.zeros_like(x)
    for _ in range(steps):
        scales = [0.1 + i * 0.65 / 4 for i in range(5) for _ in range(3)]
        copies = (((0.5 + x.roll(1 + j, 0)) * scale * adversarial).clamp(0, 1) for j, scale in enumerate(scales))
        total = torch.zeros_like(x)
        for rows in [torch.cat(list(copies))] if one_batch else copies:
            loss = F.cross_entropy(model(rows.requires_grad_()), y.repeat(len(rows) // len(x)))
            total += torch.autograd.grad(loss, rows)[0].view(-1, *x.shape).sum(0)
        velocity += total / total.abs().mean((1, 2, 3), keepdim=True)
        adversarial = (x + (adversarial + EPS / steps * velocity.sign() - x).clamp(-EPS, EPS)).clamp(0, 1)
    return adversarial
