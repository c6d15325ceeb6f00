"""Real processes, really interrupted. The same command must end where an unbroken run does."""

import os
import random
import resource
import signal
import time
from functools import partial

import psutil
import pytest
from helpers import TINY_CNN, Launch, assert_same_weights, fork, launch, results, rows, saved_steps, snapshot

from common.checkpoint import read_weights

STEPS = 70


def latest(out):
    return max(saved_steps(out), default=0)


def training(job, out, processes):
    """Wait for this launch's first checkpoint, and count who is at work."""
    start = latest(out)
    job.until(lambda: latest(out) > start)
    ranks = job.process.children()
    assert len(ranks) == results(out)["processes"] == processes
    assert all(rank.children() for rank in ranks), "each rank should have a loader worker"
    job.family()
    return ranks


def stands_still(job):
    """A thread in a system call, such as one that writes a save, stops some time after the signal."""
    try:
        threads = [psutil.Process(thread.id) for process in job.family() for thread in process.threads()]
        return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)
    except psutil.NoSuchProcess:
        return False


def kill_at_random(job, out, ranks, rng):
    time.sleep(rng.uniform(0, 0.3))
    job.send(signal.SIGKILL)


def kill_while_saving(job, out, ranks, rng):
    """Freeze the ranks to look; kill them only if a checkpoint is half written."""

    def half_written():
        return any(out.glob(f"checkpoints/.step-{latest(out) + 2}.partial/*"))

    while True:
        job.until(half_written)
        for rank in ranks:
            rank.suspend()
        if half_written():
            return job.send(signal.SIGKILL)
        for rank in ranks:
            rank.resume()


def terminate(job, out, ranks, rng):
    job.process.terminate()


def terminate_all(job, out, ranks, rng):
    job.send(signal.SIGTERM)  # as SLURM does


def ctrl_c(job, out, ranks, rng):
    os.killpg(job.process.pid, signal.SIGINT)  # as a terminal does


def kill_the_launcher(job, out, ranks, rng):
    job.process.kill()
    job.process.wait()  # from here on, its ranks are nobody's children


@pytest.mark.parametrize(
    ("processes", "student", "more", "in_new_interpreters"),
    [
        (1, [], [kill_the_launcher], ctrl_c),
        (2, TINY_CNN, [kill_the_launcher, terminate_all], terminate),
        (3, [], [], None),
    ],
    ids=["1 process", "2 processes, batch norm", "3 processes"],
)
def test_no_interruption_changes_the_result(recipe, tmp_path, processes, student, more, in_new_interpreters):
    def flags(out, *extra):
        common = ["--max_steps", STEPS, "--workers", 1, "--drop_path", 0.2, "--eval_every", 16, "--log_every", 3]
        return recipe.flags(out, *student, *common, "--batch_size", 10, *extra)

    whole, out, rng = tmp_path / "whole", tmp_path / "broken", random.Random(processes)
    fork(flags(whole), processes)

    for step in (7, 9):  # two stops in the epoch of steps 6 to 11
        assert f"stopped by --stop_at; step {step} is saved" in fork(flags(out, "--stop_at", step), processes)
        assert (latest(out), results(out)["finished"]) == (step, False)

    for interrupt in [kill_at_random, kill_while_saving, terminate, ctrl_c, *more]:
        # The last --stop_at is the same each time, and has been reached: it must not stop the run again.
        with Launch(flags(out, "--stop_at", 9), processes, forked=interrupt is not in_new_interpreters) as job:
            interrupt(job, out, training(job, out, processes), rng)
            job.wait()
        assert latest(out) < STEPS, "the interruption came too late to test anything"
        if interrupt not in (kill_at_random, kill_while_saving):
            assert f"step {latest(out)} is saved" in job.output, job.output
            assert "DataLoader worker" not in job.output

    launch(flags(out, "--stop_at", 9), processes, forked=processes > 1)
    assert results(out) == results(whole) and results(out)["processes"] == processes
    assert_same_weights(whole, out)
    assert rows(out) == rows(whole)
    assert not list(out.rglob("*.partial"))


def test_a_second_run_on_the_same_folder_is_turned_away(recipe, tmp_path):
    flags = recipe.flags(tmp_path, "--max_steps", 10**6, "--workers", 1)
    with Launch(flags, forked=True) as first:
        training(first, tmp_path, 1)
        first.send(signal.SIGSTOP)
        first.until(lambda: stands_still(first))
        before = snapshot(tmp_path)
        output = launch(flags, processes=None, status=2, forked=True)
        assert output.startswith("error: another run is using") and output.count("\n") == 1
        assert snapshot(tmp_path) == before
        first.send(signal.SIGCONT)
        training(first, tmp_path, 1)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_full_disk_costs_no_checkpoint(recipe, tmp_path, processes):
    fill_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (150_000, 150_000))  # a checkpoint is larger
    recipe.run(tmp_path, "--keep", 1, "--stop_at", 2)
    before = snapshot(tmp_path / "checkpoints")
    output = launch(recipe.flags(tmp_path, "--keep", 1), processes, status=1, forked=True, prepare=fill_disk)
    assert "error: could not save step 4" in output and results(tmp_path)["processes"] == processes
    assert snapshot(tmp_path / "checkpoints") == before
    assert results(recipe.run(tmp_path, "--keep", 1))["finished"]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_loss_that_stays_non_finite_costs_no_checkpoint(recipe, tmp_path, processes):
    flags = recipe.flags(tmp_path, "--lr", 1e30, "--warmup", 0.1, "--max_steps", 50, "--save_every", 1, "--keep", 1)
    output = fork(flags, processes, status=1)
    assert "error: the loss has been non-finite for 10 updates in a row" in output
    assert results(tmp_path)["processes"] == processes and saved_steps(tmp_path) == [1, 2]
    assert read_weights(tmp_path / "checkpoints/step-1")["student.pos_embed"].abs().max() < 1


def test_a_damaged_checkpoint_on_two_processes(recipe, tmp_path):
    recipe.run(tmp_path, "--stop_at", 4)
    os.truncate(tmp_path / "checkpoints/step-4/model.safetensors", 1000)
    output = fork(recipe.flags(tmp_path), 2)
    assert output.count("step-4 is damaged") == 1 and "resuming from step 2" in output
    assert results(tmp_path)["processes"] == 2 and results(tmp_path)["finished"]


def test_a_plain_launch_uses_all_cores(recipe, tmp_path):
    from joblib import cpu_count

    cores = min(cpu_count(), psutil.cpu_count(logical=False))
    flags = recipe.flags(tmp_path, "--student", "none-such")  # the layout is printed before this fails
    assert f"on cpu ({cores} threads" in launch(flags, status=1, env={"OMP_NUM_THREADS": None})
    assert "on cpu (1 threads" in launch(flags, status=1, env={"OMP_NUM_THREADS": "1"})
