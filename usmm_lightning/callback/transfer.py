"""The surrogate x victim table in one call: the callback in a Trainer of its own, able to resume."""

import logging
import pickle
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from torch import Tensor
from torch.utils.data import DataLoader

from usmm_lightning.attacks import Attack
from usmm_lightning.callback.callback import USMMCallback
from usmm_lightning.evaluation.evaluator import Evaluator
from usmm_lightning.evaluation.registry import AUTO, Entries, Models, list_models
from usmm_lightning.evaluation.sources import ExampleSink, ObservedSource, QuantizedSource
from usmm_lightning.evaluation.store import ResultStore
from usmm_lightning.reporting import TransferReport
from usmm_lightning.surrogates.generation import AnyAttack, Attacks


class _TransferCallback(USMMCallback):
    store: ResultStore
    as_8_bit: bool
    on_examples: ExampleSink | None
    result_path: Path

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        warnings.filterwarnings("ignore", module=r"lightning\.")  # Here, so that it reaches spawned processes too.
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        super().setup(trainer, pl_module, stage)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handler lets the batch end and then exits with status 0; in the last batch it does nothing.
        # It is installed only on the main thread, the one thread that may restore the previous handler.
        if self._on_sigterm is not None and signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    @override
    def _create_evaluator(
        self, trainer: Trainer, attacks: dict[str, AnyAttack], surrogates: Entries, victims: Entries
    ) -> Evaluator:
        evaluator = super()._create_evaluator(trainer, attacks, surrogates, victims)
        sources = [QuantizedSource(source) if self.as_8_bit else source for source in evaluator.sources]
        sources = [ObservedSource(source, self.on_examples) if self.on_examples else source for source in sources]
        return replace(evaluator, sources=sources, store=self.store)

    @override
    def _publish(self, report: TransferReport, trainer: Trainer, key: str) -> None:
        # With is_distributed devices this runs in a child process, whose state does not come back.
        self.result_path.write_bytes(pickle.dumps(report))


class _EmptyModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The callback does the work; Lightning runs its hooks only if this exists."""


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Advice on configuring a Trainer is no use to a caller who never sees it."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric", "pytorch.utilities.rank_zero")]
    loggers.append(logging.getLogger("pytorch_lightning.utilities.rank_zero"))
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _is_batch(value: object) -> bool:
    return isinstance(value, Tensor | Mapping | list | tuple) or is_dataclass(value)


def _return_unchanged[T](batch: T) -> T:
    return batch


def transfer_report(
    loader: Iterable[Any],
    *,
    surrogates: Models,
    victims: Models | None = None,
    attack: Attacks | None = None,
    devices: int | list[int] = 1,
    accelerator: str = "auto",
    resume_dir: str | Path | None = None,
    as_8_bit: bool = False,
    on_examples: ExampleSink | None = None,
    progress: bool = True,
    max_images: int | None = None,
    **options: Any,
) -> TransferReport:
    """Generate examples once for each attack and surrogate, and score every victim.

    Args:
        loader: Batches of images, with or without labels.
        surrogates: Models to make examples on, or ``"auto"`` for a pool fitted to the classes.
        victims: Models to score; the surrogates by default.
        attack: As for ``USMMCallback``.
        devices: How many GPUs or CPU processes, or which GPUs. More than one are spawned, so a script needs the
            ``if __name__ == "__main__"`` guard.
        accelerator: Lightning's accelerator.
        resume_dir: A directory for finished work, which a later call with the same data and settings does not redo.
        as_8_bit: Round examples to what an image file can hold before scoring them. The images must be 8-bit too.
        on_examples: Called with (attack, surrogate, indices in the loader, pixels) for each newly made batch.
        progress: Whether to show progress bars on a terminal.
        max_images: The most images to score, spread evenly over the loader.
        options: ``surrogate_data``, ``eps``, ``mean``, ``std``, ``seed``, ``partners`` and the batch keys, as
            for ``USMMCallback``.
    """
    if victims is None and any(model == AUTO for _, model in list_models(surrogates)):
        raise ValueError("surrogates='auto' needs victims: the models to audit.")
    if (
        isinstance(loader, Sequence) and loader and _is_batch(loader[0])
    ):  # Lightning would take a list for several loaders.
        loader = DataLoader(loader, batch_size=None, collate_fn=_return_unchanged)  # type: ignore[arg-type]
    progress &= sys.stdout.isatty() or "ipykernel" in sys.modules  # Piped output gets no control codes.
    victims = surrogates if victims is None else victims
    callback = _TransferCallback(
        attack=attack,
        surrogates=surrogates,
        victims=victims,
        score_module=False,
        max_images=max_images,
        cache_mb=0,
        **options,
    )
    if resume_dir is not None and not all(isinstance(attack, Attack) for attack in callback.attacks.values()):
        raise ValueError(
            "resume_dir cannot tell whether an external attack's settings have changed. Run that attack without it."
        )
    callback.store = ResultStore(None if resume_dir is None else Path(resume_dir))
    callback.as_8_bit, callback.on_examples = as_8_bit, on_examples
    is_distributed = (devices if isinstance(devices, int) else len(devices)) != 1
    with TemporaryDirectory() as directory, suppress_lightning_messages():
        callback.result_path = Path(directory) / "report"
        Trainer(
            accelerator=accelerator,
            devices=devices,
            strategy="ddp_spawn" if is_distributed else "auto",
            callbacks=[*[TQDMProgressBar()] * progress, callback],  # The bar first, so that its clock sees the attack.
            enable_progress_bar=progress,
            logger=False,
            enable_checkpointing=False,
            default_root_dir=directory,
        ).validate(_EmptyModule(), loader, verbose=False)
        path = callback.result_path
        report: TransferReport | None = pickle.loads(path.read_bytes()) if path.exists() else None
    if report is None or not len(report.get_predictions()):
        cause = "an exhausted iterator" if isinstance(loader, Iterator) else "empty, or there are no victims"
        raise ValueError(f"Nothing was scored: the loader is {cause}. Pass a DataLoader or a list of batches.")
    return report
