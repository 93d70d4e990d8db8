"""The members of each pool: how they are built, and how long they are trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from usmm_lightning.models import Classifier, Ensemble
from usmm_lightning.surrogates.adaptation import adapt_classifier
from usmm_lightning.surrogates.architectures import (
    create_mixed_network,
    create_narrow_network,
    create_pooling_network,
    create_shallow_network,
    create_strided_network,
)
from usmm_lightning.surrogates.collection import scale_size
from usmm_lightning.surrogates.fitting import Schedule
from usmm_lightning.surrogates.fitting_data import FittingData, from_levels

SCRATCH_MAX_SIDE = 64
SCRATCH_MEAN, SCRATCH_STD = 0.5, 0.25

CNN_SCHEDULE = Schedule(20_000, 3, 7e-4, linear_probe=True)
TRANSFORMER_SCHEDULE = Schedule(10_000, 3, 3e-4, batch_size=64, linear_probe=True)
HEAD_SCHEDULE = Schedule(0, 0, 0.0, batch_size=32, linear_probe=True)
SCRATCH_SCHEDULE = Schedule(120_000, 30, 5e-3)
SHORT_SCHEDULE = Schedule(60_000, 20, 5e-3)
ADVERSARIAL_SCHEDULE = Schedule(60_000, 20, 5e-3, eps=4 / 255)


def load_pretrained_weights(name: str) -> Classifier:
    try:
        return Classifier.pretrained(name, allows_headless=True)
    except OSError as error:
        raise OSError(
            f"Cannot load the pretrained weights {name!r}, which a surrogate is fitted from: {error} Download them "
            f"once with network access, by Classifier.pretrained({name!r}), or pass trained surrogates."
        ) from error


def scale_schedule(schedule: Schedule, size: tuple[int, ...], base_side: int) -> Schedule:
    """Reduce ``schedule``, which is for inputs of ``base_side`` pixels, to bound time and memory at ``size``."""
    ratio = max(1.0, math.prod(size) / base_side**2)
    batch_size = min(schedule.batch_size, max(16, round(2 * schedule.batch_size / ratio)))
    return replace(schedule.scale_length(ratio**-0.5, ratio**-0.25), batch_size=batch_size)


@dataclass(frozen=True)
class PretrainedMember:
    """A pretrained classifier, or its name, that is fine-tuned with a new head."""

    name: str
    weights: str | Classifier
    schedule: Schedule
    keeps_size: bool = False  # Otherwise it runs at the images' size, if that is smaller than its own.

    def build(self, data: FittingData) -> tuple[Classifier, Schedule]:
        pretrained = load_pretrained_weights(self.weights) if isinstance(self.weights, str) else self.weights
        # Published weights expect photographs. The user's own already come with the normalisation of their data.
        if pretrained.fit_to_classes and pretrained.mean is not None and pretrained.std is not None:
            statistics = data.scale_statistics(pretrained.mean, pretrained.std)
            pretrained = pretrained.replace_module(pretrained.module)
            pretrained.mean, pretrained.std = statistics
        model = adapt_classifier(pretrained, from_levels(data.images[:2]), data.class_count, self.keeps_size)
        fitted_part = "fine-tuned" if self.schedule.sample_count else "with a head fitted"
        model.name, model.source = self.name, f"{pretrained.source or pretrained.name}, {fitted_part}"
        return model, scale_schedule(self.schedule, model.size or data.images.shape[2:], 64)


@dataclass(frozen=True)
class ScratchMember:
    """A small network with random initial weights."""

    name: str
    create_network: Callable[[int, int], nn.Module]
    schedule: Schedule

    def build(self, data: FittingData) -> tuple[Classifier, Schedule]:
        network = self.create_network(data.images.shape[1], data.class_count)
        size = scale_size(data.images.shape[2:], SCRATCH_MAX_SIDE)
        source = f"CNN, {'adversarially trained' if self.schedule.eps else 'trained from scratch'}"
        mean, std = data.scale_statistics(SCRATCH_MEAN, SCRATCH_STD)
        model = Classifier(network, mean, std, size, name=self.name, source=source)
        schedule = replace(self.schedule, eps=self.schedule.eps * std / SCRATCH_STD)  # in units of the data's range
        return model, scale_schedule(schedule, size, 32)


Member = PretrainedMember | ScratchMember

POOLS: dict[str, list[Member]] = {
    "evaluation": [
        PretrainedMember("pretrained_cnn", "resnet18.tv_in1k", CNN_SCHEDULE),
        PretrainedMember("pretrained_transformer", "deit_tiny_patch16_224.fb_in1k", TRANSFORMER_SCHEDULE),
        ScratchMember("pooling_cnn", create_pooling_network, SCRATCH_SCHEDULE),
        ScratchMember("strided_cnn", create_strided_network, SCRATCH_SCHEDULE),
        ScratchMember("auto_adversarial", create_strided_network, ADVERSARIAL_SCHEDULE),
    ],
    "training": [
        ScratchMember("pooling", create_pooling_network, SCRATCH_SCHEDULE),
        ScratchMember("strided", create_strided_network, SCRATCH_SCHEDULE),
        # Examples from standard models transfer best, and depend on how the model downsamples.
        ScratchMember("narrow", create_narrow_network, SHORT_SCHEDULE),
        ScratchMember("shallow", create_shallow_network, SHORT_SCHEDULE),
        ScratchMember("mixed", create_mixed_network, SHORT_SCHEDULE),
        ScratchMember("pooling_eps3", create_pooling_network, Schedule(80_000, 20, 5e-3, eps=3 / 255)),
        ScratchMember("strided_eps8", create_strided_network, Schedule(80_000, 20, 5e-3, eps=8 / 255)),
    ],
}


def combine_evaluation_members(models: list[Classifier]) -> list[Classifier]:
    """Return the surrogates that an audit attacks, given the fitted members of ``POOLS["evaluation"]``.

    Each kind of network transfers best to its own kind, and equal weights dilute both. The pretrained members lead
    the ensemble, and the scratch members, which cost little, are attacked again without them.
    """
    *standard, adversarial = models
    ensemble = Ensemble(standard, weights=(6, 2, 1, 1), name="auto_ensemble")
    return [ensemble.eval(), Ensemble(standard[2:], name="auto_scratch").eval(), adversarial]
