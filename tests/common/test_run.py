"""The run folder's promises, checked in this process. test_interruptions.py uses real ones."""

import csv
import json
import math
import os
import shutil
import signal

import pytest
import torch
from helpers import (
    TINY_CNN,
    assert_same_weights,
    call,
    exported,
    make_photos,
    picture,
    results,
    rows,
    saved_steps,
    snapshot,
)

import train_distill
from common import checkpoint
from common.checkpoint import read_weights
from common.errors import RunError, UsageError
from common.exports import find_start


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    return recipe.run(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def stopped(recipe, tmp_path_factory):
    return recipe.run(tmp_path_factory.mktemp("stopped"), "--stop_at", 4)


@pytest.fixture
def out(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_the_folder_of_a_finished_run(whole, tmp_path):
    assert [row["step"] for row in rows(whole)] == list(range(7))
    row = json.loads((whole / "metrics.jsonl").read_text().splitlines()[3])
    assert row["loss"] > 0 and row["lr"] > 0 and row["samples_per_s"] > 0 and 0 < row["data_wait"] < 1
    assert (results(whole)["step"], results(whole)["processes"]) == (6, 1)
    assert results(whole)["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert {path.suffix for path in whole.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    call("--config", whole / "config.yaml", "--output_dir", tmp_path)
    assert_same_weights(whole, tmp_path)


def test_another_seed_is_another_run(recipe, whole, tmp_path):
    assert not torch.equal(exported(recipe.run(tmp_path, "--seed", 1))["pos_embed"], exported(whole)["pos_embed"])


def test_harmless_changes_pass_and_inputs_may_move(recipe, whole, out, tmp_path):
    data = shutil.copytree(recipe.photos, tmp_path / "moved")
    teachers = [shutil.copytree(t, tmp_path / os.path.basename(t)) for t in reversed(recipe.teachers)]
    recipe.run(out, "--data", data, "--teachers", *teachers, "--workers", 2, "--save_every", 1, "--keep", 1)
    assert_same_weights(whole, out)


def test_a_finished_run_is_left_alone_or_extended(recipe, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "run")
    assert snapshot(recipe.run(out)) == snapshot(whole)
    recipe.run(out, "--max_steps", 10)
    assert rows(out)[:7] == rows(whole) and [row["step"] for row in rows(out)] == list(range(11))
    assert results(out)["finished"] and results(out)["initial"] == results(whole)["initial"]
    assert results(out)["final"]["val_loss"] < results(whole)["final"]["val_loss"]


def test_changed_settings_are_refused_by_name(recipe, out, tiny_teachers, tmp_path):
    impostor = shutil.copytree(tiny_teachers[1], tmp_path / "vit")
    changes = {
        "--lr was 0.001, now 0.01": ["--lr", 0.01],
        "gave 6 steps, now only 5": ["--max_steps", 5],
        "the teacher cnn is missing": ["--teachers", tiny_teachers[0]],
        "the teacher vit has different weights": ["--teachers", impostor, tiny_teachers[1]],
    }
    before = snapshot(out)
    for message, flags in changes.items():
        with pytest.raises(UsageError, match=message):
            recipe.run(out, *flags)
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: picture(data / "train/red/new.jpg"), "training data had 60 files, now 61"),
        (
            lambda data: (data / "val/red/0.jpg").rename(data / "val/red/x.jpg"),
            "validation data has different file names",
        ),
        (lambda data: picture(data / "train/red/0.jpg", size=(99, 99)), "different file sizes"),
    ],
)
def test_changed_data_is_refused_by_name(recipe, out, tmp_path, change, message):
    data = shutil.copytree(recipe.photos, tmp_path / "data")
    change(data)
    with pytest.raises(UsageError, match=message):
        recipe.run(out, "--data", data)


