"""The later presets against literal transcriptions of their formulas: in float64, one image at a time."""

import math
from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from tests.attacks.surrogates import build_float64_network, build_seeded
from tests.attacks.test_formulas import STEPS, assert_equal, compute_loss_gradient, run_reference_loop
from tests.support import EPS, create_generator, create_images, create_network
from usmm_lightning import attacks as A
from usmm_lightning.models import Classifier
from usmm_lightning.transforms import PatchOut, ResizePad

SAMPLES = 3


@pytest.fixture(params=[(1, False), (3, True)], ids=["one image", "frozen batch"])
def run_case(request):
    """Return ``(x, y, run)``, where ``run(attack, model)`` attacks that batch."""
    image_count, is_frozen = request.param
    x, y = create_images(image_count, (3, 16, 16), dtype=torch.float64)

    def run(attack, model):
        return attack(Classifier(model).frozen() if is_frozen else model, x, y, generator=create_generator())

    return x, y, run


@pytest.fixture
def record_draws(monkeypatch):
    """Return a function that records each step's result of a part's ``draw``."""

    def record(part_type):
        recorded, draw = [], part_type.draw

        def draw_and_record(self, *arguments):
            draws = draw(self, *arguments)
            recorded.append(draws.take(slice(None)))
            return draws

        monkeypatch.setattr(part_type, "draw", draw_and_record)
        return recorded

    return record


def normalize(gradient):
    return gradient / gradient.abs().mean()


def scale_gradient(x, factor):
    return x.detach() + factor * (x - x.detach())


def run_gradient_loop(x, y, model, **options):
    return run_reference_loop(x, y, lambda z, label, *_: compute_loss_gradient(model, z, label), **options)


def test_vmifgsm(run_case, record_draws):
    (x, y, run), model, noise = run_case, build_float64_network(), record_draws(A.VarianceTuningEstimator)
    actual, variance = run(A.VMIFGSM(steps=STEPS, samples=SAMPLES), model), {}

    def estimate(z, label, index, step):
        gradient, previous = compute_loss_gradient(model, z, label), variance.get(index, 0)
        neighbors = [z + 1.5 * EPS * u[index] for u in noise[step].values()]
        variance[index] = sum(compute_loss_gradient(model, v, label) for v in neighbors) / SAMPLES - gradient
        return gradient + previous

    assert_equal(actual, run_reference_loop(x, y, estimate))
    values = torch.stack([u for step in noise for u in step.values()])
    assert -1 <= values.min() < -0.99 < 0.99 < values.max() <= 1


@pytest.mark.parametrize("direction", [1, -1])
def test_pgn(run_case, record_draws, direction):
    (x, y, run), model, noise = run_case, build_float64_network(), record_draws(A.GradientNormPenaltyEstimator)
    actual = run(A.PGN(steps=STEPS, samples=SAMPLES, balance=0.4, targeted=direction < 0), model)

    def estimate(z, label, index, step):
        total = 0
        for u in noise[step].values():
            neighbor = z + 3 * EPS * u[index]
            first = direction * compute_loss_gradient(model, neighbor, label)
            second = direction * compute_loss_gradient(model, neighbor - EPS / STEPS * normalize(first), label)
            total = total + 0.6 * first + 0.4 * second
        return total / SAMPLES

    assert_equal(actual, run_reference_loop(x, y, estimate))


def test_mef(run_case, record_draws):
    (x, y, run), model, noise = run_case, build_float64_network(), record_draws(A.FlatnessEstimator)
    actual, history = run(A.MEF(steps=STEPS, samples=SAMPLES), model), {}

    def estimate(z, label, index, step):
        total = 0
        for k, u in noise[step].items():
            previous = history.get((index, k), 0)
            gradient = compute_loss_gradient(model, z + 2 * EPS * u[index] + 0.15 * EPS * previous, label)
            history[index, k] = normalize(gradient) - 0.9 * previous
            total = total + gradient
        return total / SAMPLES

    assert_equal(actual, run_reference_loop(x, y, estimate, momentum=0.5, step_size=1.6 / 255))


def build_two_stage_network():
    return build_seeded(
        lambda: nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Tanh(), create_network(), nn.Tanh(), nn.Linear(4, 4))
    ).double()


def compute_feature_gradient(model, point, label):
    features = model[:2](point[None]).detach().requires_grad_()
    return torch.autograd.grad(model[2:](features)[0, label], features)[0]


def run_feature_loop(x, y, model, weights):
    def estimate(z, label, index, step):
        z = z.clone().requires_grad_()
        return -torch.autograd.grad((weights[index] * model[:2](z[None])).sum(), z)[0]

    return run_reference_loop(x, y, estimate)


