"""Metrics of adversarial training: accuracy by part of the batch, source shares and the attack's time share."""

import time
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.models import Classifier
from usmm_lightning.models.state import eval_mode, preserve_state
from usmm_lightning.training.mixed_batch import MixedBatch
from usmm_lightning.utils.labels import IGNORE_INDEX, to_classes
from usmm_lightning.utils.names import to_log_keys
from usmm_lightning.utils.randomness import seed_global_generators


class StepTimer:
    """Each step has four marks: the start and end of the attack, and of the user's step.

    On CUDA the marks are events, so only reading them synchronises.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[list[torch.cuda.Event | float]] = []

    def start_step(self) -> None:
        self._steps.append([])
        self.add_mark()

    def add_mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._steps[-1].append(event)
        else:
            self._steps[-1].append(time.perf_counter())

    def pop_attack_share(self) -> float:
        """Return the attack's share of the steps since the previous call."""
        steps, self._steps = self._steps, []
        steps = [marks for marks in steps if len(marks) == 4]  # The Tuner runs steps without the callback's hooks.
        attack_time, step_time = (sum(self._measure(marks[i], marks[i + 1]) for marks in steps) for i in (0, 2))
        return attack_time / max(attack_time + step_time, 1e-12)

    @staticmethod
    def _measure(start: Any, end: Any) -> float:
        if isinstance(start, float):
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end))


@dataclass
class TrainingMonitor:
    """``live`` is None if the module cannot be called outside its own step."""

    adapter: BatchAdapter
    live: Classifier | None
    timer: StepTimer
    _row_counts: Counter[str] = field(default_factory=Counter)
    _accuracies: dict[str, float] = field(default_factory=dict)

    def count_rows(self, source: str, row_count: int) -> None:
        self._row_counts[source] += row_count

    def pop_values(self, sources: Collection[str]) -> dict[str, float]:
        """Return the latest accuracies, and the shares of time and of attacked rows since the previous call."""
        counts, self._row_counts = self._row_counts, Counter()
        accuracies, self._accuracies = self._accuracies, {}
        keys = zip(to_log_keys(sources), sources, strict=True)
        shares = {f"{key}_share": counts[name] / max(counts.total(), 1) for key, name in keys}
        return accuracies | shares | {"attack_time_share": self.timer.pop_attack_share()}

    def score_batch(self, batch: MixedBatch) -> None:
        """Score the batch by one more forward pass, in eval mode, that leaves no trace in the module."""
        if self.live is None or batch.labels is None:
            return
        model, x = self.live, self.adapter.read_pixels(batch.adversarial)
        try:
            with torch.no_grad(), seed_global_generators(0, x.device), preserve_state(model), eval_mode(model):
                predictions: Tensor = model(x).argmax(1)
        except Exception as error:  # Training on frozen surrogates does not otherwise require a usable forward().
            self.live = None
            warnings.warn(
                f"Training accuracy is not logged, because calling the module on images failed: {error!r}. "
                "Pass forward=, or score_module=False.",
                stacklevel=2,
            )
            return
        labels = to_classes(batch.labels, len(x)).to(x.device)
        masks = {"clean_acc": ~batch.mask & (labels != IGNORE_INDEX), "adversarial_acc": batch.mask}
        is_correct = predictions == labels
        self._accuracies = {key: float(is_correct[mask].float().mean()) for key, mask in masks.items() if mask.any()}
