"""Running one attack on one surrogate, for training and evaluation alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.attacks import FGSM, Attack, make_attack
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.model_entry import ModelEntry
from usmm_lightning.evaluation.registry import deduplicate_names
from usmm_lightning.models import Classifier
from usmm_lightning.models.state import eval_mode, without_weight_gradients
from usmm_lightning.surrogates.label_check import LabelCheck
from usmm_lightning.transforms.random_source import PerImageRandomSource, RandomSource
from usmm_lightning.utils.pixels import to_pixels
from usmm_lightning.utils.progress import track_progress
from usmm_lightning.utils.randomness import derive_seed

AnyAttack = Attack | Callable[..., Any]
# Containers first: jsonargparse saves a value as the first type that takes it, and a class takes anything.
Attacks = Sequence[str | AnyAttack] | Attack | Mapping[str, str | AnyAttack] | str | AnyAttack


def build_named_attacks(attacks: Attacks, **options: Any) -> dict[str, AnyAttack]:
    """``options`` go to the attacks that are given by name."""
    items = (
        attacks.values()
        if isinstance(attacks, Mapping)
        else attacks
        if isinstance(attacks, list | tuple)
        else [attacks]
    )
    instances: list[Any] = [make_attack(attack, **options) if isinstance(attack, str) else attack for attack in items]
    for attack in instances:
        if not callable(attack) or isinstance(attack, type):
            raise TypeError(
                f"An attack is a name, an instance such as USMM(), or a (model, x, y) callable; got {attack!r}."
            )
    if not instances:
        raise ValueError(f"attack must contain at least one entry, got {attacks!r}.")
    names = [getattr(attack, "__name__", type(attack).__name__).lower().strip("<>") for attack in instances]
    return deduplicate_names(zip(map(str, attacks) if isinstance(attacks, Mapping) else names, instances, strict=True))


def get_attack_settings(attack: AnyAttack) -> dict[str, Any]:
    if isinstance(attack, Attack):
        return attack.settings()
    names, keywords = ("eps", "steps", "norm", "targeted", "alpha"), getattr(attack, "keywords", {})
    values = {name: keywords.get(name, getattr(attack, name, None)) for name in names}
    settings = {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}
    return {"method": getattr(attack, "__qualname__", type(attack).__qualname__), **settings}


def needs_partners(attack: AnyAttack) -> bool:
    return isinstance(attack, Attack) and attack.needs_partners


def get_min_chunk_size(attacks: dict[str, AnyAttack]) -> int | None:
    """The smallest ``chunk_size`` of any attack, which also bounds predictions."""
    return min(filter(None, (getattr(attack, "chunk_size", None) for attack in attacks.values())), default=None)


def create_random_source(x: Tensor, image_ids: Tensor, seed: int) -> RandomSource:
    """Draws that depend only on ``seed`` and each image."""
    shared_seed = derive_seed(seed)
    return PerImageRandomSource(x, (image_ids ^ shared_seed).tolist(), shared_seed)


def select_attack_labels(
    attack: AnyAttack, surrogate: ModelEntry, images: ImageBatch, check: LabelCheck, class_count: int | None
) -> Tensor:
    """Targets or labels, or the surrogate's own predictions where ``check`` found that it does not share the labels."""
    if getattr(attack, "keywords", {}).get("targeted", getattr(attack, "targeted", False)):
        own_count = surrogate.get_class_count(images.x)
        if reason := check.reason or (class_count not in (None, own_count) and f"has {own_count} classes"):
            raise ValueError(
                f"A targeted attack needs a surrogate that knows the victims' classes, but {surrogate.model.name} "
                f"{reason}. Map its outputs with Classifier(classes=...), or use surrogates='auto'."
            )
        return images.get_targets(own_count)
    if images.labelled and not check.reason and not check.mismatched_classes:
        return images.classes
    predictions = surrogate.predict_classes(images.x, getattr(attack, "chunk_size", None))
    if check.reason or not images.labelled:
        return predictions
    is_mismatched = torch.isin(images.classes, images.classes.new_tensor(check.mismatched_classes))
    return torch.where(is_mismatched, predictions, images.classes)


def _find_usable_gradients(model: Classifier, x: Tensor, y: Tensor) -> Tensor:
    masks: list[Tensor] = []
    with suppress(RuntimeError):  # The model has no gradient at all.
        FGSM()(model, x, y, on_validity=masks.append)
    return masks[0] if masks else torch.zeros_like(y, dtype=torch.bool)


def _run_external_attack(attack: Callable[..., Any], model: Classifier, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    with eval_mode(model), without_weight_gradients(model), torch.enable_grad():
        adversarial = attack(model, x.clone(), y.clone())
    if not isinstance(adversarial, Tensor) or adversarial.shape != x.shape:
        raise ValueError(f"An attack must return one tensor of images shaped like its input, {tuple(x.shape)}.")
    # A NaN gradient gives NaN pixels, and a zero one leaves the image unchanged.
    is_finite = adversarial.isfinite().flatten(1).all(1).to(x.device)
    adversarial = to_pixels(torch.where(is_finite.view(-1, 1, 1, 1), adversarial.to(x.device), x)).to(x)
    valid = (adversarial != x).flatten(1).any(1)
    if not valid.all():  # An attack may also return the clean image because it found no example.
        valid[~valid] = _find_usable_gradients(model, x[~valid], y[~valid])
    return adversarial, valid & is_finite


def generate_examples(
    attack: AnyAttack,
    surrogate: ModelEntry,
    x: Tensor,
    y: Tensor,
    classes: Tensor,
    pool: ImageBatch | None,
    random: RandomSource,
    progress: tuple[Any, str],
) -> tuple[Tensor, Tensor]:
    """Return adversarial pixels, and a mask of the images that had a usable gradient."""
    model, masks = surrogate.search_model, list[Tensor]()
    try:
        if not isinstance(attack, Attack):
            return _run_external_attack(attack, model, x, y)
        partners = (pool.x.clamp(0, 1), pool.classes) if pool and attack.needs_partners else None
        with track_progress(*progress, attack.passes * len(x)) as advance:
            adversarial = attack(
                model,
                x,
                y,
                partners=partners,
                generator=random,
                classes=classes,
                progress=advance,
                on_validity=masks.append,
            )
    except RuntimeError as error:
        if "inference tensor" not in str(error).lower():
            raise
        raise RuntimeError(
            f"{model.name} holds a tensor that was made in inference mode, so it cannot be attacked. "
            "Use Trainer(inference_mode=False)."
        ) from error
    return adversarial, masks[0] if masks else torch.ones_like(y, dtype=torch.bool)
