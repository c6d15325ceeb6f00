"""classes.csv and mistakes.csv, a calibrated confidence, and a classifier from a few labels."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, exported, fork, make_photos, picture, results, snapshot, table
from sklearn.metrics import precision_recall_fscore_support

from common.checkpoint import read_weights
from common.config import RunConfig
from common.files import write_csv
from readers.images import IMAGE_EXTENSIONS
from readers.splits import index_splits
from recipes.finetune.class_file import find_class_file

COLOURS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def muddled(tmp_path_factory):
    """24 photos. Two red ones lie among the green, and one is of a class that training lacks."""
    folder = make_photos(tmp_path_factory.mktemp("muddled") / "others", 8, seed=3)
    (folder / "=<i>").mkdir()
    for old, new in [("red/0.jpg", "green/a.jpg"), ("red/1.jpg", "green/b.jpg"), ("blue/0.jpg", "=<i>/c.jpg")]:
        (folder / old).rename(folder / new)
    return folder


def predictions(recipe, out, source, to):
    call("--output_dir", out, "--predict", source, "--predict_to", to, script=recipe.script)
    return [row | {"true": row["file"].split("/")[-2]} for row in table(to / "predictions.csv")]


def assert_tables_agree(folder, predicted):
    wrong = sorted((row for row in predicted if row["label"] != row["true"]), key=lambda row: -float(row["confidence"]))
    listed = table(folder / "mistakes.csv")
    assert list(listed[0]) == ["file", "label", "predicted", "confidence"]
    assert [(row["file"], row["label"], row["predicted"]) for row in listed] == [
        (row["file"], row["true"].replace("=", "'="), row["label"]) for row in wrong
    ]
    confidences = [[float(row["confidence"]) for row in rows] for rows in (listed, wrong)]
    np.testing.assert_allclose(*confidences, atol=1e-4)

    true, guessed = ([row[name] for row in predicted] for name in ("true", "label"))
    precision, recall, _, count = precision_recall_fscore_support(
        true, guessed, labels=[*COLOURS, "=<i>"], zero_division=np.nan
    )
    classes = table(folder / "classes.csv")
    assert [row["label"] for row in classes] == [*COLOURS, "'=<i>"]
    found = [[float(row[name] or "nan") for row in classes] for name in ("samples", "precision", "recall")]
    np.testing.assert_allclose(found, [count, precision, recall])
    page = (folder / "report.html").read_text()
    assert page.count(", taken for ") == len(wrong) and "=&lt;i&gt;, taken for" in page and "=<i>" not in page


@pytest.mark.parametrize("name", ["finetune", "moe", "recipe", "contrast"])
def test_eval_only_shows_the_mistakes_of_predict_and_leaves_the_runs_own(name, muddled, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    out = recipe.run(tmp_path / "run", "--max_steps", 1)
    before = snapshot(out)
    call("--output_dir", out, "--eval_only", "--val_data", muddled, script=recipe.script)
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert snapshot(out).items() > before.items()
    assert_tables_agree(out / "eval_only", predictions(recipe, out, muddled, tmp_path / "predicted"))
    mistakes = len(table(out / "eval_only/mistakes.csv"))
    assert scores.get("top1", scores.get("linear_top1")) == pytest.approx(1 - mistakes / 24)
    page = (out / "eval_only/report.html").read_text()
    assert f"{mistakes} mistakes among 24 pictures from {muddled}." in page and "Verdict" not in page


@pytest.mark.parametrize(("name", "head"), [("finetune", "fc"), ("moe", "head.fc")])
def test_only_the_exports_last_layer_is_calibrated(name, head, muddled, request, tmp_path):
    recipe = request.getfixturevalue(name)
    out = recipe.run(tmp_path / "run", "--val_data", muddled, "--max_steps", 2)
    assert_tables_agree(out, predictions(recipe, out, muddled, tmp_path / "predicted"))
    trained, written = read_weights(out), exported(out)
    factor = written[f"{head}.weight"].norm() / trained[f"net.{head}.weight"].norm()
    assert abs(factor - 1) > 0.05
    for key, x in written.items():
        expected = trained[f"net.{key}"]
        torch.testing.assert_close(x, factor * expected if key.startswith(f"{head}.") else expected)

    # No other temperature gives the known classes a lower loss, apart from the smoothing.
    embeddings = torch.from_numpy(np.load(tmp_path / "predicted/embeddings.npy"))[1:]
    logits = embeddings @ written[f"{head}.weight"].T + written[f"{head}.bias"]
    labels = torch.tensor([0] * 7 + [1] * 10 + [2] * 6)
    losses = [torch.nn.functional.cross_entropy(f * logits, labels, label_smoothing=0.02) for f in (0.8, 1, 1.25)]
    assert min(losses) == losses[1]


@pytest.mark.long
@pytest.mark.parametrize(("name", "program"), [("finetune", [ROOT / "tests/programs/sharded.py"]), ("moe", [])])
def test_two_processes_calibrate_and_list_as_one_does(name, program, muddled, request, tmp_path):
    recipe = request.getfixturevalue(name)
    flags = ["--val_data", muddled, "--max_steps", 1, "--lr", 0]
    one, two = recipe.run(tmp_path / "one", *flags), tmp_path / "two"
    script, *first = [*program, recipe.script]
    assert "calibrated the confidence" in fork([*first, *recipe.flags(two, *flags)], 2, script=script)
    assert_same_weights(one, two, atol=1e-2)
    fork(["--output_dir", two, "--eval_only"], 2, script=recipe.script)
    assert table(one / "classes.csv") == table(two / "classes.csv") == table(two / "eval_only/classes.csv")


def test_the_test_split_has_the_mistakes_and_no_part_in_the_temperature(finetune, muddled, tmp_path):
    data = shutil.copytree(finetune.photos / "train", tmp_path / "data/train").parent
    make_photos(data / "val", 7, seed=4)
    flags = ["--data", data, "--max_steps", "none", "--epochs", 0]
    without = finetune.run(tmp_path / "without", *flags)
    shutil.copytree(muddled, data / "test")
    out = finetune.run(tmp_path / "with", *flags)
    assert exported(out)["fc.weight"].equal(exported(without)["fc.weight"])
    assert {row["file"].split("/")[-3] for row in table(out / "mistakes.csv")} == {"test"}
    again = finetune.run(tmp_path / "again", *flags, "--init_from", out)
    assert exported(again)["fc.weight"].equal(exported(out)["fc.weight"])


def test_a_new_export_leaves_nothing_stale_and_spares_the_users_files(finetune, muddled, tmp_path):
    out = tmp_path / "run"
    (out / "eval_only").mkdir(parents=True)
    theirs = [out / "classes.csv", out / "eval_only/mistakes.csv"]
    for file in theirs:
        file.write_text("label,colour\n")
    finetune.run(out, "--max_steps", 1)
    call("--output_dir", out, "--eval_only", "--val_data", muddled, script=finetune.script)
    assert len(table(out / "classes.plainloop.csv")) == 3 and table(out / "eval_only/mistakes.plainloop.csv")
    write_csv(out / "mistakes.csv", ["file", "label", "predicted", "confidence"], [["stale", "a", "b", 1]])
    finetune.run(out, "--max_steps", 2)
    assert "stale" not in (out / "mistakes.csv").read_text() and list((out / "eval_only").iterdir()) == theirs[1:]
    assert all(file.read_text() == "label,colour\n" for file in theirs)

    shutil.rmtree(out / "eval_only")
    (out / "eval_only").write_text("in the way")
    assert call("--output_dir", out, "--eval_only", script=finetune.script)["final"] == results(out)["final"]


def split(data, **options):
    return index_splits(RunConfig(data=str(data)), IMAGE_EXTENSIONS, list, **options)


def test_a_runs_tables_inside_the_data_are_not_read(tmp_path):
    make_photos(tmp_path / "train", 2)
    rows = [[picture(tmp_path / f"val/{i}.jpg", 7 + i), "", "red", 0.9] for i in range(3)]
    (tmp_path / "run/eval_only").mkdir(parents=True)
    write_csv(tmp_path / "run/eval_only/mistakes.csv", ["file", "label", "predicted", "confidence"], rows)
    assert len(split(tmp_path).val) == 3, "a table of the user's would label them"
    (tmp_path / "run/results.json").write_text('{"versions": {"plainloop": "1"}}')
    assert len(split(tmp_path).unused) == 3

    write_csv(tmp_path / "classes.csv", ["label", "samples", "precision", "recall"], [["red", 1, 1, 1]])
    assert find_class_file(str(tmp_path), None) is None


# Five labels a class among unlabelled photos


def few_labels(root, unlabelled, count=90):
    make_photos(root, 5)
    for i in range(count):
        picture(unlabelled / f"u{i}.jpg", 5000 + i, colour=[(220, 30, 30), (30, 200, 30), (30, 30, 220)][i % 3])


@pytest.mark.parametrize("layout", ["loose", "folder", "metadata", "beside the splits", "in train"])
def test_a_few_labels_all_go_to_the_probe(layout, tmp_path):
    with_val = layout in ("beside the splits", "in train")
    place = {"folder": "unlabeled", "beside the splits": "unlabeled", "in train": "train/unlabeled"}.get(layout, "")
    few_labels(tmp_path / "train" if with_val else tmp_path, tmp_path / place)
    if with_val:
        make_photos(tmp_path / "val", 1, seed=1)
    if layout == "metadata":
        names = [path.relative_to(tmp_path) for path in sorted(tmp_path.rglob("*.jpg"))]
        write_csv(tmp_path / "metadata.csv", ["file_name", "label"], [(name, name.parent.name) for name in names])
    splits = split(tmp_path, for_probe=True)
    assert splits.probe_set(20).counts("label") == dict.fromkeys(COLOURS, 5)
    assert splits.files == 105 + 3 * with_val and len(splits.val) >= 3 and not splits.unused
    assert splits.labelled == with_val and not splits.labels_choose
    assert split(tmp_path).labelled, "a classifier's script needs labels to score"


def test_plenty_of_labels_are_held_out_but_not_those_of_a_small_class(tmp_path):
    for i in range(450):
        folder = "rare" if i < 9 else "ab"[i % 2] if i < 220 else "unlabeled"
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{i}.jpg").write_bytes(b"x" * (i + 1))
    splits = split(tmp_path, for_probe=True)
    assert splits.labels_choose and splits.val.counts("label").keys() == {"a", "b"}
    assert "rare" in split(tmp_path).val.counts("label")
