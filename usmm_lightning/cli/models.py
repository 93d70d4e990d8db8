"""Loading and checking a command's models."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch

from usmm_lightning.data.image_files import MAX_ATTACKED_SIDE
from usmm_lightning.loading.loaded_network import Size
from usmm_lightning.loading.pretrained import TIMM_PREFIXES
from usmm_lightning.loading.specification import split_spec
from usmm_lightning.models import Classifier
from usmm_lightning.models.loaded_model import LoadedModel, load_spec
from usmm_lightning.utils.names import deduplicate_names

_CHANNEL_COUNTS = (3, 1, 4, 2)  # in the order in which they are tried


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _assign_statistic(flag: str, groups: list[list[str]], specs: list[str]) -> dict[str, list[float]]:
    """The values of ``flag`` by spec. Each group is one use of the flag: an optional MODEL or "all", then numbers."""
    # Published weights and the checkpoints that name their architecture record their normalisation.
    undeclared_specs = [
        spec
        for spec in specs
        if (all(split_spec(spec)) or ":" in split_spec(spec)[0]) and not spec.startswith(TIMM_PREFIXES)
    ]
    assigned: dict[str, list[float]] = {}
    for group in sorted(groups, key=lambda group: group[0] != "all"):
        scope, values = (None, group) if _is_number(group[0]) else (group[0], group[1:])
        if not values or not all(map(_is_number, values)) or scope not in (None, "all", *specs):
            raise ValueError(f"{flag} takes an optional MODEL of this command and numbers, got {' '.join(group)}.")
        targets = [scope] if scope and scope != "all" else undeclared_specs or specs
        if scope is None and len(targets) > 1:
            raise ValueError(
                f"{flag} could describe {' or '.join(targets)}. Write {flag} MODEL {' '.join(values)} for each model "
                f"that expects it, or {flag} all {' '.join(values)}."
            )
        assigned |= {spec: [float(value) for value in values] for spec in targets}
    return assigned


def load_models(specs: Iterable[str], arguments: Namespace) -> dict[str, LoadedModel]:
    """By spec, each loaded once and given a unique name."""
    if (arguments.size or 0) > MAX_ATTACKED_SIDE:
        raise ValueError(f"--size {arguments.size} is over the limit of {MAX_ATTACKED_SIDE}. Pass a smaller one.")
    specs = list(dict.fromkeys(specs))
    means, stds = (_assign_statistic(f"--{name}", getattr(arguments, name), specs) for name in ("mean", "std"))
    if incomplete_specs := sorted(set(means) ^ set(stds)):
        raise ValueError(f"--mean and --std must be given together, but {incomplete_specs[0]} has only one.")
    size = (arguments.size, arguments.size) if arguments.size else None
    victims = arguments.victims or specs
    models = {
        spec: load_spec(spec, size, spec not in victims, mean=means.get(spec), std=stds.get(spec)) for spec in specs
    }
    classifiers = {spec: model.classifier for spec, model in models.items()}
    name_counts = Counter(classifier.name for classifier in classifiers.values())
    for spec, classifier in classifiers.items():
        weights = Path(split_spec(spec)[1])
        if name_counts[classifier.name] > 1 and weights.is_file():  # Every training run has a last.ckpt.
            classifier.name = f"{weights.absolute().parent.name}/{classifier.name}"
    for name, classifier in deduplicate_names((model.name, model) for model in classifiers.values()).items():
        classifier.name = name
    return models


def probe_classifier(model: Classifier, size: Size) -> int:
    """Set ``model.channel_count`` to the first that it accepts, if that is unknown, and return its class count."""
    errors = []
    for channel_count in [model.channel_count] if model.channel_count else _CHANNEL_COUNTS:
        try:
            with torch.no_grad():
                class_count = int(model(torch.full((1, channel_count, *size), 0.5)).shape[1])
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
            errors.append(error)
        else:
            model.channel_count = channel_count
            return class_count
    raise ValueError(
        f"{model.name} fails on images of {size[1]} x {size[0]} with 1 to 4 channels ({errors[0]}). Check --size."
    ) from errors[0]


def choose_channel_count(victims: list[LoadedModel], others: list[LoadedModel], prefers_grey: bool) -> int:
    """Return the channels to read images with. Each probed model converts between grey and RGB itself."""
    counts = {model.classifier.name: model.classifier.channel_count or 3 for model in (*victims, *others)}
    if set(counts.values()) <= {1, 3}:
        return 1 if prefers_grey else max(counts[victim.classifier.name] for victim in victims)
    if len(set(counts.values())) > 1:
        raise ValueError(f"The models take different numbers of channels, {counts}. Use models that agree.")
    return max(counts.values())


def get_class_names(victims: list[LoadedModel]) -> list[str] | None:
    """The class names that the victims record. One label serves all victims, so their order must agree."""
    named_victims = [(victim.classifier.name, victim.class_names) for victim in victims if victim.class_names]
    if not named_victims:
        return None
    first_victim, first_names = named_victims[0]
    indices = {name: index for index, name in enumerate(first_names)}
    for victim, class_names in named_victims[1:]:
        for index, name in enumerate(class_names):
            if name != first_names[index % len(first_names)] and name in indices:
                raise ValueError(
                    f"{name!r} is class {indices[name]} of {first_victim} and class {index} of {victim}. "
                    "Score them in separate runs."
                )
    return first_names
