"""Control experiments on a few of the scored images: random noise, and a white-box attack."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.attacks import FGSM, PGD, Attack, RandomNoise
from usmm_lightning.data.image_batch import ImageBatch
from usmm_lightning.evaluation.budgets import group_by_budget
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.predictions import PredictionTable
from usmm_lightning.evaluation.sources import create_random_source
from usmm_lightning.evaluation.victim import Victim
from usmm_lightning.utils.randomness import derive_seed, seed_global_generators

MAX_WHITE_BOX_IMAGES = 8


def _find_correct(attack: Attack, victim: Victim, images: ImageBatch, seed: int, padding: Tensor) -> Tensor:
    x = images.x.clamp(0, 1)
    random = create_random_source(x, images.get_ids(), seed)
    adversarial = attack(victim.model, x, images.classes, generator=random, on_validity=lambda _: None)
    return (victim.predict(adversarial, attack.chunk_size, padding) == images.classes).cpu()


def _run_victim_controls(
    evaluator: Evaluator, column: int, batches: list[ImageBatch], table: PredictionTable, padding: Tensor
) -> dict[str, Any]:
    victim, settings = list(evaluator.victims.values())[column], evaluator.get_settings()
    budget, sources = next(iter(group_by_budget(settings).items()))
    transferred = [source for source in sources if not evaluator.is_white_box(source, victim)]
    outcomes = table.select_worst_case(transferred or sources, column, settings)
    options: dict[str, Any] = {"eps": min(budget.eps, 0.999) if budget.norm == "linf" else budget.eps}
    options |= {"norm": budget.norm, "chunk_size": evaluator.chunk_size}
    rows_by_id, counts = {image_id: row for row, image_id in enumerate(table.image_ids.tolist())}, Counter[str]()
    for batch in batches:
        rows = torch.tensor([rows_by_id[image_id] for image_id in batch.get_ids().tolist()])
        usable = outcomes.valid[rows] & (outcomes.clean[rows] == outcomes.labels[rows]) & (outcomes.labels[rows] >= 0)
        if not usable.any():
            continue
        labels = outcomes.labels[rows].to(batch.x.device)
        images, robust = ImageBatch(batch.x, labels, True, ids=batch.ids)[usable], outcomes.robust[rows][usable]
        find_correct = partial(_find_correct, victim=victim, seed=evaluator.seed, padding=padding)
        correct = find_correct(RandomNoise(**options), images=images)
        counts.update(noise_images=len(images), noise_only=int((~correct & robust).sum()))
        counts.update(attack_only=int((correct & ~robust).sum()), robust_images=int(robust.sum()))
        if not transferred:
            continue
        images = images[~robust][: MAX_WHITE_BOX_IMAGES - counts["white_box_images"]]
        counts.update(white_box_images=len(images))
        with suppress(RuntimeError):  # The victim is not differentiable.
            for attack in (FGSM(**options), PGD(**options)):  # One pass settles most images.
                images = images[find_correct(attack, images=images)] if len(images) else images
        counts.update(white_box_failures=len(images))
    return dict(counts)


def run_controls(evaluator: Evaluator, table: PredictionTable, padding: Tensor) -> None:
    """Add each victim's counts to the evaluator's diagnostics. ``table`` holds this rank's predictions."""
    batch_size, device = len(padding), padding.device
    batches = [
        batch.to(device) for batch in evaluator.control_images.pop_batches(batch_size, is_final=True, keep_order=False)
    ]
    context = table.image_ids.tolist(), table.adversarial.sum().item(), evaluator.get_settings(), evaluator.seed
    for column, (name, victim) in enumerate(evaluator.victims.items()):
        with seed_global_generators(derive_seed(evaluator.seed, "controls"), device):
            counts = evaluator.store.get_or_compute(
                (lambda victim=victim: victim.identity and (victim.identity, context)),  # type: ignore[misc]
                partial(_run_victim_controls, evaluator, column, batches, table, padding),
            )
        evaluator.diagnostics.counts.update({(name, key): value for key, value in counts.items()})
