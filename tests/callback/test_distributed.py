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
        torch.save({"weights": weights, "seen": [batch[0] for batch in self.seen]}, f"rank{self.global_rank}.pt")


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


def run_scenario(name):
    if name == "sharded":
        return run_model_parallel(Sharded(), 2)
    if name == "tensor_parallel":
        return run_model_parallel(
            TensorParallel(), 1, attack="fgsm", victims=[create_network(2)], report_path="all.json"
        )
    strategy = DDPStrategy(static_graph=True, start_method="spawn" if name == "ddp_spawn" else "popen")
    callbacks = (
        create_callback(report_path="all.json"),
        create_callback(report_path="some.json", name="some", max_images=3),
    )
    training = USMMCallback(train_fraction=0.5, name="train", score_module=False)
    # The same data on both ranks, so that only the callback's draws can differ.
    create_trainer(training, devices=2, strategy=strategy, max_epochs=2, use_distributed_sampler=False).fit(
        Saving(), create_data_loader()
    )
    data = create_data_loader(*create_learnable_images(7), batch_size=3)
    (logged,) = create_trainer(*callbacks, devices=2, strategy=name).validate(Module(train_network()), data)
    assert logged["val_usmm_n"] == 7
    if name == "ddp":
        callback = create_callback()
        create_trainer(callback, devices=2, strategy=name, limit_train_batches=1).fit(
            Diverged(train_network()), data, data
        )
        assert callback.report.cells[0].counts.clean_correct == 7
        if os.environ.get("LOCAL_RANK", "0") == "0":  # A collective would now hang.
            assert run_validation(create_callback(), Module(train_network()), data)["val_usmm_n"] == 7


def launch_scenario(name, draws_differ=True):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, name], check=True, env=environment, timeout=300)
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["weights"][0], create_network()[0].weight)
    assert torch.equal(torch.cat(first["seen"]), torch.cat(second["seen"])) != draws_differ


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_counts_are_exact_draws_differ_and_weights_agree(strategy):
    launch_scenario(strategy)
    for path, limit, n in (("all.json", None, 7), ("some.json", 3, 3)):
        alone = create_callback(max_images=limit)
        run_validation(alone, Module(train_network()), create_data_loader(*create_learnable_images(7)))
        cells = TransferReport.load(path).cells
        assert {cell.counts.n for cell in cells} == {n}
        assert TransferReport.load(path).predictions == alone.report.predictions


def test_a_fully_sharded_module_trains_on_frozen_surrogates():
    launch_scenario("sharded")


@pytest.mark.parametrize("options", [{"score_module": False}, {"surrogates": [create_network(1)]}])
def test_sharding_refuses_to_attack_or_score_the_module(options):
    run = create_trainer(strategy=ModelParallelStrategy())
    with pytest.raises(ValueError, match="collective"):
        USMMCallback(train_fraction=0.5, **options).setup(run, Module(), "fit")


def test_tensor_parallel_ranks_share_draws_and_counts():
    launch_scenario("tensor_parallel", draws_differ=False)
    assert TransferReport.load("all.json").cells[0].counts.n == 8


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_is_sharded_only_in_stage_3(stage):
    strategy = object.__new__(DeepSpeedStrategy)  # Its constructor needs the deepspeed package.
    strategy.config = {"zero_optimization": {"stage": stage}}
    assert is_sharded(SimpleNamespace(strategy=strategy)) == (stage == 3)


if __name__ == "__main__":
    run_scenario(sys.argv[1])
