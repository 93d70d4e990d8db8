"""Small models, data and Trainers."""

import copy
from functools import cache

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from usmm_lightning import USMM, USMMCallback

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EPS = 16 / 255
QUICK_ATTACK = USMM(steps=2, copies=2)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_network(seed=0, classes=4, channels=3, dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(96, classes),
        )
        return randomize_statistics(model).eval()


def randomize_statistics(model):
    """Fresh BatchNorms are the identity, which would hide a wrong fold."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None:
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 1.5)
            if norm.affine:
                norm.weight.data.uniform_(0.5, 1.5)
                norm.bias.data.normal_(0, 0.2)
    return model


def create_images(n=8, shape=(3, 8, 8), classes=4, seed=1, dtype=torch.float32):
    return torch.rand(n, *shape, generator=create_generator(seed), dtype=dtype), torch.arange(n) % classes


def create_learnable_images(n=32, seed=1):
    """Class-sorted images whose brightest quarter is their class."""
    x, y = torch.rand(n, 3, 8, 8, generator=create_generator(seed)) * 0.8, torch.arange(n) * 4 // n
    for image, label in zip(x, y, strict=True):
        image[:, 2 * label : 2 * label + 2] += 0.2
    return x, y


def train_network(seed=0):
    return copy.deepcopy(_train_network(seed))


@cache
def _train_network(seed):
    model, (x, y) = create_network(seed), create_learnable_images(128, seed=7)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(25):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.zero_grad()
    return model


def normalise(x):
    return (x - x.new_tensor(MEAN).view(3, 1, 1)) / x.new_tensor(STD).view(3, 1, 1)


def create_data_loader(*tensors, batch_size=4, **options):
    return DataLoader(TensorDataset(*(tensors or create_images())), batch_size, **options)


class ModuleSteps:
    """A LightningModule's body, for either namespace. It records the batches that training sees."""

    def __init__(self, model=None):
        super().__init__()
        self.model = (create_network() if model is None else model).train()
        self.seen = []

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        """The callback measures everything."""

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        """The callback measures everything."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class Module(ModuleSteps, L.LightningModule):
    pass


def create_trainer(*callbacks, kind=L.Trainer, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
    return kind(callbacks=list(callbacks), **quiet | defaults | options)


def run_validation(callback, module=None, data=None, **options):
    module = Module() if module is None else module
    return create_trainer(callback, **options).validate(
        module, create_data_loader() if data is None else data, verbose=False
    )[0]


class RecordingAttack:
    """An external attack that records its calls and brightens the images."""

    def __init__(self, eps=EPS):
        self.eps, self.calls = eps, []

    def __call__(self, model, x, y):
        self.calls.append((model, x, y))
        return (x + self.eps).clamp(0, 1)

    @property
    def images(self):
        return torch.cat([x for _, x, _ in self.calls])


def have_equal_weights(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_self_labelled_images(image_count=64):
    """8-bit images, labelled by ``create_separating_network()``, whose clean accuracy is therefore 1."""
    x = torch.randint(256, (image_count, 3, 8, 8), generator=create_generator()) / 255
    return x, create_separating_network()(x).argmax(1)


def create_separating_network(seed=0, class_count=4):
    """An untrained network that predicts every class on noise."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(288, class_count)
    model = nn.Sequential(*layers).eval()
    model[-1].bias.data -= model(torch.full((1, 3, 8, 8), 0.5))[0].detach()
    return model


def evaluate_model(model, data, **options):
    """Return the logged values and the report of one validation run, by default with FGSM."""
    callback = USMMCallback(**{"attack": "fgsm"} | options)
    return run_validation(callback, model if isinstance(model, Module) else Module(model), data), callback.report


def get_check(report, name):
    return next(check for check in report.checks if check.name == name)
