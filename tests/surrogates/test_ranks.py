"""Two ranks that share no cache. One that returned early would wait in its next collective, which has a timeout."""

import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from usmm_lightning.surrogates import fit_pretrained_surrogate, pool
from usmm_lightning.surrogates.ranks import wait_for_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def run_two_ranks(function, directory):
    def run_rank(rank):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        dist.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
        function(rank)
        dist.barrier()

    processes = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


def test_a_rank_with_a_warm_cache_returns_only_after_the_other_has_fitted(tmp_path, monkeypatch):
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 5))
    batches = [(torch.rand(32, 3, 2, 2), torch.arange(32) % 2)]

    def fit_slowly(*_):
        time.sleep(0.5)
        (tmp_path / "fitted").touch()

    def fit_on_rank(rank):
        fit_pretrained_surrogate(network, batches, device="cpu", cache_directory=tmp_path / str(rank))
        assert (tmp_path / "fitted").exists()

    fit_pretrained_surrogate(network, batches, device="cpu", cache_directory=tmp_path / "0")
    monkeypatch.setattr(pool, "fit_model", fit_slowly)
    run_two_ranks(fit_on_rank, tmp_path)


def test_a_block_that_one_rank_skips_does_not_disturb_the_next(tmp_path):
    def enter_blocks(rank):
        if rank == 0:
            with wait_for_ranks(0.1):
                pass
        dist.barrier()
        with wait_for_ranks(60):
            if rank == 1:
                with wait_for_ranks(600):
                    time.sleep(0.3)
                (tmp_path / "finished").touch()
        assert (tmp_path / "finished").exists()

    run_two_ranks(enter_blocks, tmp_path)
