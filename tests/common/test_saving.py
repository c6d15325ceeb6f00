"""Saves go on in the background. test_interruptions.py kills real ones."""

import math
import os
import threading

import pytest
import torch
from helpers import results, rows, saved_steps

from common import checkpoint
from common.checkpoint import read_weights, write_tensors
from common.config import RunConfig
from common.errors import RunError
from common.hardware import make_accelerator
from common.run import Run, Shuffled


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": index}


def count(out, each_step=lambda run, model: None, **settings):
    """A run whose one weight is its step."""
    settings = {"max_steps": 9, "save_every": 3, "log_every": 1, "workers": 0, "batch_size": 2} | settings
    cfg, model = RunConfig(output_dir=str(out), **settings), torch.nn.Linear(1, 1).requires_grad_(False)
    with Run(cfg, make_accelerator(cfg)) as run:
        run.start(Shuffled(Numbers()), metric="none", state={"model": model})
        for _ in run.steps():
            run.advance(loss=run.step, lr=0)
            model.weight.fill_(run.step)
            each_step(run, model)
            run.checkpoint()
        run.finish({})


@pytest.fixture
def disk(monkeypatch):
    """It writes nothing until it is set."""
    ready = threading.Event()

    def write(path, tensors):
        assert ready.wait(30), "training has waited for the disk"
        write_tensors(path, tensors)

    monkeypatch.setattr(checkpoint, "write_tensors", write)
    return ready


def test_training_goes_on_and_the_checkpoint_holds_its_own_step(tmp_path, disk):
    def look(run, model):
        if run.step == 5:
            assert saved_steps(tmp_path) == [] and results(tmp_path)["step"] == 0
            disk.set()

    count(tmp_path, look, log_every=2)
    assert [read_weights(tmp_path / f"checkpoints/step-{step}")["weight"].item() for step in (3, 6, 9)] == [3, 6, 9]
    assert checkpoint.verify(tmp_path / "checkpoints/step-3").manifest["window"] == {"loss": [2.0, 1]}


def test_an_error_waits_for_the_save(tmp_path, disk):
    def fail(run, model):
        if run.step == 4:
            threading.Timer(0.2, disk.set).start()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        count(tmp_path, fail)
    assert saved_steps(tmp_path) == [3] and results(tmp_path)["step"] == 3


def test_a_stop_waits_for_the_save_and_adds_its_own(tmp_path, disk):
    count(tmp_path, lambda run, _: run.step == 4 and threading.Timer(0.2, disk.set).start(), stop_at=4)
    assert saved_steps(tmp_path) == [3, 4] and results(tmp_path)["stopped_by"] == "--stop_at"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs forks")
def test_no_worker_is_forked_with_a_snapshot_in_memory(tmp_path, disk):
    def fork(run, model):
        if run.step == 4:
            threading.Timer(0.2, disk.set).start()
            child = os.fork() or os._exit(0)
            assert saved_steps(tmp_path) == [3]
            os.waitpid(child, 0)

    count(tmp_path, fork)


def test_a_failed_save_ends_the_run_long_before_the_next(tmp_path, monkeypatch):
    def refuse(path, tensors):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(checkpoint, "write_tensors", refuse)
    with pytest.raises(RunError, match=r"could not save step 100 .*Permission denied"):
        count(tmp_path, lambda run, _: run.step > 100 and threading.Event().wait(0.05), save_every=100, max_steps=300)
    assert rows(tmp_path)[-1]["step"] < 200 and results(tmp_path)["step"] == 0
    assert list(tmp_path.glob("checkpoints/*")) == []


def test_a_nan_is_not_saved(tmp_path):
    with pytest.raises(RunError, match=r"model\.bias is non-finite at step 6.*--rewind 3 "):
        count(tmp_path, lambda run, model: run.step == 6 and model.bias.fill_(math.nan))
    assert saved_steps(tmp_path) == [3]
