"""--predict: labels from the stored linear probe, and where the files go."""

import csv
import shutil

import pytest
import torch
from helpers import call, results, snapshot, table

from common.errors import UsageError
from recipes.vision.evaluation import fit_probe


@pytest.mark.parametrize("name", ["recipe", "contrast"])
def test_the_predicted_labels_are_those_that_were_scored(name, request, tmp_path):
    recipe = request.getfixturevalue(name)
    out = recipe.run(tmp_path, "--val_data", recipe.photos / "train", "--hold_out", "files", "--max_steps", 2)
    before = snapshot(out / "model")
    call("--output_dir", out, "--predict", recipe.photos / "train", script=recipe.script)
    found = table(out / "predictions.csv")
    right = [f"/{row['label']}/" in row["file"] for row in found]
    assert sum(right) / 60 == results(out)["final"]["linear_top1"] > 0.7
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in found)
    call("--output_dir", out, "--eval_only", "--probe_samples", 9, script=recipe.script)
    assert snapshot(out / "model") == before


@pytest.mark.parametrize("name", ["recipe", "contrast"])
def test_a_few_labels_among_many_pictures_are_enough(name, request, tmp_path):
    """None of them is in the validation split. The labels are awkward text."""
    recipe, names = request.getfixturevalue(name), {"red": "=1+1", "green": "007", "blue": "NA"}
    with (tmp_path / "data.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "label", "split"])
        for path in sorted(recipe.photos.glob("*/*/*.jpg")):
            split = path.parts[-3]
            writer.writerow([path, names[path.parent.name] if split == "train" and int(path.stem) < 4 else "", split])
    sources = ["--data", tmp_path / "data.csv", "--val_data", tmp_path / "data.csv"]  # or a share would be held out
    out = recipe.run(tmp_path / "run", *sources, "--hold_out", "files", "--max_steps", 2)
    assert "knn_top1" not in results(out)["final"]
    call("--output_dir", out, "--predict", recipe.photos / "train", script=recipe.script)
    found = table(out / "predictions.csv")
    assert {row["label"] for row in found} == {"'=1+1", "007", "NA"}
    assert sum(row["label"].lstrip("'") == names[row["file"].split("/")[-2]] for row in found) > 40


@pytest.mark.parametrize("count", [12, 40, 600])
@pytest.mark.parametrize("scale", [0.01, 30])
def test_the_confidence_is_about_the_accuracy(count, scale):
    """On overlapping classes of unequal size, whatever the features' scale."""

    def draw(rows):
        labels = torch.tensor([0, 0, 1, 2]).repeat(rows // 4)
        return scale * (2 * torch.eye(8)[labels] + torch.randn(rows, 8)), labels

    gaps, accuracies = [], []
    for _ in range(4):
        layer, (x, labels) = fit_probe(*draw(count)).as_layer(), draw(2000)
        confidence, best = (x.double() @ layer["weight"].T + layer["bias"]).softmax(dim=1).max(dim=1)
        accuracies.append((best == labels).double().mean())
        gaps.append(confidence.mean() - accuracies[-1])
    assert sum(accuracies) / 4 > 0.65 and abs(sum(gaps) / 4) < 0.12


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr", "segment"])
def test_predict_to_leaves_the_run_alone(name, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    out = recipe.run(tmp_path / "run", "--max_steps", 1)

    def predict(source, *flags):
        call("--output_dir", out, "--predict", source, *flags, script=recipe.script)

    predict(recipe.photos / "val")
    before, more = snapshot(out), shutil.copytree(recipe.photos / "train", tmp_path / "more")
    broken = next(file for file in sorted(more.rglob("*.*")) if file.suffix != ".csv")
    broken.write_text("not media")
    for _ in range(2):
        predict(more, "--predict_to", tmp_path / "new/place")
    assert snapshot(out) == before and "predict_to:" not in (out / "config.yaml").read_text()
    assert all(row["file"].startswith(str(more)) for row in table(tmp_path / "new/place/predictions.csv"))
    assert [row["file"] for row in table(tmp_path / "new/place/skipped.csv")] == [str(broken)]
    assert (tmp_path / "new/place/embeddings.npy").exists() == (name != "asr")
    predict(more)
    assert (out / "earlier_predictions/1-val/predictions.csv").exists()
    assert f"are kept in {out / 'earlier_predictions/1-val'}" in capsys.readouterr().out


def test_predict_to_overwrites_nobody_elses_files(moe, tmp_path):
    out = moe.run(tmp_path / "run", "--max_steps", 1)
    (tmp_path / "predictions.csv").write_text("mine")
    for place, message in [
        (tmp_path, "holds predictions.csv of its own"),
        (tmp_path / "predictions.csv", "cannot write"),
    ]:
        with pytest.raises(UsageError, match=message):
            call("--output_dir", out, "--predict", moe.photos, "--predict_to", place, script=moe.script)
    assert (tmp_path / "predictions.csv").read_text() == "mine"
    with pytest.raises(UsageError, match="Add --predict"):
        moe.run(out, "--predict_to", tmp_path / "new")
