"""The run's lock on a file system without flock."""

import errno
import multiprocessing
import os
import socket

import pytest
from helpers import results, saved_steps, snapshot

import train_moe
from common.errors import RunError, UsageError
from common.run import folder as run_folder
from common.run.saver import wait_for_background

fcntl = pytest.importorskip("fcntl", reason="Windows has locks of its own")


@pytest.fixture(autouse=True, params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(getattr(errno, request.param), "not here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(run_folder, "_LEASE_S", 1)
    monkeypatch.setattr(run_folder, "_WAIT_S", 1)


def die_holding(folder):
    lock = run_folder.Lock(folder)
    lock.acquire()
    os._exit(0)


def move_to_another_node(folder):
    file = folder / ".plainloop.lock"
    assert socket.gethostname() in file.read_text()
    file.write_text(file.read_text().replace(socket.gethostname(), "another-node"))


def test_a_run_killed_on_another_node_resumes(moe, tmp_path):
    moe.run(tmp_path, "--max_steps", 2, "--stop_at", 1)
    killed = multiprocessing.get_context("fork").Process(target=die_holding, args=[tmp_path])
    killed.start()
    killed.join()
    move_to_another_node(tmp_path)
    assert results(moe.run(tmp_path, "--max_steps", 2))["finished"]
    assert [path.name for path in tmp_path.glob(".plainloop.*")] == [".plainloop.samples"]


def test_a_live_run_on_another_node_keeps_its_folder(moe, tmp_path):
    live = run_folder.Lock(tmp_path)
    live.acquire()
    move_to_another_node(tmp_path)
    with pytest.raises(UsageError, match=r"another run is using .* delete .*\.plainloop\.lock"):
        moe.run(tmp_path)
    assert live.held and snapshot(tmp_path) == {}
    live.release()


@pytest.mark.parametrize("no_flock", ["ENOSYS"], indirect=True)
def test_a_run_that_was_taken_for_dead_saves_nothing_more(moe, tmp_path, monkeypatch):
    successor, finish, calls = run_folder.Lock(tmp_path), train_moe.finish_gradients, []

    def replaced_in_the_third_step(*args):
        calls.append(1)
        if len(calls) == 3:
            wait_for_background()  # the save of step 2
            (tmp_path / ".plainloop.lock").unlink()
            successor.acquire()
        return finish(*args)

    monkeypatch.setattr(train_moe, "finish_gradients", replaced_in_the_third_step)
    with pytest.raises(RunError, match="has lost"):
        moe.run(tmp_path)
    assert saved_steps(tmp_path) == [2] and successor.held
    successor.release()
