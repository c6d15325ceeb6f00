"""The wheel, in an environment of its own that borrows only the dependencies, beside a foreign `common`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
import yaml
from helpers import ROOT, SOURCE, results

import cli

SHIPPED = [*SOURCE, *ROOT.glob("configs/*/*"), ROOT / "requirements.txt", ROOT / "LICENSE"]


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_wheel_runs_and_copies_a_recipe(moe, request, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    source, work = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "work"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names, metadata = archive.namelist(), archive.read(next(n for n in archive.namelist() if "METADATA" in n))
    expected = {f"plainloop/{path.relative_to(ROOT)}" for path in SHIPPED}
    assert {name for name in names if ".dist-info/" not in name} == expected
    required = [
        line for line in metadata.decode().splitlines() if line.startswith("Requires-Dist") and "extra" not in line
    ]
    assert len(required) == len((ROOT / "requirements.txt").read_text().splitlines())

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env", cwd=tmp_path)
    python, plainloop = tmp_path / "env/bin/python", tmp_path / "env/bin/plainloop"
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel, cwd=tmp_path)
    for folder in (site, work):
        (folder / "common").mkdir(parents=True)
        (folder / "common/__init__.py").write_text("raise ImportError('the foreign one')")

    flags = moe.flags("run", "--config", "cpu", "--moe_blocks", "0.1", "--workers", 1)
    run(plainloop, "run", "--num_processes", 1, "moe", *flags, cwd=work)
    assert results(work / "run")["finished"] and yaml.safe_load((work / "run/config.yaml").read_text())["shift"] == 2

    run(plainloop, "copy", "moe", "mine", cwd=work)
    script = work / "mine/train_moe.py"
    script.write_text(script.read_text().replace("evaluating at", "edited: evaluating at"))
    assert "edited: evaluating at" in run(
        python, script.name, *moe.flags("run", "--config", "configs/moe/cpu_dense.yaml"), cwd=script.parent
    )


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("recipe", ["recipes/asr", "recipes/av", "recipes/contrast.py", "recipes/finetune", "readers/video.py"]),
        ("contrast", ["recipes/asr", "recipes/av", "recipes/distill.py", "recipes/finetune"]),
        ("finetune", ["recipes/asr", "recipes/av", "recipes/contrast.py", "recipes/distill.py"]),
        ("av", ["recipes/asr", "recipes/contrast.py", "recipes/distill.py", "recipes/finetune"]),
        ("asr", ["recipes/av", "recipes/contrast.py", "recipes/distill.py", "recipes/vision"]),
    ],
)
def test_a_copy_runs_and_holds_nothing_of_other_recipes(name, others, request, tmp_path):
    recipe, copy = request.getfixturevalue(name), tmp_path / "copy"
    cli.main(["copy", recipe.script.stem.removeprefix("train_"), str(copy)])
    assert [other for other in [*others, "recipes/importing", "cli.py"] if (copy / other).exists()] == []
    assert all((ROOT / other).exists() for other in others)
    run(sys.executable, recipe.script.name, *recipe.flags("run", "--max_steps", 1), cwd=copy)
    assert results(copy / "run")["finished"]


def test_copy_overwrites_nothing(tmp_path, capsys):
    cli.main(["copy", "av", str(tmp_path)])
    cli.main(["copy", "asr", str(tmp_path)])
    (tmp_path / "common/config.py").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["copy", "moe", str(tmp_path)])
    assert (
        "config.py exists and differs" in capsys.readouterr().err
        and (tmp_path / "common/config.py").read_text() == "mine"
    )
    assert sorted(path.name for path in tmp_path.glob("train_*")) == ["train_asr.py", "train_av.py"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "distil"], "Choose from distill"),
        (["run", "av", "--config=gpu"], "one of cpu, demo, everyday, selavi"),
        (["go"], "--help"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words)
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_the_users_own_file_comes_before_a_packaged_one(tmp_path, monkeypatch):
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    (tmp_path / "cpu.yaml").touch()
    cli.main(["run", "--config_file", "ddp", "asr", "--config", "cpu.yaml", "--data", "av"])
    launcher = ["--config_file", str(ROOT / "configs/accelerate/ddp.yaml"), str(ROOT / "train_asr.py")]
    assert commands[0][-7:] == [*launcher, "--config", "cpu.yaml", "--data", "av"]
