"""Running out of memory, or of /dev/shm, ends a run with one line, and is never blamed on a file."""

import ast
import errno
import shutil
import subprocess
import sys

import av as pyav
import pytest
import torch
from helpers import ROOT, SOURCE, table
from PIL import Image, ImageOps

import train_moe
from common.errors import RunError, Unreadable, exit_on_error
from readers.samples import Sample, unreadable

# As PyTorch words them.
CUDA = (
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 7.79 GiB of which 3.5 MiB is free."
)
MPS = "MPS backend out of memory (MPS allocated: 8.91 GiB, other allocations: 1.2 MiB, max allowed: 9.07 GiB)."


def last_words(capsys, recipe, *flags):
    with pytest.raises(SystemExit) as ended, exit_on_error():
        recipe.run(*flags)
    line = capsys.readouterr().err.splitlines()[-1]
    assert ended.value.code == 1 and line.startswith("error: memory ran out")
    return line


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "allocate",
    [lambda *_: torch.empty(1 << 58), raising(torch.OutOfMemoryError(CUDA)), raising(RuntimeError(MPS))],
    ids=["cpu", "cuda", "mps"],
)
def test_a_step_that_does_not_fit_names_the_flag_that_lets_the_run_go_on(moe, tmp_path, capsys, monkeypatch, allocate):
    moe.run(tmp_path, "--stop_at", 1)
    with monkeypatch.context() as patch:
        patch.setattr(train_moe, "finish_gradients", allocate)
        assert "Raise --grad_accum from 1" in last_words(capsys, moe, tmp_path)
    moe.run(tmp_path, "--grad_accum", 2, "--stop_at", 2)
    assert "resuming from step 1" in capsys.readouterr().out


def test_a_model_that_does_not_fit_is_not_called_a_wrong_name(moe, tmp_path, capsys):
    last_words(capsys, moe, tmp_path, "--model_args", f"embed_dim={1 << 50}")


@pytest.mark.parametrize(
    "workers", [0, pytest.param(1, marks=pytest.mark.skipif(sys.platform != "linux", reason="forks"))]
)
@pytest.mark.parametrize(
    ("where", "error"),
    [
        ((Image.Image, "convert"), MemoryError()),
        ((Image.Image, "convert"), OSError("out of memory when reading image file")),
        ((ImageOps, "exif_transpose"), MemoryError()),
        ((Sample, "open"), OSError(errno.ENOMEM, "Cannot allocate memory")),
    ],
)
def test_a_sound_picture_is_not_listed(moe, tmp_path, capsys, monkeypatch, where, error, workers):
    monkeypatch.setattr(*where, raising(error))
    line = last_words(capsys, moe, tmp_path, "--workers", workers)
    assert ".jpg" in line and "Lower --workers" in line and "Traceback" not in line
    assert not (tmp_path / "skipped.csv").exists() or table(tmp_path / "skipped.csv") == []


@pytest.mark.parametrize("name", ["av", "asr"])
def test_nor_is_a_sound_recording(request, tmp_path, capsys, monkeypatch, name):
    recipe = request.getfixturevalue(name)
    monkeypatch.setattr(pyav, "open", raising(MemoryError()))
    assert "while reading " + str(recipe.photos) in last_words(capsys, recipe, tmp_path)


def test_ffmpegs_refusal_of_an_absurd_size_is_damage_while_memory_is_plenty(monkeypatch):
    refusal = pyav.error.MemoryError(errno.ENOMEM, "Cannot allocate memory")
    assert isinstance(unreadable(refusal, "a.mp4"), Unreadable)
    assert isinstance(unreadable(FileNotFoundError(2, "No such file", "out of memory.jpg"), "a"), Unreadable)
    monkeypatch.setattr("readers.samples._LARGEST_BLOCK", 1 << 58)
    with pytest.raises(RunError, match="memory ran out while reading a"):
        unreadable(refusal, "a.mp4")


def test_no_handler_of_all_errors_swallows_a_lack_of_memory():
    careful = ("out_of_memory(", "raise_unless_damaged(", "unreadable(")
    careless = []
    for path in SOURCE:
        text = path.read_text(encoding="utf-8")
        careless += [path.name] * text.count("suppress(Exception")
        for node in ast.walk(ast.parse(text)):
            catches_all = isinstance(node, ast.ExceptHandler) and getattr(node.type, "id", "") == "Exception"
            if catches_all and not any(call in ast.unparse(node) for call in careful):
                careless.append(path.name)
    # The first two only leave a table or a figure out of the report. The others pass the error on later.
    assert sorted(careless) == ["costs.py", "journal.py", "loader.py", "read_ahead.py", "saver.py"]


SMALL_SHM = 'mount -t tmpfs -o size=256k none /dev/shm && exec "$@"'
FILLS_IT = """
import sys, torch
from common.config import RunConfig
from common.errors import RunError
from common.hardware import make_accelerator
from common.run import Run

class Large:
    def __len__(self): return 8
    def __getitem__(self, index): return {"x": torch.ones(1 << 18)}

class SelfCollated(Large):
    def collate(self, items): return {"host": items}

cfg = RunConfig(data="none", output_dir=sys.argv[1], workers=1)
for samples in (Large(), SelfCollated()):
    try:
        with Run(cfg, make_accelerator(cfg)) as run:
            list(run.batches(samples))
    except RunError as error:
        print(error)
"""


def test_a_small_dev_shm_names_the_flag(tmp_path):
    """Unless it is caught in the worker, the second data set would wait for ever."""
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_SHM, "-"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to have a small /dev/shm of its own")
    command = [*confined, sys.executable, "-c", FILLS_IT, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("ran out of shared memory (/dev/shm). Lower --workers") == 2, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
