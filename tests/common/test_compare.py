"""`plainloop compare`, on runs written by hand and on those of the released format."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT

import cli

STORED = ROOT / "tests/stored"
RESULTS = {"finished": True, "step": 10, "total_steps": 10, "initial": {"top1": 0.25}, "final": {"top1": 0.5}}


def write_run(folder, results=None, **settings):
    folder.mkdir(parents=True)
    settings = {"data": "photos", "val_data": None, "output_dir": str(folder), "lr": 0.1, "seed": 0} | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    (folder / "results.json").write_text(json.dumps(RESULTS | (results or {})))
    return folder


@pytest.fixture
def compare(capsys):
    def printed(*folders):
        cli.main(["compare", *map(str, folders)])
        return capsys.readouterr().out

    return printed


def cells(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_the_table(compare, tmp_path):
    verdict = {"metric": "top1", "start": 0.25, "final": 0.75, "standard_error": None, "samples": 80, "p_value": 0.012}
    new = {"final": {"top1": 0.75, "loss": None}, "exported_step": 6, "verdict": verdict | {"outcome": "better"}}
    runs = [
        write_run(tmp_path / "old", freeze=[]),
        write_run(tmp_path / "new", new, lr=1e-5, freeze=["a", "b"], lora=None),
        write_run(tmp_path / "stopped", {"finished": False, "step": 4, "final": {}, "verdict": None}, freeze=[]),
    ]
    assert compare(*runs).splitlines() == [
        "                        old     new  stopped",
        "settings that differ",
        "  lr                    0.1   1e-05      0.1",
        "  freeze                 []     a b       []",
        "  lora                    -    null        -",
        "progress",
        "  finished              yes     yes       no",
        "  step                   10      10        4",
        "  total_steps            10      10       10",
        "  exported_step           -       6        -",
        "initial",
        "  top1                0.250   0.250    0.250",
        "final",
        "  top1                0.500   0.750        -",
        "  loss                    -       -        -",
        "verdict",
        "  outcome                 -  better        -",
        "  metric                  -    top1        -",
        "  start                   -   0.250        -",
        "  final                   -   0.750        -",
        "  standard_error          -       -        -",
        "  samples                 -      80        -",
        "  p_value                 -   0.012        -",
    ]


def test_a_single_run_shows_its_scores(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(write_run(tmp_path / "only"))
    rows = cells(compare("."))
    assert rows[:2] == [["only"], ["progress"]] and rows[-2:] == [["final"], ["top1", "0.500"]]


def test_released_runs_of_every_recipe(compare):
    rows = cells(compare(*(STORED / name for name in ("distill", "stopped/distill", "asr", "av", "contrast", "moe"))))
    assert rows[0][:3] == ["stored/distill", "stopped/distill", "stored/asr"]
    assert ["student", "test_vit", "test_vit", "-", "-", "-", "-"] in rows
    assert ["step", "4", "2", "4", "4", "4", "4"] in rows
    assert ["wer", "-", "-", "3.000", "-", "-", "-"] in rows
    assert ["linear_top1", "1.000", "-", "-", "-", "0.500", "-"] in rows


def test_the_same_run_twice(compare, tmp_path):
    run = write_run(tmp_path / "run")
    assert cells(compare(run, f"{run}/"))[0] == ["run", "run"]


@pytest.mark.parametrize(
    ("shared", "changed", "warned"),
    [
        ({}, {"data": "other"}, ["--data"]),
        ({}, {"val_data": "other"}, ["--val_data"]),
        ({}, {"val_share": 0.2}, ["--val_share"]),
        ({"val_data": "held"}, {"val_share": 0.2}, []),
    ],
)
def test_different_data_gets_a_warning(compare, tmp_path, shared, changed, warned):
    text = compare(write_run(tmp_path / "a", **shared), write_run(tmp_path / "b", **shared | changed))
    assert re.findall(r"warning: these runs differ in (\S+),", text) == warned


def test_control_characters_are_spelled_out(compare, tmp_path):
    text = "é\x1b[2J\n\x9b\u202e"
    results = {"final": {text: 1.0}, "verdict": {"outcome": text}}
    printed = compare(write_run(tmp_path / text, results, **{text: text}), write_run(tmp_path / "plain"))
    assert printed.count(r"é\x1b[2J\n\x9b\u202e") == 5 and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("", None, "is not a folder"),
        ("config.yaml", None, "has no config.yaml"),
        ("results.json", None, "has no results.json"),
        ("config.yaml", b"lr: [1", "config.yaml is damaged"),
        ("config.yaml", b"", "config.yaml is damaged"),
        ("config.yaml", b"lr: &a [*a]", "config.yaml is damaged"),
        ("results.json", b'{"finished": tr', "results.json is damaged"),
        ("results.json", b"\xff\x80\x81", "results.json is damaged"),
        ("results.json", b'{"accuracy": 1}', "results.json is damaged"),
        ("results.json", b'{"finished": true, "final": [1]}', "results.json is damaged"),
    ],
)
def test_what_is_no_run_gets_one_line(tmp_path, capsys, file, content, message):
    bad = write_run(tmp_path / "bad\n\x1b")
    if not file:
        shutil.rmtree(bad)
    elif content is None:
        (bad / file).unlink()
    else:
        (bad / file).write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", str(STORED / "moe"), str(bad)])
    out, error = capsys.readouterr()
    assert message in error and error.removesuffix("\n").isprintable() and not out


@pytest.mark.parametrize("start", [["plainloop/cli.py"], ["-c", "from plainloop.cli import main; main()"]])
def test_it_runs_as_a_script_and_in_a_package_beside_another_common_and_without_torch(tmp_path, start):
    shutil.copytree(ROOT / "common", tmp_path / "plainloop/common")
    shutil.copy(ROOT / "cli.py", tmp_path / "plainloop")
    for name in ("common", "torch"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, *start, "compare", write_run(tmp_path / "é")]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert cells(done.stdout)[0] == [r"\xe9"] and ["top1", "0.500"] in cells(done.stdout)


def test_costs_of_this_release_and_of_an_earlier_one(compare, tmp_path):
    old = {"image_size": 64, "parameters": 2_500_000, "multiply_adds": 120_000_000, "milliseconds": 23.0}
    new = old | {"scores": {"knn_top1": 0.9}, "megabytes": 10.0, "runtime": "onnxruntime", "milliseconds": 3}
    small = {"scores": {"knn_top1": 0.89}, "megabytes": 2.7, "runtime": "onnxruntime", "milliseconds": 1.5}
    stored = {"old": {"models": {"student": old}}, "new": {"models": {"student": new}, "files": {"int8\x1b": small}}}
    for name, costs in stored.items():
        (write_run(tmp_path / name) / "costs.json").write_text(json.dumps({"hardware": "cpu"} | costs))
    rows = cells(compare(tmp_path / "old", tmp_path / "new", write_run(tmp_path / "none")))
    assert rows[rows.index(["costs"]) + 1 :] == [
        ["student: parameters (M)", "2.500", "2.500", "-"],
        ["student: multiply-adds (G)", "0.120", "0.120", "-"],
        ["student: PyTorch (ms)", "23.000", "-", "-"],
        ["student: knn_top1", "-", "0.900", "-"],
        ["student: size (MB)", "-", "10.000", "-"],
        ["student: onnxruntime (ms)", "-", "3.000", "-"],
        [r"int8\x1b: knn_top1", "-", "0.890", "-"],
        [r"int8\x1b: size (MB)", "-", "2.700", "-"],
        [r"int8\x1b: onnxruntime (ms)", "-", "1.500", "-"],
    ]


@pytest.mark.parametrize(
    "content",
    [b'{"mod', b"\xff\x80", b"[]", b'{"rent": 1}', b'{"models": {"a": 1}}', b'{"models": {"a": {"parameters": "x"}}}'],
)
def test_damaged_costs_get_a_warning_and_leave_the_scores(compare, tmp_path, content):
    (write_run(tmp_path / "run") / "costs.json").write_bytes(content)
    text = compare(tmp_path / "run")
    assert ["top1", "0.500"] in cells(text) and ["costs"] not in cells(text) and "costs.json is damaged" in text
