"""The Lightning callback."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, override

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from usmm_lightning.callback import compat, validation
from usmm_lightning.callback.attack_options import build_evaluation_attacks, build_training_attacks, limit_to_one_pass
from usmm_lightning.callback.epoch import EvaluationEpoch
from usmm_lightning.callback.loaders import TrainerLoaders
from usmm_lightning.callback.logging import get_logged_values, log_examples
from usmm_lightning.callback.models import RunModels
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader, Key
from usmm_lightning.data.partners import PartnerSampler
from usmm_lightning.evaluation.cache import ExampleCache
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.model_entry import LIVE, LiveEntry, ModelEntry
from usmm_lightning.evaluation.registry import AUTO, Entries, ModelRegistry, Models, list_models
from usmm_lightning.evaluation.sources import CachedSource, ExampleSource, GeneratedSource
from usmm_lightning.models.state import preserve_state
from usmm_lightning.reporting.builder import build_report
from usmm_lightning.reporting.report import TransferReport, get_writer
from usmm_lightning.surrogates.generation import AnyAttack, Attacks, get_min_chunk_size
from usmm_lightning.training.mixed_batch import MixedBatch
from usmm_lightning.training.mixer import AdversarialBatchMixer, TrainingPosition
from usmm_lightning.training.monitor import StepTimer, TrainingMonitor
from usmm_lightning.utils.pixels import check_count, parse_channel_statistics, parse_fraction
from usmm_lightning.utils.randomness import seed_global_generators

SANITY_IMAGES = 2

# A pytorch_lightning.Trainer checks for its own base class, whose hooks have its own types.
_StandaloneCallback: Any = pytorch_lightning.Callback


def _get_training_keys(entry: ModelEntry) -> set[str]:
    return {LIVE} if entry.live else set(entry.fingerprints)


def _get_stage(trainer: Trainer) -> str:
    return "sanity" if trainer.sanity_checking else "test" if trainer.testing else "val"


@contextmanager
def _isolate_evaluation(trainer: Trainer, seed: int) -> Iterator[None]:
    """Allow gradients, and leave the random state and, during training, the module's state as they were."""
    state = preserve_state(trainer.lightning_module) if trainer.state.fn == "fit" else nullcontext()
    with torch.inference_mode(False), seed_global_generators(seed, trainer.strategy.root_device), state:
        yield


