"""What differs on macOS and Windows: spawned workers, paths, files in use, and how programs start one another."""

import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, fork, results, rows, table
from layouts import folder, tar, wav, zipped
from windows import follow_windows_rules

from common import hardware
from common.config import RunConfig
from common.errors import UsageError
from common.hardware import make_accelerator
from common.launcher import user_chose_threads
from common.run import Run
from readers.images import IMAGE_EXTENSIONS
from readers.speech import read_utterances
from readers.splits import fingerprint, index_splits

every_recipe = pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr", "segment"])
simulates_windows = pytest.mark.skipif(sys.platform != "linux", reason="Windows' rules are simulated with /proc")
SHORT = ["--max_steps", 4, "--eval_every", 2, "--save_every", 1, "--keep", 1]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    done = {}

    def run(recipe):
        if recipe not in done:
            done[recipe] = recipe.run(tmp_path_factory.mktemp("plain"), *SHORT)
        return done[recipe]

    return run


@every_recipe
def test_one_spawned_worker_serves_the_whole_run(request, plain_run, tmp_path, name):
    recipe = request.getfixturevalue(name)
    output = fork(
        [recipe.script, *recipe.flags(tmp_path, *SHORT, "--workers", 1)], script=ROOT / "tests/programs/spawning.py"
    )
    assert "started 1 workers" in output
    assert_same_weights(plain_run(recipe), tmp_path)
    assert rows(tmp_path) == rows(plain_run(recipe))


@simulates_windows
@every_recipe
def test_a_run_resumes_and_predicts_under_windows_rules(request, plain_run, tmp_path, monkeypatch, name):
    recipe, out = request.getfixturevalue(name), tmp_path / "my run"
    plain, refused = plain_run(recipe), follow_windows_rules(monkeypatch)
    gc.disable()  # what a run leaves for the collector must not hold its files
    request.addfinalizer(gc.enable)
    recipe.run(out, *SHORT, "--stop_at", 1)
    assert rows(recipe.run(out, *SHORT)) == rows(plain)
    recipe.run(out, *SHORT, "--max_steps", 5)  # which replaces the export
    call("--output_dir", out, "--predict", recipe.photos / "val", script=recipe.script)
    assert results(out)["step"] == 5 and refused == []
    assert all("\\" in row["file"] and os.path.isfile(row["file"]) for row in table(out / "predictions.csv"))


PICTURES = [f"{split}/{name}/{i}.jpg" for split in ("train", "val") for name in ("cat", "dog") for i in range(3)]
TABLE = "file_name,label\n" + "".join(f"{name}/{i}.jpg,{name}\n" for name in ("cat", "dog") for i in range(3))
LISTING = "file,label\n" + "".join(f"{path},{path.split('/')[1]}\n" for path in PICTURES)
SOURCES = {
    "folders": ({}, "."),
    "a table in each split": ({"train/metadata.csv": TABLE, "val/metadata.csv": TABLE}, "."),
    "a table in the training split": ({"train/metadata.csv": TABLE}, "."),
    "a table with backslashes": ({"all.csv": LISTING.replace("/", "\\")}, "all.csv"),
    "a pattern of pictures": ({}, "*/*/*.jpg"),
    "a pattern of tables": ({"train/train.csv": TABLE, "val/val.csv": TABLE}, "*/*.csv"),
    "a pattern of shards": ({}, "../shards/{train,val}/*.tar"),
    "a zip file": ({}, "../all.zip"),
}


@simulates_windows
@pytest.mark.parametrize("case", SOURCES)
def test_a_source_reads_the_same_under_windows_rules(tmp_path, monkeypatch, case):
    tables, source = SOURCES[case]
    data = folder(folder(tmp_path / "data", PICTURES), tables)
    zipped(tmp_path / "all.zip", PICTURES)
    for split in ("train", "val"):
        tar(tmp_path / f"shards/{split}/0.tar", [path.partition("/")[2] for path in PICTURES if split in path])

    def read(path):
        splits = index_splits(RunConfig(data=path, output_dir="nowhere"), IMAGE_EXTENSIONS, demo=list)
        return [(fingerprint(part), [(s.name, s.label, s.size) for s in part]) for part in (splits.train, splits.val)]

    path = os.path.normpath(data / source)
    plain = read(path)
    assert sorted(label for _, label, _ in plain[0][1]).count("cat") in (2, 3)
    follow_windows_rules(monkeypatch)
    assert read(path.replace("/", "\\")) == plain


@simulates_windows
def test_transcripts_read_the_same_under_windows_rules(tmp_path, monkeypatch):
    sound = wav(tmp_path)
    files = {f"{split}/clips/a.wav": sound for split in ("train", "test")}
    files |= {f"{split}/metadata.csv": f"file_name,text\nclips/a.wav,{split}\n" for split in ("train", "test")}
    data = str(folder(tmp_path / "data", files))
    follow_windows_rules(monkeypatch)
    found = [(each.name, each.split, each.text) for each in read_utterances(RunConfig(), data.replace("/", "\\"))]
    assert sorted(found) == [("test/clips/a.wav", "test", "test"), ("train/clips/a.wav", "train", "train")]


@pytest.mark.parametrize("chosen", [False, True])
def test_a_virtual_environments_redirector_is_not_taken_for_the_launcher(monkeypatch, chosen):
    def process(words, **environment):
        return SimpleNamespace(cmdline=lambda: words.split(), environ=lambda: environment)

    script = process(r"C:\Python\python.exe train.py")
    redirector = process(r".venv\Scripts\python.exe train.py", OMP_NUM_THREADS="1")
    launcher = process("python.exe accelerate.exe launch train.py", **({"OMP_NUM_THREADS": "1"} if chosen else {}))
    script.parents = lambda: [redirector, launcher]
    monkeypatch.setattr(psutil, "Process", lambda pid=None: redirector if pid else script)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")
    assert user_chose_threads() == chosen


def test_on_windows_the_command_waits_for_the_script_and_keeps_spaces(tmp_path):
    """There, `os.execv` would join the arguments with spaces, and return to the prompt."""
    (tmp_path / "train_moe.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    program = (
        "import cli, os, pathlib, sys; del os.execv; sys.platform = 'win32'; cli._HOME = pathlib.Path(sys.argv[1])"
    )
    program += "; cli.main(['run', 'moe', '--data', 'My Photos', '--help'])"
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (7, "['--data', 'My Photos', '--help']")


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_several_gpu_processes_are_refused_where_they_cannot_be_joined(monkeypatch, system):
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    assert not hardware.use_cpu(1)
    with pytest.raises(UsageError, match="Use --num_processes 1"):
        hardware.use_cpu(2)


def test_compiling_without_a_compiler_is_refused(tmp_path, monkeypatch):
    from torch._inductor import config

    cfg = RunConfig(data="none", output_dir=str(tmp_path))
    with pytest.raises(UsageError, match=r"cannot compile: .*Drop --compile"), Run(cfg, make_accelerator(cfg)):
        monkeypatch.setattr(config.cpp, "cxx", ("no-such-compiler",))
        monkeypatch.setattr(config, "force_disable_caches", True)
        torch.compile(lambda x: x.sin() + 1)(torch.ones(3))


def test_fp16_on_a_cpu_is_not_announced_as_if_it_ran(moe, tmp_path):
    output = fork(moe.flags(tmp_path, "--max_steps", 1), script=moe.script, env={"ACCELERATE_MIXED_PRECISION": "fp16"})
    assert "no fp16 on this hardware" in output and "threads each), fp32" in output
