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

from usmm_lightning.attacks.runner import Attacks, create_runner, get_min_chunk_size
from usmm_lightning.callback import compat, validation
from usmm_lightning.callback.attack_options import build_evaluation_attacks, build_training_attacks, limit_to_one_pass
from usmm_lightning.callback.logging import get_logged_values, log_examples
from usmm_lightning.data.adapter import BatchAdapter
from usmm_lightning.data.batch_fields import BatchReader, Key
from usmm_lightning.data.partners import PartnerSampler
from usmm_lightning.evaluation.audit import Audit
from usmm_lightning.evaluation.cache import ExampleCache
from usmm_lightning.evaluation.models import RunModels
from usmm_lightning.evaluation.sources import Generation
from usmm_lightning.models import Classifier
from usmm_lightning.models.state import preserve_state
from usmm_lightning.reporting.builder import build_report
from usmm_lightning.reporting.report import TransferReport, get_writer
from usmm_lightning.surrogates.registry import AUTO, LIVE, ModelRegistry, Models, list_models
from usmm_lightning.surrogates.resolution import FittingContext
from usmm_lightning.surrogates.surrogate import LiveSurrogate, Surrogate
from usmm_lightning.training.mixed_batch import MixedBatch
from usmm_lightning.training.mixer import AdversarialBatchMixer, TrainingPosition
from usmm_lightning.training.monitor import StepTimer, TrainingMonitor
from usmm_lightning.utils.modules import ModuleCall
from usmm_lightning.utils.pixels import check_count, parse_channel_statistics, parse_fraction

SANITY_IMAGES = 2

# A pytorch_lightning.Trainer checks for its own base class, whose hooks have its own types.
_StandaloneCallback: Any = pytorch_lightning.Callback


def _get_training_keys(surrogate: Surrogate) -> set[str]:
    return {LIVE} if surrogate.is_live else set(surrogate.fingerprints)


def _get_stage(trainer: Trainer) -> str:
    return "sanity" if trainer.sanity_checking else "test" if trainer.testing else "val"


def _get_precision_context(precision: Any) -> Any:
    # Input gradients underflow under fp16 autocast, so the search runs without it.
    is_fp16_search = torch.is_grad_enabled() and precision.precision == "16-mixed"
    return nullcontext() if is_fp16_search else precision.forward_context()


@contextmanager
def _preserve_training_state(trainer: Trainer) -> Iterator[None]:
    state = preserve_state(trainer.lightning_module) if trainer.state.fn == "fit" else nullcontext()
    with torch.inference_mode(False), state:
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

    Raises:
        ValueError: If an argument is out of range, or if ``eps`` differs from an attack's own budget.
        TypeError: If an entry of ``attack`` is not callable.

    Examples:
        >>> from lightning import Trainer
        >>> from usmm_lightning import USMMCallback
        >>> callback = USMMCallback(surrogates="auto", eps="8/255")
        >>> trainer = Trainer(callbacks=[callback], logger=False)  # Then trainer.validate(module, loader).
        >>> list(callback.attacks)
        ['usmm', 'strongtransfer', 'mifgsm']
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
        self._audit: Audit | None = None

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
        call = ModuleCall(pl_module, self.forward, partial(_get_precision_context, trainer.precision_plugin))
        live = Classifier(call, self.mean, self.std, name=LIVE, source=type(pl_module).__name__)
        device, bar = trainer.strategy.root_device, trainer.progress_bar_callback
        options = {"seed": self.seed, "device": device, "progress": getattr(bar, "is_enabled", False)}
        fitting = FittingContext(
            self.surrogate_data, partial(compat.get_fitting_loader, trainer), self._adapter, options
        )
        self._models = models = RunModels(self._registry, device, fitting, LiveSurrogate(live))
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
                {name: create_runner(attack) for name, attack in self.train_attacks.items()},
                partial(models.get_surrogates, "training"),
                self.train_fraction,
                self.warmup_epochs,
                self.warmup,
                self.seed,
                partial(compat.get_loader_set, trainer, self._adapter, self.seed),
                PartnerSampler.from_pool(self.partners),
                self._record_use,
                bar,
            )
        if models.uses_live:
            validation.check_live(trainer, pl_module, self.forward)
        if self._mixer:
            has_forward = self.forward is not None or validation.has_image_forward(pl_module)
            scored = live if self.score_module and has_forward and not validation.is_sharded(trainer) else None
            self._monitor = TrainingMonitor(self._adapter, scored, StepTimer(device))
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
        mixed_batch, self.adversarial_batch = self.adversarial_batch, None
        if mixed_batch and self._mixer and self._monitor:
            self._monitor.timer.add_mark()
            if compat.is_logging_batch(trainer, batch_idx):
                values = self._monitor.pop_values(self._mixer.surrogates)
                for key, value in values.items():
                    pl_module.log(f"train_{self.name}_{key}", value, batch_size=len(mixed_batch.mask))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._mixer:
            self._mixer.end_epoch()

    @override
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._models or not self._models.victims:
            return
        attacks, max_images, bar = self.attacks, self.max_images, trainer.progress_bar_callback
        if trainer.sanity_checking:
            attacks, max_images = {name: limit_to_one_pass(attack) for name, attack in attacks.items()}, SANITY_IMAGES
        self._audit = Audit(
            compat.get_loader_set(trainer, self._adapter, self.seed),
            self._models,
            Generation(attacks, self.eps, self.seed, bar, self.cache, _get_stage(trainer)).create_sources,
            self.partners,
            max_images,
            get_min_chunk_size(attacks),
            runs_controls=not trainer.sanity_checking,
        )

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Models run only here: weight averaging has swapped its weights in, and the user's step has cached nothing.
        if self._audit:
            if not batch_idx and not dataloader_idx:
                compat.synchronize_buffers(trainer)
            with _preserve_training_state(trainer):
                self._audit.add_batch(batch, dataloader_idx)
                if compat.is_last_evaluation_batch(trainer, batch_idx, dataloader_idx):
                    self._audit.flush()

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        audit, self._audit = self._audit, None
        if audit is None or trainer.sanity_checking:
            return
        with _preserve_training_state(trainer):
            evaluator, tables = audit.finish(partial(compat.gather_objects, trainer.strategy, audit.loaders.shard))
            seen = {name for name, item in audit.surrogates.items() if self._trained_on & _get_training_keys(item)}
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
        if LIVE in evaluator.find_victims_at_chance(self.report.get_predictions()):
            warnings.warn(
                "The module is at chance on clean images. If it is trained and its step preprocesses batches before "
                "calling it, repeat that in USMMCallback(forward=...); otherwise check the labels.",
                stacklevel=2,
            )
        if trainer.is_global_zero:
            if not self.report.is_conclusive:
                failures = (check.message for check in self.report.failed_checks if check.is_critical)
                warnings.warn(f"{prefix}_robust_acc is inconclusive. {' '.join(failures)}", stacklevel=2)
            log_examples(trainer.loggers, f"{prefix}_examples", self.report.examples, compat.get_logging_step(trainer))
            if self.report_path is not None:
                self.report.save(self.report_path)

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

    def _record_use(self, name: str, surrogate: Surrogate, row_count: int) -> None:
        self._trained_on.update(_get_training_keys(surrogate))
        if self._monitor:
            self._monitor.count_rows(name, row_count)

    def _release(self) -> None:
        """Undo everything that ties the callback to a Trainer."""
        if self._wrapper:
            self._wrapper.remove()
        if self._models:
            self._models.release()
        self._wrapper = self._models = self._mixer = self._monitor = self._audit = self.adversarial_batch = None