class USMMCallback(lightning.pytorch.Callback, _StandaloneCallback):  # type: ignore[misc]
    """Measures robustness to transferred adversarial examples, and trains on them if asked.

    Args:
        attack: For validation and test: a name, an attack, any ``(model, x, y)`` callable, or a list or dict of those.
            By default US-MM, ``StrongTransfer`` and MI-FGSM.
        eps: The budget of the default attacks and of those given by name.
        surrogates: Names, modules or ``Classifier``s to make examples on; they are frozen for you. ``"auto"``
            fits a pool to your classes. ``"live"``, the default, is the LightningModule itself.
        surrogate_data: A loader to fit surrogates on; by default the training loader, or else the evaluation loader.
        victims: Models scored beside the LightningModule.
        train_fraction: The share of each training batch made adversarial. At 0, training is untouched.
        train_attack: Attacks for training, rotated with the surrogates. By default 2 passes of US-MM, MI-FGSM and
            ``StrongTransfer`` in turn, with ``attack``'s budget; on ``"auto"`` alone, 1 pass of ``StrongTransfer``
            or FGSM.
        train_surrogates: Surrogates for training, so that validation can use unseen ones. By default ``surrogates``.
            ``"auto"`` fits a pool that shares no weights with the evaluation pool.
        warmup_epochs: Epochs over which training's attack grows linearly to full strength.
        warmup: What grows: the perturbation, or the share of the batch.
        mean: The mean that batches are already normalised with.
        std: The standard deviation that batches are already normalised with.
        image_key: Where a batch holds its images: a key, an index, or a list of those for nested batches.
        label_key: Where it holds its labels.
        target_key: Where it holds the classes that targeted attacks aim for. By default, the label's next class.
        forward: How to get logits if ``module(x)`` does not: a method's name, or a ``(module, x)`` function.
        score_module: Whether the LightningModule is a victim.
        partners: ``(pixels, labels)`` for mixing attacks. By default a sample of the data.
        max_images: The most images scored per loader and epoch, the same ones each time. None scores all.
        cache_mb: Memory for keeping frozen surrogates' examples between epochs.
        report_path: A file that each evaluation's report is saved to.
        name: The prefix of the logged keys and of the state key.
        seed: The source of all the callback's randomness.

    Attributes:
        report: The latest evaluation, pooled over its loaders.
        reports: The latest evaluation of each loader.
        adversarial_batch: During ``training_step``, the batch's ``clean`` and ``adversarial`` images, its ``labels``,
            and the ``mask`` of attacked rows. Otherwise None.
    """

    def __init__(
        self,
        *,
        attack: Attacks | None = None,
        eps: float | str | None = None,
        surrogates: Models | None = None,
        surrogate_data: Any = None,
        victims: Models | None = None,
        train_fraction: float = 0.0,
        train_attack: Attacks | None = None,
        train_surrogates: Models | None = None,
        warmup_epochs: float = 0.0,
        warmup: Literal["eps", "fraction"] = "eps",
        mean: float | list[float] | tuple[float, ...] | None = None,
        std: float | list[float] | tuple[float, ...] | None = None,
        image_key: Key | None = None,
        label_key: Key | None = None,
        target_key: Key | None = None,
        forward: str | Callable[..., Any] | None = None,
        score_module: bool = True,
        partners: tuple[Tensor, Tensor] | None = None,
        max_images: int | None = 1000,
        cache_mb: float = 1024,
        report_path: str | Path | None = None,
        name: str = "usmm",
        seed: int = 0,
    ) -> None:
        if not 0 <= train_fraction <= 1:
            raise ValueError(f"train_fraction must lie in [0, 1], got {train_fraction}.")
        if not train_fraction and (train_attack is not None or train_surrogates is not None):
            warnings.warn("train_fraction is 0, so train_attack and train_surrogates have no effect.", stacklevel=2)
        if warmup not in ("eps", "fraction"):
            raise ValueError(f"warmup must be 'eps' or 'fraction', got {warmup!r}.")
        check_count("max_images", max_images)
        if report_path is not None:
            get_writer(report_path)
        self.eps = None if eps is None else parse_fraction(eps, "eps")
        self.attacks = build_evaluation_attacks(attack, self.eps)
        first_attack = next(iter(self.attacks.values()))
        self.train_attack, self.surrogate_data = train_attack, surrogate_data
        self.surrogates, self.victims = LIVE if surrogates is None else surrogates, victims
        self.train_surrogates = self.surrogates if train_surrogates is None else train_surrogates
        is_auto_pool = [model for _, model in list_models(self.train_surrogates)] == [AUTO]
        self.train_attacks = build_training_attacks(
            train_attack, first_attack, self.eps, bool(train_fraction), is_auto_pool
        )
        self.train_fraction, self.warmup = train_fraction, warmup
        self.warmup_epochs = parse_fraction(warmup_epochs, "warmup_epochs")
        self.mean, self.std = parse_channel_statistics(mean, std)
        self.forward, self.score_module, self.partners = forward, score_module, partners
        self.max_images, self.report_path, self.name, self.seed = max_images, report_path, name, seed
        self.cache = ExampleCache(cache_mb)
        self.report: TransferReport | None = None
        self.reports: list[TransferReport] = []
        self.adversarial_batch: MixedBatch | None = None
        self._adapter = BatchAdapter(BatchReader(image_key, label_key, target_key), self.mean, self.std)
        self._registry = ModelRegistry(self.mean, self.std)
        self._trained_on: set[str] = set()
        self._models: RunModels | None = None
        self._wrapper: compat.StepWrapper | None = None
        self._mixer: AdversarialBatchMixer | None = None
        self._monitor: TrainingMonitor | None = None
        self._epoch: EvaluationEpoch | None = None

    @property
    @override
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'name': self.name}!r}"

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"trained_on": sorted(self._trained_on)} if self._trained_on else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained_on = set(state_dict.get("trained_on", []))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        if stage == "predict":
            return
        live = LiveEntry(pl_module, self.forward, trainer.precision_plugin, self.mean, self.std)
        self._models = models = RunModels(trainer, self._registry, live, self._adapter, self.surrogate_data, self.seed)
        step = "test_step" if stage == "test" else "validation_step"
        has_step = validation.defines_method(pl_module, step)
        if stage == "fit" and not self.train_fraction and not has_step:
            warnings.warn(
                f"{type(pl_module).__name__} has no {step}, so USMMCallback will measure nothing.", stacklevel=2
            )
        if (
            has_step
            and (stage != "fit" or trainer.limit_val_batches)
            and (self.score_module or self.victims is not None)
        ):
            validation.check_step(pl_module, step)
            models.add_surrogates("evaluation", self.surrogates)
            models.add_victims(self.victims, self.score_module)
        if stage == "fit" and self.train_fraction:
            validation.check_step(pl_module, "training_step")
            models.add_surrogates("training", self.train_surrogates)
            self._mixer = AdversarialBatchMixer(
                self._adapter,
                self.train_attacks,
                partial(models.get_surrogates, "training"),
                self.train_fraction,
                self.warmup_epochs,
                self.warmup,
                self.seed,
                TrainerLoaders(trainer, self._adapter, self.seed).sample_data,
                PartnerSampler.from_pool(self.partners),
                self._record_use,
                trainer.progress_bar_callback,
            )
        if models.uses_live:
            validation.check_live(trainer, pl_module, self.forward)
        if self._mixer:
            has_forward = self.forward is not None or validation.has_image_forward(pl_module)
            scored = live if self.score_module and has_forward and not validation.is_sharded(trainer) else None
            self._monitor = TrainingMonitor(self._adapter, scored, StepTimer(trainer.strategy.root_device))
            self._wrapper = compat.StepWrapper(trainer, partial(self._mix_batch, trainer))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._models:
            self._models.freeze()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        views, self.adversarial_batch = self.adversarial_batch, None
        if views and self._mixer and self._monitor:
            self._monitor.timer.add_mark()
            if compat.is_logging_batch(trainer, batch_idx):
                values = self._monitor.pop_values(self._mixer.surrogates)
                for key, value in values.items():
                    pl_module.log(f"train_{self.name}_{key}", value, batch_size=len(views.mask))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._mixer:
            self._mixer.end_epoch()

    @override
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._models or not self._models.victims:
            return
        attacks, limit = self.attacks, self.max_images
        if trainer.sanity_checking:
            attacks, limit = {name: limit_to_one_pass(attack) for name, attack in attacks.items()}, SANITY_IMAGES
        loaders, create_evaluator = (
            TrainerLoaders(trainer, self._adapter, self.seed),
            partial(self._create_evaluator, trainer),
        )
        with torch.inference_mode(False):
            partners = PartnerSampler.from_pool(self.partners)
        self._epoch = EvaluationEpoch(loaders, self._models, attacks, create_evaluator, partners, limit)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Models run only here: weight averaging has swapped its weights in, and the user's step has cached nothing.
        if self._epoch:
            if not batch_idx and not dataloader_idx:
                compat.synchronize_buffers(trainer)
            with _isolate_evaluation(trainer, self.seed):
                self._epoch.add_batch(batch, dataloader_idx)
                if compat.is_last_evaluation_batch(trainer, batch_idx, dataloader_idx):
                    self._epoch.finish()

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is None or trainer.sanity_checking:
            return
        with _isolate_evaluation(trainer, self.seed):
            epoch.finish()  # in case a loader ended before its stated length
            tables, evaluator = epoch.gather_tables(), epoch.get_evaluator()
            seen = {name for name, entry in epoch.surrogates.items() if self._trained_on & _get_training_keys(entry)}
            self.report = build_report(evaluator, evaluator.concatenate(tables), self.seed, seen)
            self.reports = (
                [build_report(evaluator, t, self.seed, seen) for t in tables] if len(tables) > 1 else [self.report]
            )
        self.cache.drop_unused(_get_stage(trainer))
        prefix = f"{_get_stage(trainer)}_{self.name}"
        values = get_logged_values(prefix, self.report)
        for index, report in enumerate(self.reports if len(tables) > 1 else []):
            values |= {
                f"{key}/dataloader_idx_{index}": value for key, value in get_logged_values(prefix, report).items()
            }
        for key, value in values.items():
            is_headline, is_distributed = key == f"{prefix}_robust_acc", trainer.world_size > 1
            pl_module.log(key, value, prog_bar=is_headline, add_dataloader_idx=False, sync_dist=is_distributed)
        if any(note.startswith(f"{LIVE} is at chance") for note in self.report.notes):
            warnings.warn(
                "The module is at chance on clean images. If it is trained and its step preprocesses batches before "
                "calling it, repeat that in USMMCallback(forward=...); otherwise check the labels.",
                stacklevel=2,
            )
        if trainer.is_global_zero:
            self._publish(self.report, trainer, f"{prefix}_examples")

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def _mix_batch(self, trainer: Trainer, batch: Any) -> Any:
        assert self._mixer
        assert self._monitor
        rank, index = compat.get_shard(trainer).rank, compat.get_training_batch_index(trainer)
        position = TrainingPosition(rank, trainer.current_epoch, index, trainer.num_training_batches)
        self._monitor.timer.start_step()
        batch, self.adversarial_batch = self._mixer.mix(batch, position, trainer.strategy.root_device)
        self._monitor.timer.add_mark()
        if compat.is_logging_batch(trainer, index):
            self._monitor.score_batch(self.adversarial_batch)
        self._monitor.timer.add_mark()
        return batch

    def _record_use(self, name: str, surrogate: ModelEntry, row_count: int) -> None:
        self._trained_on.update(_get_training_keys(surrogate))
        if self._monitor:
            self._monitor.count_rows(name, row_count)

    def _create_evaluator(
        self, trainer: Trainer, attacks: dict[str, AnyAttack], surrogates: Entries, victims: Entries
    ) -> Evaluator:
        sources: list[ExampleSource] = []
        for surrogate_name, surrogate in surrogates.items():
            for name, attack in attacks.items():
                bar = trainer.progress_bar_callback
                source = GeneratedSource((name, surrogate_name), attack, surrogate, self.eps, self.seed, bar)
                sources.append(CachedSource(source, self.cache, _get_stage(trainer)))
        return Evaluator(sources, victims, get_min_chunk_size(attacks), self.seed)

    def _publish(self, report: TransferReport, trainer: Trainer, key: str) -> None:
        log_examples(trainer.loggers, key, report.examples, compat.get_logging_step(trainer))
        if self.report_path is not None:
            report.save(self.report_path)

    def _release(self) -> None:
        """Undo everything that ties the callback to a Trainer."""
        if self._wrapper:
            self._wrapper.remove()
        if self._models:
            self._models.release()
        self._wrapper = self._models = self._mixer = self._monitor = self._epoch = self.adversarial_batch = None
