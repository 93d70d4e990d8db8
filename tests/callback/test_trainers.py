"""The callback beside the rest of Lightning."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import (
    EPS,
    MEAN,
    QUICK_ATTACK,
    STD,
    Module,
    ModuleSteps,
    RecordingAttack,
    create_data_loader,
    create_images,
    create_learnable_images,
    create_network,
    create_trainer,
    normalise,
    run_validation,
    train_network,
)
from usmm_lightning import DIM, USMM, USMMCallback
from usmm_lightning.utils import progress


def create_training_callback(**options):
    return USMMCallback(**{"attack": QUICK_ATTACK, "train_fraction": 0.5} | options)


def count_attacked_rows(module, x):
    return int((torch.cat([batch[0] for batch in module.seen]).cpu() != x).flatten(1).any(1).sum())


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("precision", ["64-true", "32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"])
def test_every_precision(precision, normalised, device):
    (x, y), eps = create_learnable_images(16), 24 / 255
    x, statistics = (normalise(x), {"mean": MEAN, "std": STD}) if normalised else (x, {})
    module = Module(train_network())
    callback = create_training_callback(
        attack=USMM(eps=eps, steps=3, copies=2),
        surrogates=["live", create_network(1)],
        victims=[create_network(2)],
        **statistics,
    )
    run = create_trainer(callback, precision=precision, accelerator=device.type)
    run.fit(module, create_data_loader(x, y), create_data_loader(x, y))
    seen = torch.cat([batch[0] for batch in module.seen]).cpu()
    change = (seen.double() - x.to(seen.dtype).double()) * torch.tensor(statistics.get("std", [1])).view(-1, 1, 1)
    assert 0.9 * eps < change.abs().max() <= eps + 1e-6
    assert not torch.equal(module.model[0].weight.cpu(), train_network()[0].weight.to(seen.dtype))
    assert run.validate(module, create_data_loader(x, y), verbose=False)[0]["val_usmm_n"] == 16
    assert callback.report.examples
    assert all((example.adversarial != example.clean).any() for example in callback.report.examples)


def test_manual_optimisation():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    module = Manual()
    create_trainer(create_training_callback()).fit(module, create_data_loader())
    assert count_attacked_rows(module, create_images()[0]) == 4


def test_lbfgs_attacks_each_batch_once_even_with_two_instances():
    class Lbfgs(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=4)

    module, attacks = Lbfgs(), {"a": RecordingAttack(), "b": RecordingAttack()}
    run = create_trainer(
        *(create_training_callback(train_attack=attack, name=name) for name, attack in attacks.items())
    )
    run.fit(module, create_data_loader(), create_data_loader())
    assert len(module.seen) > 2
    assert [len(attack.calls) for attack in attacks.values()] == [2, 2]
    assert {"val_a_robust_acc", "val_b_robust_acc"} <= set(run.callback_metrics)
    assert "training_step" not in vars(run.strategy)


def test_two_instances_need_two_names():
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        create_trainer(USMMCallback(), USMMCallback())


@pytest.mark.parametrize("compiles_module", [False, True])
def test_torch_compile(compiles_module):
    def fit(wrap):
        callback = create_training_callback()
        module = wrap(Module(train_network())) if compiles_module else Module(wrap(train_network()))
        create_trainer(callback).fit(
            module, create_data_loader(*create_learnable_images(12)), create_data_loader(*create_learnable_images(8))
        )
        return callback.report.cells

    assert fit(lambda module: torch.compile(module, backend="aot_eager")) == fit(lambda module: module)


@pytest.mark.parametrize("first", [False, True])
def test_ema_weights_are_the_ones_attacked(first):
    seen = {"attack": [], "step": []}

    class Watching(Module):
        def validation_step(self, batch, batch_idx):
            seen["step"].append(self.model[0].weight.clone())

    def attack(model, x, y):
        seen["attack"].append(module.model[0].weight.clone())
        return x

    module, both = (
        Watching(),
        [
            create_training_callback(attack=attack, eps=EPS, victims=[create_network(1)]),
            callbacks.EMAWeightAveraging(decay=0.9),
        ],
    )
    create_trainer(*(both if first else both[::-1]), max_epochs=2).fit(
        module, create_data_loader(), create_data_loader()
    )
    torch.testing.assert_close(seen["attack"], seen["step"], rtol=0, atol=0)
    assert list(module.state_dict()) == list(Module().state_dict())


def test_swa():
    module, callback = Module(), create_training_callback(surrogates=[create_network(1)])
    create_trainer(callback, callbacks.StochasticWeightAveraging(0.01, 1), max_epochs=2).fit(
        module, create_data_loader(), create_data_loader()
    )
    assert count_attacked_rows(module, create_images()[0].repeat(3, 1, 1, 1)) == 12


def test_tuner():
    class Tunable(Module):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return create_data_loader(*create_images(16), batch_size=self.batch_size)

        val_dataloader = train_dataloader

    module, attack = Tunable(), RecordingAttack()
    run = create_trainer(callback := create_training_callback(train_attack=attack))
    Tuner(run).lr_find(module, num_training=3, update_attr=False)
    Tuner(run).scale_batch_size(module, max_trials=2, steps_per_trial=1)
    run.fit(module)
    assert len(attack.calls) == len(module.seen) > 4
    assert callback.report.cells[0].counts.n == 16


def test_the_pytorch_lightning_namespace():
    class StandaloneNamespaceModule(ModuleSteps, pytorch_lightning.LightningModule):
        pass

    module, callback = StandaloneNamespaceModule(), create_training_callback()
    create_trainer(kind=lambda callbacks, **options: pytorch_lightning.Trainer(callbacks=callback, **options)).fit(
        module, create_data_loader(), create_data_loader()
    )
    assert (count_attacked_rows(module, create_images()[0]), callback.report.cells[0].counts.n) == (4, 8)


YAML = """
trainer:
  logger: false
  callbacks:
    - class_path: usmm_lightning.USMMCallback
      init_args:
        attack:
          paper: {class_path: usmm_lightning.USMM, init_args: {eps: 8/255, steps: 1, scale_range: [0.2, 0.6]}}
          mine:
            class_path: usmm_lightning.DIM
            init_args: {steps: 1, transform: {class_path: usmm_lightning.MixMask, init_args: {mixes: 2}}}
          named: fgsm
        surrogates:
          - live
          - class_path: timm.create_model
            init_args: {model_name: test_resnet}
            dict_kwargs: {num_classes: 4}
        mean: [0, 0, 0]
        std: [1, 1, 1]
