"""One interface to our attacks and to external ones, for training and evaluation alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, override

import torch
from torch import Tensor

from usmm_lightning.attacks import FGSM, Attack, make_attack
from usmm_lightning.attacks.info import AttackInfo
from usmm_lightning.models import Classifier
from usmm_lightning.models.identity import compute_identity
from usmm_lightning.models.state import eval_mode, without_weight_gradients
from usmm_lightning.utils.names import deduplicate_names
from usmm_lightning.utils.pixels import to_pixels
from usmm_lightning.utils.progress import track_progress

AnyAttack = Attack | Callable[..., Any]
# Containers first: jsonargparse saves a value as the first type that takes it, and a class takes anything.
Attacks = Sequence[str | AnyAttack] | Attack | Mapping[str, str | AnyAttack] | str | AnyAttack


def build_named_attacks(attacks: Attacks, **options: Any) -> dict[str, AnyAttack]:
    """``options`` go to the attacks that are given by name."""
    if isinstance(attacks, Mapping):
        items: list[Any] = list(attacks.values())
    else:
        items = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not items:
        raise ValueError(f"attack must contain at least one entry, got {attacks!r}.")
    instances = [make_attack(attack, **options) if isinstance(attack, str) else attack for attack in items]
    for attack in instances:
        if not callable(attack) or isinstance(attack, type):
            raise TypeError(
                f"An attack is a name, an instance such as USMM(), or a (model, x, y) callable; got {attack!r}."
            )
    names = [getattr(attack, "__name__", type(attack).__name__).lower().strip("<>") for attack in instances]
    return deduplicate_names(zip(map(str, attacks) if isinstance(attacks, Mapping) else names, instances, strict=True))


class AttackRunner:
    """Runs one of our attacks."""

    def __init__(self, attack: Any, settings: dict[str, Any], needs_partners: bool = False) -> None:
        self.attack, self.settings, self.needs_partners = attack, settings, needs_partners
        self.info = AttackInfo.from_settings(settings)
        self.chunk_size: int | None = getattr(attack, "chunk_size", None)

    @cached_property
    def identity(self) -> object:
        """A hash of the code of the attack's parts, which may be a user's; None if that cannot be read."""
        step = self.attack.build_step(Classifier(torch.nn.Identity()))
        return compute_identity((step.kernel.transform, step.kernel.loss, step.kernel.backward, step.estimator)).digest

    def generate(self, model: Classifier, x: Tensor, y: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Return adversarial pixels, and a mask of the images that had a usable gradient."""
        try:
            return self._run(model, x, y, **options)
        except RuntimeError as error:
            if "inference tensor" not in str(error).lower():  # torch has no exception type for it.
                raise
            raise RuntimeError(
                f"{model.name} holds a tensor that was made in inference mode, so it cannot be attacked. "
                "Use Trainer(inference_mode=False)."
            ) from error

    def _run(
        self, model: Classifier, x: Tensor, y: Tensor, progress: tuple[Any, str], **options: Any
    ) -> tuple[Tensor, Tensor]:
        masks: list[Tensor] = []
        with track_progress(*progress, self.settings["passes"] * len(x)) as advance:
            adversarial = self.attack(model, x, y, progress=advance, on_validity=masks.append, **options)
        return adversarial, masks[0]


def _find_usable_gradients(model: Classifier, x: Tensor, y: Tensor) -> Tensor:
    masks: list[Tensor] = []
    with suppress(RuntimeError):  # The model has no gradient at all.
        FGSM()(model, x, y, on_validity=masks.append)
    return masks[0] if masks else torch.zeros_like(y, dtype=torch.bool)


class ExternalAttackRunner(AttackRunner):
    """Runs any ``(model, x, y)`` callable. ``eps`` is its budget unless it declares one."""

    def __init__(self, attack: Callable[..., Any], eps: float | None) -> None:
        names, keywords = ("eps", "steps", "norm", "targeted", "alpha"), getattr(attack, "keywords", {})
        values = {name: keywords.get(name, getattr(attack, name, None)) for name in names}
        settings = {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}
        if eps is not None:
            settings.setdefault("eps", eps)
        super().__init__(attack, {"method": getattr(attack, "__qualname__", type(attack).__qualname__), **settings})
        self.identity = id(attack)  # Its examples are reused only within the process.

    @override
    def _run(self, model: Classifier, x: Tensor, y: Tensor, progress: Any, **options: Any) -> tuple[Tensor, Tensor]:
        with eval_mode(model), without_weight_gradients(model), torch.enable_grad():
            adversarial = self.attack(model, x.clone(), y.clone())
        if not isinstance(adversarial, Tensor) or adversarial.shape != x.shape:
            raise ValueError(f"An attack must return one tensor of images shaped like its input, {tuple(x.shape)}.")
        # A NaN gradient gives NaN pixels, and a zero one leaves the image unchanged.
        is_finite = adversarial.isfinite().flatten(1).all(1).to(x.device)
        adversarial = to_pixels(torch.where(is_finite.view(-1, 1, 1, 1), adversarial.to(x.device), x)).to(x)
        valid = (adversarial != x).flatten(1).any(1)
        if not valid.all():  # An attack may also return the clean image because it found no example.
            valid[~valid] = _find_usable_gradients(model, x[~valid], y[~valid])
        return adversarial, valid & is_finite


def create_runner(attack: AnyAttack, eps: float | None = None) -> AttackRunner:
    if isinstance(attack, Attack):
        return AttackRunner(attack, attack.settings(), attack.needs_partners)
    return ExternalAttackRunner(attack, eps)


def get_min_chunk_size(attacks: Mapping[str, Any]) -> int | None:
    """The smallest ``chunk_size`` of any attack, which also bounds predictions."""
    return min(filter(None, (getattr(attack, "chunk_size", None) for attack in attacks.values())), default=None)
