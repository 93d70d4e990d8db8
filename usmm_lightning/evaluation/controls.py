"""Control experiments on a sample of the scored images: random noise, and a white-box attack."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.attacks import FGSM, PGD, Attack, RandomNoise
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.budgets import Budget, group_by_budget
from usmm_lightning.evaluation.checks import beats_noise, has_informative_gradient, may_have_failed
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.sources import ExampleRequest, ExampleSource, create_random_source
from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

MAX_FOOLED_IMAGES, MAX_ROBUST_IMAGES = 8, 32  # for the white-box attack
STOPPING_P_VALUE = 0.001  # Low, since the test is repeated after every batch.
MIN_AMPLIFIED_IMAGES, MAX_AMPLIFIED_CHANGE = 8, 0.6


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
        self.counts.update(fooled_attacked=len(images), fooled_failures=self._count_white_box_failures(images))

    def _compare_amplified(self, images: ImageBatch, delta: Tensor, name: str) -> None:
        """Count the images that ``delta`` fools at a lower amplification than noise does, and the reverse."""
        noise, leads = self._perturb(RandomNoise, images), torch.zeros(len(images))
        while 0 < noise.abs().mean() <= MAX_AMPLIFIED_CHANGE:
            leads += self._find_correct(images, noise).float() - self._find_correct(images, delta).float()
            delta, noise = 2 * delta, 2 * noise
        self.counts.update({f"{name}_leads": int((leads > 0).sum()), f"{name}_trails": int((leads < 0).sum())})

    def attack_robust_images(self, images: ImageBatch) -> None:
        self.counts.update(robust_attacked=len(images), robust_failures=self._count_white_box_failures(images))
        self._compare_amplified(images, self._perturb(FGSM, images), "gradient")

    def amplify_examples(self, source: ExampleSource, request: ExampleRequest) -> None:
        self.counts.update(amplified_examples=len(request.images))
        self._compare_amplified(request.images, source.generate(request)[0] - request.pixels, "example")


def _run_controls(
    evaluator: Evaluator,
    batches: list[ImageBatch],
    table: PredictionTable,
    padding: Tensor,
    name: str,
    budget: Budget,
    sources: list[int],
) -> dict[str, Any]:
    """Each experiment runs only if the earlier ones left open whether the attacks worked."""
    transferred = [source for source in sources if not evaluator.is_white_box(source, name)]
    victim, column = evaluator.victims[name], list(evaluator.victims).index(name)
    outcomes = table.select_worst_case(transferred or sources, column, evaluator.get_settings())
    is_usable = outcomes.valid & (outcomes.clean == outcomes.labels) & (outcomes.labels >= 0)
    rows_by_id = {image_id: row for row, image_id in enumerate(table.image_ids.tolist())}
    controls = _Controls(victim, budget, evaluator.chunk_size, evaluator.seed, padding)
    counts, fooled, robust = controls.counts, list[ImageBatch](), list[ImageBatch]()
    fooled_limit = MAX_FOOLED_IMAGES if transferred else 0
    for batch in batches:
        rows = torch.tensor([rows_by_id[image_id] for image_id in batch.get_ids().tolist()])
        if (usable := is_usable[rows]).any():
            images = replace(batch, classes=outcomes.labels[rows])[usable].to(padding.device)
            is_robust = outcomes.robust[rows][usable]
            controls.compare_with_noise(images, is_robust)
            for kept, mask, limit in ((fooled, ~is_robust, fooled_limit), (robust, is_robust, MAX_ROBUST_IMAGES)):
                if len(selected := images[mask][: limit - sum(map(len, kept))]):
                    kept.append(selected)
            if beats_noise(counts, STOPPING_P_VALUE):
                break
    if not may_have_failed(counts):
        robust = []
    if (fooled or robust) and victim.has_gradient([*fooled, *robust][0].x):
        with suppress(RuntimeError):  # A victim may accept only the loader's batch size.
            for images in fooled:
                controls.attack_fooled_images(images)
            for images in robust:
                controls.attack_robust_images(images)
    if not has_informative_gradient(counts) and sum(map(len, robust)) >= MIN_AMPLIFIED_IMAGES:
        assert evaluator.last_request
        # The attack that fooled most images stands for all of them.
        attacks = [index for index in transferred or sources if evaluator.sources[index].info.kind != "noise"]
        best = max(
            attacks or transferred or sources, key=lambda index: table.select_cell(index, column).count().flipped
        )
        for images in robust:
            controls.amplify_examples(evaluator.sources[best], replace(evaluator.last_request, images=images))
    return dict(counts)


def run_controls(evaluator: Evaluator, table: PredictionTable, padding: Tensor) -> None:
    """Add each victim's counts to the evaluator's diagnostics. ``table`` holds this rank's predictions.

    Only each norm's largest budget is controlled, since its headline is the lowest.
    """
    if evaluator.control_images is None:
        return
    batches = evaluator.control_images.pop_batches(len(padding), is_final=True, keep_order=False)
    context = table.image_ids.tolist(), table.adversarial.sum().item(), evaluator.get_settings(), evaluator.seed
    for norm, groups in groupby(group_by_budget(evaluator.get_settings()).items(), lambda item: item[0].norm):
        budget, sources = next(groups)
        for name, victim in evaluator.victims.items():
            with seed_global_generators(derive_seed(evaluator.seed, "controls"), padding.device):
                counts = evaluator.store.get_or_compute(
                    (lambda victim=victim, norm=norm: victim.identity and (victim.identity, norm, context)),  # type: ignore[misc]
                    partial(_run_controls, evaluator, batches, table, padding, name, budget, sources),
                )
            evaluator.diagnostics.controls[name, norm] = Counter(counts)