"""


def test_lightning_cli_yaml(monkeypatch):
    monkeypatch.setattr("sys.argv", ["program"])
    Path("config.yaml").write_text(YAML)
    cli = LightningCLI(
        Module, run=False, args=["--config", "config.yaml"], save_config_callback=None, seed_everything_default=0
    )
    callback = cli.trainer.callbacks[0]
    cli.trainer.validate(cli.model, create_data_loader(), verbose=False)
    assert callback.attacks["paper"].settings() == USMM(eps=8 / 255, steps=1, scale_range=(0.2, 0.6)).settings()
    assert (type(callback.attacks["mine"]), callback.attacks["mine"].passes) == (DIM, 2)
    assert len(callback.report.cells) == 6
    assert cli.parser.parse_string(cli.parser.dump(cli.config)).trainer.callbacks == cli.config.trainer.callbacks


def test_logged_keys_can_be_monitored():
    class Plateau(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1e-6)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=99, eps=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_usmm_clean_acc"}}

    best = callbacks.ModelCheckpoint(".", "{val_usmm_robust_acc:.2f}", monitor="val_usmm_robust_acc", mode="max")
    stop = callbacks.EarlyStopping("val_usmm_success_rate", min_delta=2, patience=2)
    run = create_trainer(best, stop, USMMCallback(attack="fgsm"), max_epochs=9, enable_checkpointing=True)
    run.fit(Plateau(train_network()), create_data_loader(), create_data_loader(*create_learnable_images(8)))
    assert Path(best.best_model_path).name == f"val_usmm_robust_acc={best.best_model_score:.2f}.ckpt"
    assert run.current_epoch == 3
    assert run.optimizers[0].param_groups[0]["lr"] < 1e-6


def test_example_grids_reach_loggers():
    class TakesImages(loggers.CSVLogger):
        def log_image(self, key, images, step):
            self.received = key, images[0].size

    board, other = loggers.TensorBoardLogger("."), TakesImages(".")
    run_validation(USMMCallback(attack=QUICK_ATTACK), logger=[board, other, loggers.CSVLogger(".")])
    assert EventAccumulator(board.log_dir).Reload().Tags()["images"] == ["val_usmm_examples"]
    assert other.received == ("val_usmm_examples", (3 * 10 + 2, 4 * 10 + 2))


def test_a_long_attack_shows_progress_under_tqdm(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    create_trainer(USMMCallback(attack=QUICK_ATTACK), callbacks.TQDMProgressBar(), enable_progress_bar=True).validate(
        Module(), create_data_loader()
    )
    assert "usmm on live" in capsys.readouterr().out


def test_a_long_attack_shows_progress_under_rich(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    bar, module, shown = callbacks.RichProgressBar(), Module(), set()
    module.register_forward_hook(
        lambda *_: shown.update((t.description, t.completed) for t in bar.progress.tasks if t.visible)
    )
    create_trainer(USMMCallback(attack=QUICK_ATTACK), bar, enable_progress_bar=True).validate(
        module, create_data_loader()
    )
    assert ("usmm on live", 8) in shown


def test_dataloader_iter_is_refused():
    class Iterating(Module):
        def training_step(self, dataloader_iter):
            return F.cross_entropy(self(next(dataloader_iter)[0][0]), create_images(4)[1])

    with pytest.raises(ValueError, match="dataloader_iter"):
        create_trainer(create_training_callback()).fit(Iterating(), create_data_loader())


def test_a_missing_validation_step_warns():
    class TrainOnly(Module):
        validation_step = Module.__mro__[2].validation_step

    with pytest.warns(UserWarning, match="no validation_step, so USMMCallback"):
        create_trainer(USMMCallback()).fit(TrainOnly(), create_data_loader())


def test_example_grid_is_logged_at_the_metrics_step_by_logger_subclasses():
    class MLFlowLogger(loggers.CSVLogger):
        run_id = "run"
        experiment = SimpleNamespace(log_image=lambda run_id, image, key, step: steps["image"].append(step))

        def log_metrics(self, metrics, step=None):
            steps["metrics"].append(step)

        def save(self):
            """Nothing is written."""

        log_hyperparams = finalize = lambda *_: None

    class Subclass(MLFlowLogger):
        pass

    steps = {"image": [], "metrics": []}
    create_trainer(USMMCallback(attack="fgsm"), logger=Subclass("."), max_epochs=2).fit(
        Module(), create_data_loader(), create_data_loader()
    )
    assert steps["image"] == steps["metrics"] == [1, 3]
