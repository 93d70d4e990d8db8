"""Control experiments on a sample of the scored images: random noise, and a white-box attack."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.attacks import FGSM, PGD, Attack, RandomNoise
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.budgets import Budget, group_by_budget
from usmm_lightning.evaluation.checks import beats_noise, is_saturated
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.sources import create_random_source
from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

MAX_FOOLED_IMAGES, MAX_ROBUST_IMAGES = 8, 32  # for the white-box attack
STOPPING_P_VALUE = 0.001  # Low, since the test is repeated after every batch.
MAX_AMPLIFIED_CHANGE = 0.5


@dataclass
class _Controls:
    """One victim's controls. ``padding`` fills a short batch."""

    victim: Victim
    budget: Budget
    chunk_size: int | None
    seed: int
    padding: Tensor
    counts: Counter[str] = field(default_factory=Counter)

    def _perturb(self, kind: type[Attack], images: ImageBatch) -> Tensor:
        eps = min(self.budget.eps, 0.999) if self.budget.norm == "linf" else self.budget.eps
        options: dict[str, Any] = {"eps": eps, "norm": self.budget.norm, "chunk_size": self.chunk_size}
        x = images.x.clamp(0, 1)
        random = create_random_source(x, images.get_ids(), self.seed)
        return kind(**options)(self.victim.model, x, images.classes, generator=random, on_validity=lambda _: None) - x

    def _find_correct(self, images: ImageBatch, delta: Tensor) -> Tensor:
        pixels = images.x.clamp(0, 1)
        x = (pixels + delta).clamp_(0, 1) + (images.x - pixels)
        return (self.victim.predict(x, self.chunk_size, self.padding) == images.classes).cpu()

    def _count_white_box_failures(self, images: ImageBatch) -> int:
        for kind in (FGSM, PGD):  # One pass settles most images.
            if len(images):
                images = images[self._find_correct(images, self._perturb(kind, images))]
        return len(images)

    def compare_with_noise(self, images: ImageBatch, robust: Tensor) -> None:
        correct = self._find_correct(images, self._perturb(RandomNoise, images))
        self.counts.update(noise_images=len(images), robust_images=int(robust.sum()))
        self.counts.update(noise_only=int((~correct & robust).sum()), attack_only=int((correct & ~robust).sum()))

    def attack_fooled_images(self, images: ImageBatch) -> None:
        if len(images := images[: MAX_FOOLED_IMAGES - self.counts["fooled_attacked"]]):
            self.counts.update(fooled_attacked=len(images), fooled_failures=self._count_white_box_failures(images))

    def attack_robust_images(self, images: ImageBatch) -> None:
        """A failure shows robustness only if the gradient is informative: if, amplified, it beats as much noise."""
        if not len(images := images[: MAX_ROBUST_IMAGES - self.counts["robust_attacked"]]):
            return
        self.counts.update(robust_attacked=len(images), robust_failures=self._count_white_box_failures(images))
        gradient, noise = self._perturb(FGSM, images), self._perturb(RandomNoise, images)
        leads = torch.zeros(len(images))
        while 0 < noise.abs().mean() <= MAX_AMPLIFIED_CHANGE:
            leads += self._find_correct(images, noise).float() - self._find_correct(images, gradient).float()
            gradient, noise = 2 * gradient, 2 * noise
        self.counts.update(gradient_leads=int((leads > 0).sum()), noise_leads=int((leads < 0).sum()))


def _run_victim_controls(
    evaluator: Evaluator, column: int, batches: list[ImageBatch], table: PredictionTable, padding: Tensor
) -> dict[str, Any]:
    (name, victim), settings = list(evaluator.victims.items())[column], evaluator.get_settings()
    budget, sources = next(iter(group_by_budget(settings).items()))
    transferred = [source for source in sources if not evaluator.is_white_box(source, name)]
    outcomes = table.select_worst_case(transferred or sources, column, settings)
    is_usable = outcomes.valid & (outcomes.clean == outcomes.labels) & (outcomes.labels >= 0)
    rows_by_id = {image_id: row for row, image_id in enumerate(table.image_ids.tolist())}
    controls, parts = _Controls(victim, budget, evaluator.chunk_size, evaluator.seed, padding), []
    for batch in batches:
        rows = torch.tensor([rows_by_id[image_id] for image_id in batch.get_ids().tolist()])
        if (usable := is_usable[rows]).any():
            images = ImageBatch(batch.x, outcomes.labels[rows], True, ids=batch.ids)[usable].to(padding.device)
            parts.append((images, outcomes.robust[rows][usable]))
            controls.compare_with_noise(*parts[-1])
            if beats_noise(controls.counts, STOPPING_P_VALUE):
                break
    is_undecided = not beats_noise(controls.counts) and not is_saturated(controls.counts)
    if not parts or not (transferred or is_undecided) or not victim.has_gradient(parts[0][0].x):
        return dict(controls.counts)
    with suppress(RuntimeError):  # A victim may accept only the loader's batch size.
        for images, robust in parts:
            if transferred:
                controls.attack_fooled_images(images[~robust])
            if is_undecided:
                controls.attack_robust_images(images[robust])
    return dict(controls.counts)


def run_controls(evaluator: Evaluator, table: PredictionTable, padding: Tensor) -> None:
    """Add each victim's counts to the evaluator's diagnostics. ``table`` holds this rank's predictions."""
    if evaluator.control_images is None:
        return
    batches = evaluator.control_images.pop_batches(len(padding), is_final=True, keep_order=False)
    context = table.image_ids.tolist(), table.adversarial.sum().item(), evaluator.get_settings(), evaluator.seed
    for column, (name, victim) in enumerate(evaluator.victims.items()):
        with seed_global_generators(derive_seed(evaluator.seed, "controls"), padding.device):
            counts = evaluator.store.get_or_compute(
                (lambda victim=victim: victim.identity and ("controls", victim.identity, context)),  # type: ignore[misc]
                partial(_run_victim_controls, evaluator, column, batches, table, padding),
            )
        evaluator.diagnostics.controls[name] = Counter(counts)
