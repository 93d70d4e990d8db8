"""Two real processes on gloo."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tests.support import (
    Module,
    create_data_loader,
    create_learnable_images,
    create_network,
    create_trainer,
    run_validation,
    train_network,
)
from usmm_lightning import USMM, TransferReport, USMMCallback
from usmm_lightning.callback.validation import is_sharded


class Saving(Module):
    def on_train_end(self):
        weights = [getattr(weight, "full_tensor", weight.detach)() for weight in self.parameters()]
        path = f"{type(self).__name__}{self.global_rank}.pt"
        torch.save({"weights": weights, "seen": [batch[0] for batch in self.seen]}, path)


class Sharded(Saving):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def create_callback(**options):
    return USMMCallback(
        attack={"exact": USMM(steps=2, mix_range=0), "mixing": USMM(steps=1)},
        surrogates=["live", train_network(1)],
        **options,
    )


class TensorParallel(Saving):
    def configure_model(self):
        """The strategy requires this hook; the weights stay whole."""


class Diverged(Module):
    def on_validation_start(self):
        self.model[1].running_mean += 5 * self.global_rank


def run_model_parallel(module, data_parallel_size, **options):
    callback = USMMCallback(surrogates=[create_network(1)], train_fraction=0.5, score_module=False, **options)
    strategy = ModelParallelStrategy(data_parallel_size, tensor_parallel_size=2 // data_parallel_size)
    run = create_trainer(callback, devices=2, strategy=strategy, max_epochs=2, use_distributed_sampler=False)
    run.fit(module, create_data_loader(), create_data_loader())


def create_uneven_loader():
    return create_data_loader(*create_learnable_images(7), batch_size=3)


def run_scenarios():
    """One launch serves every scenario, since starting the processes costs more than running them."""
    is_first_process, data = "LOCAL_RANK" not in os.environ, create_uneven_loader()
    for strategy in ("ddp_spawn", "ddp") if is_first_process else ("ddp",):
        every = create_callback(report_path=f"{strategy}-None.json")
        some = create_callback(report_path=f"{strategy}-3.json", name="some", max_images=3)
        (logged,) = create_trainer(every, some, devices=2, strategy=strategy).validate(Module(train_network()), data)
        assert logged["val_usmm_n"] == 7
    training = USMMCallback(train_fraction=0.5, score_module=False)
    # The same data on both ranks, so that only the callback's draws can differ.
    options = {"devices": 2, "max_epochs": 2, "use_distributed_sampler": False}
    create_trainer(training, strategy=DDPStrategy(static_graph=True), **options).fit(Saving(), create_data_loader())
    callback = create_callback()
    create_trainer(callback, devices=2, strategy="ddp", limit_train_batches=1).fit(
        Diverged(train_network()), data, data
    )
    assert callback.report.cells[0].counts.clean_correct == 7
    run_model_parallel(Sharded(), 2)
    run_model_parallel(TensorParallel(), 1, attack="fgsm", victims=[create_network(2)], report_path="parallel.json")
    if is_first_process:  # A collective would now hang.
        assert run_validation(create_callback(), Module(train_network()), data)["val_usmm_n"] == 7


def test_counts_are_exact_weights_agree_and_draws_follow_the_data_parallel_rank():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__], check=True, env=environment, timeout=300)
    for module, has_equal_draws in (("Saving", False), ("Sharded", False), ("TensorParallel", True)):
        first, second = (torch.load(f"{module}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert not torch.equal(first["weights"][0], create_network()[0].weight)
        assert torch.equal(torch.cat(first["seen"]), torch.cat(second["seen"])) == has_equal_draws
    assert TransferReport.load("parallel.json").cells[0].counts.n == 8
    for max_images, n in ((None, 7), (3, 3)):
        alone = create_callback(max_images=max_images)
        run_validation(alone, Module(train_network()), create_uneven_loader())
        for strategy in ("ddp", "ddp_spawn"):
            report = TransferReport.load(f"{strategy}-{max_images}.json")
            assert {cell.counts.n for cell in report.cells} == {n}
            assert report.predictions == alone.report.predictions


@pytest.mark.parametrize("options", [{"score_module": False}, {"surrogates": [create_network(1)]}])
def test_sharding_refuses_to_attack_or_score_the_module(options):
    run = create_trainer(strategy=ModelParallelStrategy())
    with pytest.raises(ValueError, match="collective"):
        USMMCallback(train_fraction=0.5, **options).setup(run, Module(), "fit")


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_is_sharded_only_in_stage_3(stage):
    strategy = object.__new__(DeepSpeedStrategy)  # Its constructor needs the deepspeed package.
    strategy.config = {"zero_optimization": {"stage": stage}}
    assert is_sharded(SimpleNamespace(strategy=strategy)) == (stage == 3)


if __name__ == "__main__":
    run_scenarios()
