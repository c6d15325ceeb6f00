"""What a release wrote keeps working: its scripts on today's `common`. released/ holds the code of release 0dc087b."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_weights, fork, released_scripts, results, rows

from common.checkpoint import read_weights

RELEASED = Path(__file__).with_name("released")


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
