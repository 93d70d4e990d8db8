"""An attack's settings, and the validation around its loop."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

from usmm_lightning.attacks.backward import BackwardModifier, ComposedModifier
from usmm_lightning.attacks.context import AttackContext
from usmm_lightning.attacks.description import describe_part
from usmm_lightning.attacks.estimators import GradientEstimator
from usmm_lightning.attacks.kernel import Kernel
from usmm_lightning.attacks.loop import run_steps
from usmm_lightning.attacks.losses import AdaptiveLoss, Loss, parse_loss
from usmm_lightning.attacks.members import list_members
from usmm_lightning.attacks.step import Step, StepState
from usmm_lightning.models.chunks import compute_logits, get_default_chunk_size
from usmm_lightning.models.classifier import Classifier
from usmm_lightning.models.defenses import is_randomized
from usmm_lightning.models.state import eval_mode
from usmm_lightning.transforms import Compose, Transform
from usmm_lightning.transforms.partners import PartnerPool, Partners, match_partners
from usmm_lightning.transforms.random_source import SEED_COUNT, RandomSource
from usmm_lightning.utils.labels import IGNORE_INDEX, to_classes
from usmm_lightning.utils.modules import Function
from usmm_lightning.utils.pixels import cast_within_budget, check_count, parse_fraction, to_pixels
from usmm_lightning.utils.randomness import seed_global_generators

DEFAULT_EPS = 16 / 255
MAX_COPIES = 100_000  # Each step allocates indices and draws for all copies at once.
MIN_EOT_COPIES = 10
RANDOM_START_SIGMA = 0.001


def _list_defenses(model: Classifier) -> list[Callable[[Tensor], Tensor]]:
    members = (member for member in model.modules() if isinstance(member, Classifier))
    return [defense for member in members if (defense := getattr(member, "defense", None)) is not None]


def _isolate_defense_draws(model: Classifier, random: RandomSource) -> AbstractContextManager[None]:
    """A randomised defense draws from the global generators, which an attack must neither depend on nor advance."""
    if not _list_defenses(model):
        return nullcontext()
    return seed_global_generators(int(random.draw_shared_uniform() * SEED_COUNT), random.device)


class AttackParts:
    """The parts that a preset can replace. The defaults make MI-FGSM.

    jsonargparse accepts subclasses of ``Attack`` in YAML only because this base is not a dataclass.
    """

    def build_transforms(self) -> list[Transform]:
        return []

    def build_loss(self) -> Loss:
        return AdaptiveLoss()

    def build_estimator(self) -> GradientEstimator:
        return GradientEstimator()

    def build_backward(self) -> BackwardModifier:
        return BackwardModifier()

    def separates_members(self) -> bool:
        """Return whether to average normalised gradients even over an ensemble whose reduction is ``"logits"``."""
        return False


@dataclass(kw_only=True, eq=False)
class Attack(AttackParts):
    """Steps along the mean gradient of an image's copies. Presets subclass it and override ``AttackParts`` methods.

    Args:
        transform: Makes the copies: one of ours, or one of torchvision's. It follows a preset's own transforms.
        eps: The budget in pixel units, as a number or a fraction such as ``"8/255"``. It is 16/255 by default, and
            required with ``norm="l2"``.
        steps: The number of steps.
        step_size: The length of a step; ``eps / steps`` by default.
        momentum: The decay of the running sum of normalised gradients.
        norm: The norm that ``eps`` bounds.
        targeted: Whether ``y`` is a class to reach, not one to leave.
        chunk_size: The most rows per model call; chosen for the device and image size by default.
        copies: Copies per image and step; the transform's own number by default. Fewer rotate through them.
            Against a randomised defense the default is at least 10, each with its own draw of the defense (EOT).
        loss: ``"adaptive"``, ``"cross_entropy"``, ``"logit"``, ``"margin"``, ``"kl"``, a ``Loss``, or a
            ``(logits, labels)`` function that returns the value to maximise for each row. It replaces a preset's own.
        estimator: Computes a step's gradient. It replaces a preset's own estimator.
        backward: One or more backward modifiers. They are added to a preset's own.

    Raises:
        ValueError: If a setting is out of range, such as an ``eps`` in 8-bit levels, or an L2 attack has no ``eps``.
        TypeError: If a part is not an instance of its base class.

    Examples:
        >>> import torch
        >>> from usmm_lightning import Attack, ResizePad
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        >>> x, y = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
        >>> Attack(transform=ResizePad(), copies=2, steps=2)(model, x, y).shape
        torch.Size([2, 3, 8, 8])
    """

    transform: Transform | torch.nn.Module | None = None
    eps: float | str = None  # type: ignore[assignment]  # It is a number after __post_init__.
    steps: int = 10
    step_size: float | str | None = None
    momentum: float = 1.0
    norm: Literal["linf", "l2"] = "linf"
    targeted: bool = False
    chunk_size: int | None = None
    copies: int | None = None
    loss: Loss | str | Callable[[Tensor, Tensor], Tensor] | None = None
    estimator: GradientEstimator | None = None
    backward: BackwardModifier | list[BackwardModifier] | None = None

    def __post_init__(self) -> None:
        if self.norm not in ("linf", "l2"):
            raise ValueError(f"norm must be 'linf' or 'l2', got {self.norm!r}.")
        # The test is of identity: dataclasses.replace passes the default on, whereas a user's 16 / 255 is a new object.
        if self.norm == "l2" and (self.eps is None or self.eps is DEFAULT_EPS):
            raise ValueError(
                "norm='l2' requires eps, because the default of 16/255 is an L-infinity budget. Common L2 budgets are "
                "0.5 at 32 x 32 pixels and 3 at 224 x 224."
            )
        self.eps = DEFAULT_EPS if self.eps is None else parse_fraction(self.eps, "eps")
        self.step_size = None if self.step_size is None else parse_fraction(self.step_size, "step_size")
        for name, size in (("eps", self.eps), ("step_size", self.step_size or 0)):
            if self.norm == "linf" and size >= 1:
                raise ValueError(f"{name}={size:g} spans the whole pixel range, [0, 1]. Did you mean {size:g}/255?")
        parse_fraction(self.momentum, "momentum")
        check_count("steps", self.steps, minimum=int(type(self).steps != 0))
        for name in ("chunk_size", "copies"):
            check_count(name, getattr(self, name))
        if not isinstance(self.estimator, GradientEstimator | None):
            raise TypeError(f"estimator must be a GradientEstimator instance, got {self.estimator!r}.")
        step = self.build_step(Classifier(torch.nn.Identity()))  # Each part validates its own settings.
        if (copies := step.kernel.copies * step.estimator.kernel_calls) > MAX_COPIES:
            raise ValueError(f"copies per image and step must be at most {MAX_COPIES}, got {copies}.")

    def get_default_step_size(self) -> float:
        return float(self.eps) / self.steps

    def draw_start(self, context: AttackContext) -> Tensor:
        """Return the first iterate."""
        if self._resolve_loss().needs_random_start:
            return context.x.add(context.random.draw_normal(*context.x.shape), alpha=RANDOM_START_SIGMA)
        return context.x

    def _get_update_settings(self) -> tuple[float, float, float, Literal["linf", "l2"], bool]:
        step_size = self.get_default_step_size() if self.step_size is None else float(self.step_size)
        return float(self.eps), step_size, self.momentum, self.norm, self.targeted

    def _compose_transforms(self) -> Transform:
        return Compose(self.build_transforms(), [] if self.transform is None else self.transform)

    def _resolve_loss(self) -> Loss:
        return self.build_loss() if self.loss is None else parse_loss(self.loss)

    def _compose_backward(self) -> BackwardModifier:
        if self.backward is None:
            return self.build_backward()
        parts = self.backward if isinstance(self.backward, Sequence) else [self.backward]
        if not all(isinstance(part, BackwardModifier) for part in parts):
            raise TypeError(f"backward must be a BackwardModifier instance or a list of them, got {self.backward!r}.")
        return ComposedModifier((self.build_backward(), *parts))

    def build_step(self, model: Classifier, min_copies: int = 1) -> Step:
        """Return the step. Unless ``copies`` is set, the transform's copies are repeated to reach ``min_copies``."""
        transform, loss, backward = self._compose_transforms(), self._resolve_loss(), self._compose_backward()
        copies = self.copies or transform.copies * -(-min_copies // transform.copies)
        # A layer belongs to one member, so a loss on features has no meaning for the mean of logits.
        reads_features = type(loss).get_layer_names is not Loss.get_layer_names
        kernel = Kernel(
            list_members(model, reads_features or self.separates_members()), transform, loss, backward, copies
        )
        return Step(kernel, self.estimator or self.build_estimator(), *self._get_update_settings())

    @property
    def needs_partners(self) -> bool:
        """Whether the attack uses the call's ``partners``."""
        return self._compose_transforms().needs_partners or self._compose_backward().needs_partners

    @property
    def passes(self) -> int:
        """Forward and input-backward passes per image and ensemble member, including those that set up the loss."""
        copies = self.copies or self._compose_transforms().copies
        kernel_calls = (self.estimator or self.build_estimator()).kernel_calls
        return self.steps * copies * kernel_calls + self._resolve_loss().setup_passes

    def settings(self) -> dict[str, Any]:
        """Return the method and its arguments, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["transform"] = None if self.transform is None else " ".join(repr(self.transform).split())
        for name in ("loss", "estimator", "backward"):
            if (part := values.pop(name)) is not None:
                values[name] = part if isinstance(part, str) else describe_part(part)
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        return {"method": type(self).__name__, "passes": self.passes, **values}

    def __call__(
        self,
        model: Callable[[Tensor], Any],
        x: Tensor,
        y: Tensor | None = None,
        *,
        partners: Partners | None = None,
        generator: torch.Generator | RandomSource | None = None,
        classes: Tensor | None = None,
        progress: Callable[[int], object] | None = None,
        on_validity: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """Return adversarial pixels with the shape, dtype and device of ``x``.

        Args:
            model: Any callable from pixels to logits. It is run in eval mode and left as it was.
            x: Pixels in [0, 1], shaped (N, C, H, W).
            y: Labels, or targets; the model's clean predictions by default. An image whose label is -100 is returned
                unchanged, and is not a partner.
            partners: ``(images, labels)`` for the mixing transforms; the batch by default.
            generator: The source of all draws; by default it is seeded from the global state, which does not advance.
            classes: The images' classes, which partners must differ from, where those are not ``y``.
            progress: Called with the number of passes just done.
            on_validity: Receives a mask of the images whose gradient was finite and non-zero in at least half of the
                steps. Without it, any other image causes a warning.

        Returns:
            The examples, which lie in [0, 1] and within ``eps`` of ``x``.

        Raises:
            ValueError: If ``x`` is not a batch of pixels, a label is out of range, or an image has no partner.
            RuntimeError: If the model's output has no gradient with respect to its input.
        """
        with torch.inference_mode(False), torch.enable_grad():
            clean = to_pixels(x)
            if self.targeted and y is None:
                raise ValueError("A targeted attack needs the target classes: pass them as y.")
            selection: slice | Tensor = slice(None)
            labels, classes = (v if v is None else to_classes(v, len(x)).to(x.device) for v in (y, classes))
            if labels is not None and (labels == IGNORE_INDEX).any():
                if isinstance(generator, RandomSource):
                    raise ValueError(f"Labels of {IGNORE_INDEX} require a torch.Generator, got a RandomSource.")
                selection = labels != IGNORE_INDEX
                clean, labels, classes = (
                    clean[selection],
                    labels[selection],
                    None if classes is None else classes[selection],
                )
            if not isinstance(model, Classifier):
                is_function = callable(model) and not isinstance(model, torch.nn.Module)
                model = Classifier(Function(model, dtype=x.dtype) if is_function else model)
            is_valid = torch.zeros(len(x), dtype=torch.bool, device=x.device)
            result = x.detach().as_subclass(Tensor).clone()
            if len(clean):
                state = self._run(model, clean, labels, classes, partners, generator, progress)
                result[selection] = cast_within_budget(state.adversarial, result[selection])
                is_valid[selection] = 2 * state.valid_steps >= self.steps
            if on_validity:
                on_validity(is_valid)
            elif invalid_count := len(clean) - int(is_valid.sum()):
                warnings.warn(
                    f"{model.name}'s input gradient is zero or not finite for {invalid_count} of {len(clean)} images, "
                    "so they say nothing about robustness. Score it as a victim of examples made on a surrogate.",
                    stacklevel=2,
                )
            return result

    def _run(
        self,
        model: Classifier,
        x: Tensor,
        labels: Tensor | None,
        classes: Tensor | None,
        partners: Partners | None,
        generator: torch.Generator | RandomSource | None,
        progress: Callable[[int], object] | None,
    ) -> StepState:
        if generator is None:
            generator = torch.Generator().set_state(torch.get_rng_state())
        random = generator if isinstance(generator, RandomSource) else RandomSource(x, generator)
        with eval_mode(model), _isolate_defense_draws(model, random):
            model.prepare(x)
            members = list_members(model, self.separates_members())
            chunk_size = self.chunk_size or min(get_default_chunk_size(member.model, x) for member in members)
            pool = partner_images = None
            if labels is None:
                labels = compute_logits(model, x, chunk_size).argmax(1)
            if partners is not None and self._compose_backward().needs_partners:
                partner_images = match_partners(partners, x)[0]
            if self._compose_transforms().needs_partners:
                if classes is None:
                    classes = compute_logits(model, x, chunk_size).argmax(1) if self.targeted else labels
                pool = PartnerPool(x, classes, partners)
            context = AttackContext(
                model, x, labels, *self._get_update_settings(), chunk_size, random, pool, partner_images
            )
            needs_eot = any(is_randomized(defense, x[:1]) for defense in _list_defenses(model))
            step = self.build_step(model, MIN_EOT_COPIES if needs_eot else 1)
            state = run_steps(step, context, self.draw_start, self.steps, progress)
        if progress and step.kernel.loss.setup_passes:
            progress(step.kernel.loss.setup_passes * len(x))
        return state
