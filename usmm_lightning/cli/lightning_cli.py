"""``usmm fit``, ``validate`` and ``test``: LightningCLI over the stock module and data, with the callback added."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jsonargparse  # noqa: F401 (names the missing extra, where Lightning would fail later)
import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from usmm_lightning.callback import USMMCallback
from usmm_lightning.callback.attack_options import build_pgd_attacks
from usmm_lightning.cli.arguments import AUTO
from usmm_lightning.cli.models import probe_classifier
from usmm_lightning.loading.checkpoints import read_checkpoint
from usmm_lightning.loading.fit_checkpoint import get_training_size
from usmm_lightning.loading.specification import split_spec
from usmm_lightning.loading.timm_networks import get_size_arguments
from usmm_lightning.models.loaded_model import load_spec
from usmm_lightning.surrogates.registry import LIVE
from usmm_lightning.training.image_data import DEFAULT_SIZE, ImageData
from usmm_lightning.training.timm_module import PAIRED_LOSSES, TimmClassifier


def _load_models(models: Any, load: Callable[[str], Any]) -> Any:
    if isinstance(models, dict):
        return {name: _load_models(model, load) for name, model in models.items()}
    if isinstance(models, list | tuple):
        return [_load_models(model, load) for model in models]
    return load(models) if isinstance(models, str) and models not in (LIVE, AUTO) else models


def _read_training_side(path: Path) -> int:
    if (size := get_training_size(read_checkpoint(path), path)) is None:
        raise ValueError(
            f"{path} does not record its image size, and its run's config.yaml is not beside it. "
            "Pass the --data.size that it was trained with."
        )
    return size[0]


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(USMMCallback, "usmm")

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        self._requested_size = config.data.size and (config.data.size, config.data.size)
        if config.data.size is None:
            has_checkpoint = config.ckpt_path and Path(config.ckpt_path).is_file()
            config.data.size = _read_training_side(Path(config.ckpt_path)) if has_checkpoint else DEFAULT_SIZE
        # A network with a fixed input size is built for the data's.
        if config.model.size is None and get_size_arguments(config.model.name, (config.data.size,) * 2):
            config.model.size = config.data.size
        if self.subcommand == "fit" and config.model.num_classes is None:
            config.model.num_classes = ImageData(config.data.root, config.data.dataset).num_classes
        if self.subcommand == "fit" and config.model.loss in PAIRED_LOSSES:
            config.usmm.train_fraction = config.usmm.train_fraction or 1.0
            config.usmm.train_surrogates = config.usmm.train_surrogates or LIVE

    def _get_usmm_callbacks(self) -> list[USMMCallback]:
        return [c for c in self.trainer.callbacks if isinstance(c, USMMCallback)]  # type: ignore[attr-defined]

    def before_validate(self) -> None:
        """Models are named as for the other commands, so checkpoints can be surrogates."""
        if (progress_bar := self.trainer.progress_bar_callback) and not sys.stdout.isatty():
            progress_bar.disable()

        @cache
        def load(spec: str) -> Any:
            model = load_spec(
                spec, self._requested_size if split_spec(spec)[1] else None, allows_headless=True
            ).classifier
            with torch.random.fork_rng(devices=[]):  # A randomised model must not advance the training's seed.
                probe_classifier(model, (self.config[self.subcommand].data.size,) * 2)
            return model

        for callback in self._get_usmm_callbacks():
            for role in ("surrogates", "train_surrogates", "victims"):
                setattr(callback, role, _load_models(getattr(callback, role), load))

    before_test = before_validate

    def before_fit(self) -> None:
        self.before_validate()
        loss = self.config["fit"].model.loss
        for callback in self._get_usmm_callbacks():
            if loss in PAIRED_LOSSES and callback.train_attack is None:
                callback.train_attacks = build_pgd_attacks(callback.train_attacks, "kl" if loss == "trades" else None)

    def after_validate(self) -> None:
        for callback in self._get_usmm_callbacks():
            if callback.report and self.trainer.is_global_zero:
                print(callback.report)

    after_fit = after_test = after_validate


def run(argv: list[str]) -> None:
    # Lightning warns when it is given arguments and the process has some too; DDP's relaunch needs the latter.
    _CLI(TimmClassifier, ImageData, seed_everything_default=0, args=None if argv == sys.argv[1:] else argv)
