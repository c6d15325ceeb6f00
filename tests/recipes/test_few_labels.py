"""From a few labels to a classifier through the stored probe, and --eval_only without the run's lock."""

import json
import shutil

import pytest
from helpers import call, make_photos, picture, results, snapshot, table
from test_mistakes import few_labels

from common.run import folder


@pytest.mark.parametrize(("name", "test_split"), [("recipe", False), ("recipe", True), ("contrast", False)])
def test_five_labels_a_class_give_a_classifier(name, test_split, request, tmp_path):
    recipe, data = request.getfixturevalue(name), tmp_path / "data"
    few_labels(data / "train", data / "unlabeled", 45)
    if test_split:
        make_photos(data / "test", 2, seed=2)
    out = recipe.run(tmp_path / "run", "--data", data, "--max_steps", 2, "--probe_samples", 20, "--export", "best")
    assert [row["samples"] for row in table(out / "classes.csv")] == ["2" if test_split else "5"] * 3
    assert all(f"/{row['label']}/" in row["file"] for row in table(out / "mistakes.csv"))
    assert (results(out)["verdict"]["metric"] == "knn_top1") == test_split
    call("--output_dir", out, "--predict", recipe.photos / "train", script=recipe.script)
    assert sum(f"/{row['label']}/" in row["file"] for row in table(out / "predictions.csv")) > 40


def test_eval_only_prints_its_scores_while_another_run_has_the_folder(finetune, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(folder, "_WAIT_S", 0.1)
    out = finetune.run(tmp_path / "run", "--max_steps", 1)
    val = shutil.copytree(finetune.photos / "val", tmp_path / "others")
    (val / "red/bad.jpg").write_text("no picture")
    before, other = snapshot(out), folder.Lock(out)
    other.acquire()
    call("--output_dir", out, "--eval_only", "--val_data", val, script=finetune.script)
    *_, note, scores = capsys.readouterr().out.splitlines()
    assert json.loads(scores) == results(out)["final"] and "no report is written" in note
    assert snapshot(out) == before and other.held
    other.release()


def test_unlabelled_validation_data_inside_the_data_is_not_trained_on(recipe, tmp_path):
    data = tmp_path / "data"
    make_photos(data / "train", 3)
    for i in range(4):
        picture(data / "query" / f"{i}.jpg", seed=7000 + i)
    call("--data", data, "--val_data", data / "query", "--splits", "folders", "--list_data", tmp_path / "list.csv")
    splits = [row["split"] for row in table(tmp_path / "list.csv")]
    assert (splits.count("train"), splits.count("val")) == (9, 4)