def test_fia(run_case):
    (x, y, run), model, generator = run_case, build_two_stage_network(), create_generator()
    masks = [torch.rand(x.shape, generator=generator, dtype=x.dtype) >= 0.3 for _ in range(SAMPLES)]
    weights = [sum(compute_feature_gradient(model, m[i] * x[i], y[i]) for m in masks) for i in range(len(x))]
    actual = run(A.FIA(steps=STEPS, samples=SAMPLES, layer="1"), model)
    assert_equal(actual, run_feature_loop(x, y, model, weights))


def test_bfa(run_case):
    (x, y, run), model, weights = run_case, build_two_stage_network(), []
    for clean, label in zip(x, y, strict=True):
        z, total = clean, 0
        for _ in range(SAMPLES):
            gradient = compute_loss_gradient(model, z, label)
            z = clean + 28 * 16 / 224 * gradient / gradient.norm()
            total = total + compute_feature_gradient(model, z, label)
        weights.append(total)
    actual = run(A.BFA(steps=STEPS, samples=SAMPLES, layer="1"), model)
    assert_equal(actual, run_feature_loop(x, y, model, weights))


def build_resnet(block=BasicBlock, **options):
    options = {"num_classes": 4, "channels": (16,) * 4, "zero_init_last": False} | options
    return build_seeded(ResNet, block, (1, 1, 2, 1), **options).double()


def run_resnet(model, z, decay=1.0, pool=None, late_relu=F.relu):
    z, relu = (pool or model.maxpool)(F.relu(model.bn1(model.conv1(z)))), F.relu
    for block in [*model.layer1, *model.layer2, *model.layer3, *model.layer4]:
        relu = late_relu if block is model.layer3[1] else relu
        branch = block.bn2(block.conv2(relu(block.bn1(block.conv1(z)))))
        if isinstance(block, Bottleneck):
            branch = block.bn3(block.conv3(relu(branch)))
        z = relu(scale_gradient(branch, decay) + (block.downsample(z) if block.downsample else z))
    return model.fc(z.mean((2, 3)))


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_sgm_on_a_resnet(run_case, block):
    (x, y, run), model = run_case, build_resnet(block)
    assert_equal(run(A.SGM(steps=STEPS), model), run_gradient_loop(x, y, lambda z: run_resnet(model, z, 0.2)))


def test_sgm_on_a_densenet():
    model = build_seeded(torchvision.models.DenseNet, 4, (2, 2), 8, num_classes=4).double()
    reference, (x, y) = deepcopy(model), create_images(2, (3, 16, 16), dtype=torch.float64)
    for name, layer in reference.named_modules():
        if name.endswith("conv2"):
            layer.register_forward_hook(lambda _, __, output: scale_gradient(output, 0.5))
    assert_equal(A.SGM(steps=STEPS)(model, x, y), run_gradient_loop(x, y, reference))


def test_bpa(run_case):
    (x, y, run), model = run_case, build_resnet()

    def pool(a):
        windows = F.pad(a, (1, 1, 1, 1), value=-1e9).unfold(2, 3, 2).unfold(3, 3, 2).flatten(4)
        smooth = ((10 * windows.detach()).softmax(4) * windows).sum(4)
        return windows.amax(4).detach() + (smooth - smooth.detach())

    def relu(a):
        return a.relu().detach() + (F.silu(a) - F.silu(a).detach())

    expected = run_gradient_loop(x, y, lambda z: run_resnet(model, z, pool=pool, late_relu=relu))
    assert_equal(run(A.BPA(steps=STEPS), model), expected)


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def vit(request):
    options = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 3, "num_heads": 2, "num_classes": 4}
    model = build_seeded(timm.models.VisionTransformer, **options).double()
    for index, weight in enumerate(model.blocks.parameters()):
        weight.data += 0.3 * torch.randn(weight.shape, generator=create_generator(index))
    for block in model.blocks:
        block.attn.fused_attn = request.param
    return model


def run_vit(model, z, edit):
    """``edit(kind, block index, value)`` replaces the value at each point that a method modifies."""
    tokens = torch.cat([model.cls_token, model.patch_embed(z)], 1)[0] + model.pos_embed[0]
    for index, block in enumerate(model.blocks):
        query, key, value = (
            edit("qkv", index, block.attn.qkv(block.norm1(tokens))).view(17, 3, 2, 4).permute(1, 2, 0, 3)
        )
        weights = edit("weights", index, (query @ key.mT / math.sqrt(4)).softmax(2))
        tokens = tokens + edit("attn", index, block.attn.proj((weights @ value).transpose(0, 1).flatten(1)))
        tokens = tokens + edit("mlp", index, block.mlp(block.norm2(tokens)))
    return model.head(model.norm(tokens)[:1])


