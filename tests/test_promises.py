"""What a release wrote keeps working: its scripts on today's `common`, and its runs with today's scripts.

released/ holds the code of release 0dc087b, and stored/ tiny runs of format 1: finished ones, and under stopped/ those
that the release itself stopped half-way. Never write them again: add others for a new release or format.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, fork, released_scripts, results, rows, snapshot, table
from safetensors.torch import load_file

from common.checkpoint import own_share, read_weights
from common.errors import UsageError
from common.run.saver import Saver

STORED, RELEASED = Path(__file__).with_name("stored"), Path(__file__).with_name("released")
RECIPES = ("distill", "contrast", "moe", "av", "asr")


@pytest.fixture(scope="module")
def old_scripts(tmp_path_factory):
    folder = released_scripts(tmp_path_factory.mktemp("released"))
    (folder / "common").symlink_to(ROOT / "common")
    return folder


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr"])
def test_a_released_script_runs_and_ends_where_todays_does(name, request, old_scripts, tmp_path):
    """The two also take turns on one run, so each resumes what the other stopped."""
    recipe = request.getfixturevalue(name)
    old = old_scripts / recipe.script.name
    fork(recipe.flags(tmp_path / "today"), script=recipe.script)
    for script, flags in [(old, ["--stop_at", 2]), (recipe.script, ["--stop_at", 3]), (old, [])]:
        output = fork(recipe.flags(tmp_path / "turns", *flags), script=script)
    assert "lacks a figure" not in output
    assert_same_weights(tmp_path / "today", tmp_path / "turns")
    assert rows(tmp_path / "today") == rows(tmp_path / "turns")
    today, turns = results(tmp_path / "today"), results(tmp_path / "turns")
    assert today.pop("verdict")["final"] == turns.pop("verdict")["final"]  # a released script may not say its noise
    assert today == turns


def test_a_released_loop_keeps_the_size_of_its_gradients(old_scripts, tmp_path):
    """It weights its own micro-batches, so Accelerate must not divide them again, whatever it is set to."""
    script = shutil.copy(RELEASED / "loop.py", old_scripts)
    flags = ["--max_steps", 3, "--lr", 0.05, "--workers", 0]
    fork([*flags, "--output_dir", tmp_path / "whole"], script=script)
    env = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}
    assert "--grad_accum 4" in fork([*flags, "--output_dir", tmp_path / "parts"], 2, script=script, env=env)
    # Adam's update hides the gradient's scale, and its moments do not.
    moments = [read_weights(tmp_path / name, "optimizer") for name in ("whole", "parts")]
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-4)


def test_a_loop_that_asks_whether_to_update(old_scripts, tmp_path):
    """The released loop in its other form, with a loss that is not finite in the third update."""
    text = (RELEASED / "loop.py").read_text()
    guarded = text[text.index("            run.guard(") : text.index("            optimizer.zero_grad()")]
    asking = """\
            total = total * (float("nan") if run.step == 2 else 1)
            if run.should_update(total, accelerator.clip_grad_norm_(model.parameters(), 1.0)):
                optimizer.step()
"""
    (old_scripts / "asking.py").write_text(text.replace(guarded, asking))
    flags = ["--output_dir", tmp_path, "--max_steps", 5, "--log_every", 1, "--save_every", 1, "--keep", 9]
    output = fork([*flags, "--workers", 0], script=old_scripts / "asking.py")
    assert "not finite at step 3" in output
    assert [row["loss"] is not None for row in rows(tmp_path)[1:]] == [True, True, False, True, True]
    counts = {step: read_weights(tmp_path / f"checkpoints/step-{step}", "optimizer") for step in (2, 4, 5)}
    assert [int(state["model.0.weight/step"]) for state in counts.values()] == [2, 3, 4]  # Adam's own count


def stored_run(name, folder, source=STORED):
    """A run of 4 steps, whose one checkpoint is of step 2; and the flags that open it here."""
    out = shutil.copytree(source / name, folder / name)
    data = STORED / {"av": "videos", "asr": "speech"}.get(name, "photos")
    flags = ["--output_dir", out, "--data", data, *["--teachers", STORED / "teacher"] * (name == "distill")]
    return out, data, lambda *more: call(*flags, *more, script=ROOT / f"train_{name}.py")


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_export_predicts_what_it_did(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    run("--predict", data)
    for column in {"label", "cluster", "text"} & table(out / "predictions.csv")[0].keys():
        assert [r[column] for r in table(out / "predictions.csv")] == [
            r[column] for r in table(STORED / name / "predictions.csv")
        ]
    if name != "asr":
        np.testing.assert_allclose(
            np.load(out / "embeddings.npy"), np.load(STORED / name / "embeddings.npy"), atol=2e-3
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_checkpoint_opens_whole_and_goes_on(name, tmp_path, monkeypatch):
    (out, _, run), restore, live = stored_run(name, tmp_path), Saver.restore, {}
    monkeypatch.setattr(Saver, "restore", lambda saver, c: restore(saver, c) or live.update(own_share(saver.state)))
    run("--config", out / "config.yaml")
    stored = {file.stem: load_file(file) for file in STORED.glob(f"{name}/checkpoints/step-2/*.safetensors")}
    torch.testing.assert_close({entry: tensors for entry, (tensors, _) in live.items()}, stored, atol=0, rtol=0)
    assert results(out)["finished"] and rows(out)[:3] == rows(STORED / name)[:3]
    assert [row["loss"] for row in rows(out)[3:]] == pytest.approx(
        [row["loss"] for row in rows(STORED / name)[3:]], rel=0.03
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_newer_format_gets_a_clear_message(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    for file, key in [("model/config.json", "plainloop_format"), ("checkpoints/step-2/manifest.json", "format")]:
        (out / file).write_text(json.dumps(json.loads((out / file).read_text()) | {key: 2}))
    before, settings = snapshot(out), ["--config", out / "config.yaml"]
    for flags, kind in [
        (["--predict", data], "export"),
        (settings, "checkpoint"),
        ([*settings, "--init_from", out / "model", "--output_dir", tmp_path / "new"], "export"),
    ]:
        with pytest.raises(UsageError, match=f"has {kind} format 2, and this version reads up to 1. Upgrade"):
            run(*flags)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_that_the_release_stopped_goes_on_as_it_did_there(name, tmp_path, capsys):
    """unbroken.jsonl is the release's own continuation. Another processor may round differently."""
    out, _, run = stored_run(name, tmp_path, STORED / "stopped")
    assert results(out)["stopped_by"] == "--stop_at"
    run("--config", out / "config.yaml")
    assert "resuming from step 2 of 4" in capsys.readouterr().out and results(out)["finished"]
    expected = [json.loads(line) for line in (out / "unbroken.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows(out)] == [row["step"] for row in expected]
    assert [row["loss"] for row in rows(out)[1:]] == pytest.approx([row["loss"] for row in expected[1:]], rel=0.03)
