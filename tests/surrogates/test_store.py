"""The disk cache under corruption, termination and concurrency."""

import multiprocessing
import os
import signal
import time

import pytest
import torch

from usmm_lightning.utils.store import ResultStore

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def create_weights(value=1.0):
    return {"weight": torch.full((64,), value)}


def start_process(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    return process


def get_or_fit(directory, fit, unwritable_warning=None):
    return ResultStore(directory, unwritable_warning).get_or_compute(lambda: "key", fit)


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:200], lambda content: b"", lambda content: content.replace(b"\x80?", b"\x80@", 9)],
    ids=["truncated", "empty", "changed values"],
)
def test_corrupt_entry_is_refitted_and_replaced(tmp_path, corrupt):
    get_or_fit(tmp_path, create_weights)
    (path,) = tmp_path.glob("*.result")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.warns(UserWarning, match="corrupt"):
        assert get_or_fit(tmp_path, lambda: create_weights(2.0))["weight"][0] == 2
    assert get_or_fit(tmp_path, create_weights)["weight"][0] == 2


@pytest.mark.parametrize("stage", ["fitting", "writing"])
def test_killed_process_leaves_no_entry_and_no_lock(tmp_path, stage):
    def kill_process():
        os.kill(os.getpid(), signal.SIGKILL)

    def truncate_and_kill(descriptor):
        os.ftruncate(descriptor, 200)
        kill_process()

    def run_child():
        os.fsync = truncate_and_kill
        get_or_fit(tmp_path, kill_process if stage == "fitting" else create_weights)

    process = start_process(run_child)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not list(tmp_path.glob("*.result"))
    assert get_or_fit(tmp_path, lambda: create_weights(2.0))["weight"][0] == 2


def test_concurrent_processes_fit_once(tmp_path):
    def fit_slowly():
        (tmp_path / f"{os.getpid()}.fitted").touch()
        time.sleep(0.3)
        return create_weights()

    processes = [start_process(lambda: get_or_fit(tmp_path, fit_slowly)) for _ in range(3)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("*.fitted"))) == 1


def test_unwritable_directory_is_an_error_or_the_given_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        get_or_fit(tmp_path / "file" / "cache", create_weights)
    with pytest.warns(UserWarning, match="Cannot write.* The remedy"):
        assert get_or_fit(tmp_path / "file" / "cache", create_weights, "The remedy.")["weight"][0] == 1
