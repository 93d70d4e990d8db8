"""Timing contenders in turn, each in a process of its own so that memory and the allocator are not shared."""

import multiprocessing
import platform
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from torch import nn

from usmm_lightning import Classifier
from usmm_lightning.freezing.network import get_native_dtype
from usmm_lightning.models.chunks import compute_logits

# Builds a contender, and returns a function that does some passes and says how many.
Contender = Callable[[], Callable[[], int]]

SMALL = "small 32x32"
MODELS = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "Inception-v3": "inception_v3",
    "DenseNet-121": "densenet121",
    "MobileNet-v2": "mobilenetv2_100",
    "ConvNeXt-T": "convnext_tiny",
    "Swin-T": "swin_tiny_patch4_window7_224",
    "ViT-B": "vit_base_patch16_224",
    SMALL: None,
}


def small_net() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    body = [*stage(3, 32), nn.MaxPool2d(2), *stage(32, 64), *stage(64, 64), nn.MaxPool2d(2), *stage(64, 128)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def random_model(name: str) -> Classifier:
    """Speed does not depend on the weights, so nothing is downloaded."""
    torch.manual_seed(0)
    if MODELS[name] is None:
        return Classifier(small_net(), [0.5] * 3, [0.25] * 3, 32).eval()
    # Blocks that start at zero would carry no gradient.
    options = {"zero_init_last": False} if "ResNet" in name else {}
    return Classifier.wrap(timm.create_model(MODELS[name], **options)).eval()


def random_batch(model: Classifier, images: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(images, 3, *model.size), torch.arange(images) % 10


def create_labelled_batch(model: Classifier, images: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Label images by the model's predictions, since a surrogate that contradicts the labels costs an extra pass.

    It centres the model's logits, or every image would get the same class.
    """
    x = random_batch(model, images)[0].to(next(model.parameters()).device)
    logits = compute_logits(model, x)
    [module for module in model.modules() if isinstance(module, nn.Linear)][-1].bias.data -= logits.mean(0)
    return x, (logits - logits.mean(0)).argmax(1)


@dataclass
class Result:
    seconds_per_pass: float
    peak_gb: float


def _serve(contender: Contender, pipe) -> None:
    run = contender()
    while pipe.recv():
        start = time.perf_counter()
        passes = run()
        pipe.send(((time.perf_counter() - start) / passes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))


def time_alternately(contenders: dict[str, Contender], rounds: int, warm_up: bool = True) -> dict[str, Result]:
    """The median of ``rounds`` turns each. The caller must not have run torch yet: a fork breaks its threads."""
    context, workers = multiprocessing.get_context("fork"), {}
    for name, contender in contenders.items():
        ours, theirs = context.Pipe()
        workers[name] = ours, context.Process(target=_serve, args=(contender, theirs), daemon=True)
        workers[name][1].start()
        theirs.close()
    turns = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, (pipe, _) in workers.items():
            pipe.send(True)
            turns[name].append(pipe.recv())
    for pipe, process in workers.values():
        pipe.send(False)
        process.join()
    return {name: Result(statistics.median(t for t, _ in ts[warm_up:]), ts[-1][1]) for name, ts in turns.items()}


def has_bf16() -> bool:
    return get_native_dtype(torch.device("cpu")) == torch.bfloat16


def describe_hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    features = f"{torch.backends.cpu.get_cpu_capability()}, {'native' if has_bf16() else 'no'} bf16"
    return f"{cpu} ({features}), {torch.get_num_threads()} threads, torch {torch.__version__}"