DAMAGE = {
    "truncated": ("optimizer.safetensors", lambda data: data[:-100]),
    "zeroed": ("model.safetensors", lambda data: data[:-64] + bytes(64)),
    "edited": ("manifest.json", lambda data: data.replace(b'"step": 4', b'"step": 3')),
    "emptied": ("manifest.json", lambda data: b""),
    "missing": ("targets.safetensors", None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe, whole, out, capsys, damage):
    name, change = DAMAGE[damage]
    file = out / "checkpoints/step-4" / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    recipe.run(out)
    output = capsys.readouterr().out
    assert f"step-4 is damaged ({name}" in output and "resuming from step 2" in output
    assert (out / "checkpoints/step-4.damaged").is_dir()
    assert_same_weights(whole, out)
    assert rows(out) == rows(whole)


def test_with_no_checkpoint_left_it_never_starts_afresh(recipe, out):
    for file in out.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    before = snapshot(out)
    with pytest.raises(RunError, match=r"every checkpoint .* is damaged"):
        recipe.run(out)
    assert snapshot(out) == before
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(RunError, match="reached step 4, but its checkpoints are gone"):
        recipe.run(out)


def test_someones_config_json_in_a_run_does_not_hide_its_export(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "config.json").write_text('{"notes": "mine"}')
    assert find_start(run) == run / "model"


def test_a_newer_format_is_not_mistaken_for_damage(recipe, out, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(UsageError, match="Upgrade plainloop"):
        recipe.run(out)


def test_keep_spares_the_best_and_the_latest(recipe, tmp_path, monkeypatch):
    scores = iter([0.0, 0.5, 0.9, 0.1, 0.8, 0.2, 0.3])
    monkeypatch.setattr(train_distill, "evaluate", lambda *_, **__: {"knn_top1": next(scores)})
    flags = ["--eval_every", 1, "--save_every", 1, "--keep", 2]
    recipe.run(tmp_path, *flags, "--stop_at", 3)
    assert saved_steps(recipe.run(tmp_path, *flags)) == [2, 4, 6]


def test_other_peoples_files_are_safe(recipe, out, tmp_path):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "config.yaml").write_text("mine: true")
    with pytest.raises(UsageError, match=r"holds config\.yaml from something other"):
        recipe.run(theirs)
    assert [path.name for path in theirs.iterdir()] == ["config.yaml"]
    guests = [picture(out / name) for name in ("plot.png", "model/plot.png", "checkpoints/step-2-copy/plot.png")]
    recipe.run(out, "--keep", 1)
    assert all(path.exists() for path in guests)


def test_a_stop_during_evaluation_saves_and_the_evaluation_is_made_up(recipe, tmp_path, monkeypatch):
    flags = ["--eval_every", 3, "--log_every", 2, "--save_every", 0]
    whole, out, evaluate = recipe.run(tmp_path / "whole", *flags), tmp_path / "run", train_distill.evaluate

    def interrupted(cfg, run, *args, **options):
        if run.step == 3:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(cfg, run, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(train_distill, "evaluate", interrupted)
        recipe.run(out, *flags)
    assert saved_steps(out) == [3] and "knn_top1" not in rows(out)[-1]
    recipe.run(out, *flags, "--stop_at", 5)  # in the middle of a logged row
    assert rows(recipe.run(out, *flags)) == rows(whole)


def test_time_limit(recipe, whole, out, capsys):
    recipe.run(out, "--time_limit", "1s")
    assert "stopped by the time limit; step 4 is saved" in capsys.readouterr().out
    assert_same_weights(whole, recipe.run(out, "--time_limit", "10h"))


def test_one_non_finite_update_is_skipped(recipe, tmp_path, monkeypatch):
    losses, calls = train_distill.teacher_losses, iter([1, 1, math.nan, 1, 1, 1])
    monkeypatch.setattr(
        train_distill, "teacher_losses", lambda *pair: losses(*pair) * (next(calls) if torch.is_grad_enabled() else 1)
    )
    recipe.run(tmp_path)
    assert [row["loss"] is None for row in rows(tmp_path)[1:]] == [False, False, True, False, False, False]
    assert all(tensor.isfinite().all() for tensor in exported(tmp_path).values())


def test_a_short_run_that_diverged_does_not_finish(recipe, tmp_path):
    with pytest.raises(RunError, match="non-finite"):
        recipe.run(tmp_path, "--lr", 1e30)
    assert not results(tmp_path)["finished"] and not (tmp_path / "model").exists()


def test_accumulation_only_splits_the_batch(recipe, whole, tmp_path):
    five = recipe.run(tmp_path, "--grad_accum", 5)  # uneven parts: 3, 3, 2, 2, 2
    assert [row["loss"] for row in rows(five)[1:]] == pytest.approx([row["loss"] for row in rows(whole)[1:]], abs=1e-5)
    assert_same_weights(whole, five, atol=1e-4)


def test_the_loop_steps_on_the_gradient_of_the_mean_kept_loss(recipe, tmp_path, monkeypatch):
    """Adam hides a gradient's scale from the weights, so look at its first moment after one step."""
    built, build, losses, seen = [], train_distill.build_model, train_distill.teacher_losses, {}
    monkeypatch.setattr(train_distill, "build_model", lambda *args: built.append(build(*args)) or built[0])
    monkeypatch.setattr(train_distill, "teacher_losses", lambda *a: seen.update(losses=losses(*a)) or seen["losses"])
    keep_teachers = train_distill.keep_teachers

    def spy(*args):
        keep = keep_teachers(*args)
        mean = seen["losses"][keep].mean()
        seen.update(mean=mean.item(), grad=torch.autograd.grad(mean, built[0].student.pos_embed, retain_graph=True)[0])
        return keep

    monkeypatch.setattr(train_distill, "keep_teachers", spy)
    for name, limit in [("free", 0), ("clipped", 1e-4)]:
        built.clear()
        out = recipe.run(tmp_path / name, "--max_steps", 1, "--clip_grad", limit)
        moment = read_weights(out, "optimizer")["model.student.pos_embed/exp_avg"]
        factor = limit / (seen["grad"].norm() + 1e-6) if limit else 1
        assert factor <= 1 and rows(out)[1]["loss"] == pytest.approx(seen["mean"])
        torch.testing.assert_close(moment / factor, 0.1 * seen["grad"], atol=1e-7, rtol=1e-3)


def test_statistics_are_calibrated_before_the_first_step(recipe, tmp_path):
    out = recipe.run(tmp_path, "--max_steps", 1, "--stats_momentum", 0.001)
    assert exported(out)["targets.cls.vit.mean"].abs().mean() > 0.1


def test_a_messy_folder(recipe, tmp_path):
    data = tmp_path / "my données"
    make_photos(data / "train", 2)  # fewer than one batch
    make_photos(data / "val", 4, seed=1)
    picture(data / "val/only here/é 1.jpg")  # the thirteenth: a last batch of one
    (data / "train/red/empty.jpg").touch()
    (data / "val/red/cut.jpg").write_bytes((data / "val/red/0.jpg").read_bytes()[:700])
    (data / "val/red/._0.jpg").write_text("resource fork")
    out = recipe.run(tmp_path / "run", "--data", data, *TINY_CNN, "--batch_size", 13, "--eval_every", 2)
    with (out / "skipped.csv").open(encoding="utf-8") as file:
        assert sorted(os.path.basename(row["file"]) for row in csv.DictReader(file)) == ["cut.jpg", "empty.jpg"]
    final = results(out)["final"]
    assert all(math.isfinite(value) for value in final.values())
    assert final["knn_top1"] * 13 == pytest.approx(round(final["knn_top1"] * 13)) and final["knn_top1"] < 1


def test_a_flat_unlabelled_folder(recipe, tmp_path):
    final = results(recipe.run(tmp_path, "--data", recipe.photos / "train/red"))["final"]
    assert "knn_top1" not in final and math.isfinite(final["similarity"])


def test_too_many_unreadable_files_stop_the_run(recipe, tmp_path):
    data = shutil.copytree(recipe.photos, tmp_path / "data")
    for path in data.glob("train/red/*"):
        path.write_text("not a picture")
    with pytest.raises(RunError, match=r"of 60 training files are unreadable, more than --max_skipped 0\.1"):
        recipe.run(tmp_path / "run", "--data", data)
    assert results(recipe.run(tmp_path / "run", "--data", data, "--max_skipped", 0.5))["finished"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--freeze", "blocks.0.att"], "matches no parameter"),
        (["--freeze", "student", "projectors"], "nothing to train"),
        (["--log_with", "nowhere"], "no such tracker"),
        (["--student", "resnet81"], "Did you mean"),
        (["--student_args", "depth"], "key=value"),
        (["--student_args", "colour=1"], "cannot build test_vit"),
        (["--image_size", 36], "patch"),
        ([*TINY_CNN, "--batch_size", 1], "batch norm"),
    ],
)
def test_a_mistake_is_named_and_does_not_spoil_the_folder(recipe, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        recipe.run(tmp_path, *flags)
    assert snapshot(tmp_path) == {}


def test_tensorboard_continues_after_a_resume(recipe, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        recipe.run(tmp_path, "--log_with", "tensorboard", "--stop_at", 3)
    events = EventAccumulator(str(tmp_path / "plainloop")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows(tmp_path)[1:]])