def test_sgm_on_a_transformer(run_case, vit):
    x, y, run = run_case

    def edit(kind, _, value):
        return scale_gradient(value, 0.6) if kind in ("attn", "mlp") else value

    assert_equal(run(A.SGM(steps=STEPS, decay=0.6), vit), run_gradient_loop(x, y, lambda z: run_vit(vit, z, edit)))


def test_pna(run_case, vit, record_draws):
    (x, y, run), draws = run_case, record_draws(PatchOut)
    actual = run(A.PNA(steps=STEPS, patch_size=4), vit)

    def model(z):
        return run_vit(vit, z, lambda kind, _, value: value.detach() if kind == "weights" else value)

    def estimate(z, label, index, step):
        kept = draws[step]["kept"][index]
        assert kept.sum() == round(16 * 130 / 196)
        mask = torch.kron(kept.double(), torch.ones(1, 4, 4))
        return compute_loss_gradient(model, z, label, lambda v: x[index] + mask * (v - x[index]))

    assert_equal(actual, run_reference_loop(x, y, estimate))


def test_tgr(run_case, vit):
    x, y, run = run_case

    def regularize(kind, gradient):
        result = gradient * {"weights": 0.25, "qkv": 0.75, "mlp": 0.5}[kind]
        if kind == "weights":
            for head, values in enumerate(gradient):
                for extremum in (values.argmax(), values.argmin()):
                    result[head, extremum // 17, :] = result[head, :, extremum % 17] = 0
        else:
            for channel, values in enumerate(gradient.T):
                result[values.argmax(), channel] = result[values.argmin(), channel] = 0
        return result

    def edit(kind, index, value):
        if kind != "attn":
            value.register_hook(lambda gradient: regularize(kind, gradient))
        return value

    assert_equal(run(A.TGR(steps=STEPS), vit), run_gradient_loop(x, y, lambda z: run_vit(vit, z, edit)))


def test_fpr(run_case, vit, record_draws):
    (x, y, run), draws, embeddings = run_case, record_draws(A.AttentionDiversification), {}
    attack = A.FPR(steps=STEPS, chunk_size=2)
    actual = run(attack, vit)

    def estimate(z, label, image, step):
        def edit(kind, index, value):
            if kind == "weights" and index in (0, 1):
                return (value * (-24 + 50 * draws[step][str(index)][0])).softmax(2)
            if kind in ("attn", "mlp"):
                value = 0.8 * value + 0.3 * embeddings.get((image, kind, index), 0)
                embeddings[image, kind, index] = value.detach()
            return value

        return compute_loss_gradient(lambda v: run_vit(vit, v, edit), z, label)

    assert_equal(actual, run_reference_loop(x, y, estimate))
    assert torch.equal(run(attack, vit), actual)


def test_cfm(run_case, record_draws):
    x, y, run = run_case
    layers = lambda: [nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Conv2d(4, 5, 3, 2, 1), nn.Tanh(), nn.Flatten()]  # noqa: E731
    model = build_seeded(lambda: nn.Sequential(*layers(), nn.Linear(80, 6), nn.Tanh(), nn.Linear(6, 4))).double()
    mixing, resizing = record_draws(A.CleanFeatureMixup), record_draws(ResizePad)
    actual = run(A.CFM(steps=STEPS, probability=0.6, targeted=True), model)
    gaussian = torch.tensor([math.exp(-((1.5 * i) ** 2) / 2) for i in range(-2, 3)], dtype=x.dtype)

    def estimate(z, target, image, step):
        z = z.clone().requires_grad_()
        features = ResizePad(340 / 299, 1.0).transform(z[None], resizing[step].take(slice(image, image + 1)))
        for index, layer in enumerate(model):
            features = layer(features)
            if index in (2, 5, 7):  # The first convolution's output is wider than a quarter of the image.
                draws = mixing[step][str(index)]
                ratio = draws["ratio"][image].view(-1, *[1] * (features.ndim - 2))
                features = (1 - ratio) * features + ratio * model[: index + 1](x)[draws["partner"][image]].detach()
        gradient = torch.autograd.grad(features[0, target], z)[0]
        return F.conv2d(gradient[:, None], gaussian.outer(gaussian)[None, None], padding=2)[:, 0]

    assert_equal(actual, run_reference_loop(x, y, estimate, step_size=2 / 255))
    ratios = torch.cat([draws["ratio"].amax(1) for step in mixing for draws in step.values()])
    assert ratios.min() == 0
    assert 0.5 < ratios.max() <= 0.75
