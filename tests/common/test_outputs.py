"""What a run writes is never read as data, is replaced as a whole, and takes the place of nothing of the user's."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT, call, make_scenes, picture, results, snapshot, table

from common.errors import RunError, UsageError


def listed(recipe, data, tmp_path, *flags):
    file = tmp_path / f"listing-{len(list(tmp_path.glob('listing-*')))}.csv"
    call("--data", data, "--list_data", file, *flags, script=recipe.script)
    return table(file)


@pytest.fixture(scope="module")
def segmenter(segment, tmp_path_factory):
    return segment.run(tmp_path_factory.mktemp("segmenter") / "run", "--max_steps", 1)


@pytest.fixture(scope="module")
def classifier(finetune, tmp_path_factory):
    return finetune.run(tmp_path_factory.mktemp("classifier") / "run", "--max_steps", 2)


def predict(recipe, run, source, *flags):
    call("--output_dir", run, "--predict", source, *flags, script=recipe.script)


# Readers


def test_predictions_among_the_data_do_not_become_its_labels(finetune, classifier, tmp_path):
    data = shutil.copytree(finetune.photos / "val", tmp_path / "data")
    (data / "red").rename(data / "swap")
    (data / "blue").rename(data / "red")
    (data / "swap").rename(data / "blue")

    def top1(source):
        return call("--output_dir", classifier, "--eval_only", "--val_data", source, script=finetune.script)["final"]

    before = top1(data)["top1"]
    predict(finetune, classifier, data, "--predict_to", data)
    assert top1(data)["top1"] == before < 0.5
    assert top1(data / "predictions.csv")["top1"] == 1, "unless that very file is named"


@pytest.mark.parametrize("form", ["folder", "pattern", "zip", "as an earlier release marked them"])
def test_predicted_masks_are_no_samples_and_no_truth(form, segment, segmenter, tmp_path):
    data = make_scenes(tmp_path / "data", 6)

    def pairs():
        source = {"pattern": data / "**/*.png", "zip": tmp_path / "data.zip"}.get(form, data)
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            for path in data.rglob("*"):
                archive.write(path, path.relative_to(data))
        return sorted((row["file"], row["mask"]) for row in listed(segment, source, tmp_path, "--task", "segment"))

    before = pairs()
    for source in (segment.photos / "val/images", data / "images"):
        predict(segment, segmenter, source, "--predict_to", data)
    if form.startswith("as"):
        shutil.rmtree(data / "earlier_predictions")
        (data / ".plainloop.predictions").write_bytes(b"")
        (data / "predicted_masks/.plainloop.masks").touch()
    assert pairs() == before and len(before) == 6


def test_predicted_text_does_not_win_over_the_users_subtitles(asr, tmp_path):
    run, data = asr.run(tmp_path / "run", "--max_steps", 1), tmp_path / "data"
    data.mkdir()
    for number in range(3):
        shutil.copy(asr.photos / f"train/{number}.wav", data)
        (data / f"{number}.srt").write_text("1\n00:00:00,000 --> 00:00:00,300\ndo re\n")
    predict(asr, run, data, "--predict_to", data, "--subtitles", "srt")
    assert [row["text"] for row in listed(asr, data, tmp_path)] == ["do re"] * 3


@pytest.mark.parametrize("place", ["runs/mine", "."])
def test_a_run_inside_its_data_folder_resumes(place, segment, tmp_path):
    data = make_scenes(tmp_path / "data", 12)
    run = segment.run(data / place, "--data", data, "--max_steps", 2)
    predict(segment, run, data / "images")
    call("--data", data, "--task", "segment", "--list_data", data / "listing.csv", script=segment.script)
    segment.run(run, "--data", data, "--max_steps", 3)
    assert results(run)["step"] == 3 and "changes" not in results(run)


# The export


def test_a_failed_export_leaves_the_earlier_one_whole(segment, segmenter, tmp_path, monkeypatch):
    from safetensors import SafetensorError

    import common.checkpoint

    run = shutil.copytree(segmenter, tmp_path / "run")
    (run / "model/notes.txt").write_text("mine")
    before, save_file = snapshot(run / "model"), common.checkpoint.save_file

    def full_at_the_backbone(tensors, path, **options):
        if "conv1.weight" in tensors or "conv1.0.weight" in tensors:
            raise SafetensorError("No space left on device (os error 28)")
        save_file(tensors, path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(common.checkpoint, "save_file", full_at_the_backbone)
        segment.run(run, "--max_steps", 3)
    assert snapshot(run / "model") == before
    after = snapshot(segment.run(run, "--max_steps", 3) / "model")
    assert after.keys() == before.keys() and after["notes.txt"] == b"mine"
    assert all(after[name] != before[name] for name in ("model.safetensors", "segmenter.safetensors"))


def test_an_export_that_is_a_link_stays_one(finetune, classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    (run / "model").symlink_to((run / "model").rename(tmp_path / "elsewhere"))
    before = snapshot(tmp_path / "elsewhere")
    finetune.run(run, "--max_steps", 3)
    assert (run / "model").is_symlink() and snapshot(tmp_path / "elsewhere") != before


def test_a_file_that_a_new_export_needs_the_name_of_is_kept(tmp_path):
    from common.exports import begin_export, replace_export

    for names in (["a", "stale"], ["a", "b"]):
        new = begin_export(tmp_path / "model")
        for name in names:
            (new / name).write_text("ours")
        replace_export(tmp_path / "model")
        if "stale" in names:
            (tmp_path / "model/b").write_text("mine")
    found = {path.name[0] + path.suffix: path.read_text() for path in tmp_path.glob("model/[!.]*")}
    assert found == {"a": "ours", "b": "ours", "b.yours": "mine"}


def test_after_a_rewind_nothing_predicts_with_the_abandoned_model(finetune, tmp_path):
    run = finetune.run(tmp_path / "run", "--keep", 3)
    abandoned = snapshot(run / "model")
    finetune.run(run, "--keep", 3, "--rewind", 2, "--stop_at", 3)
    with pytest.raises(UsageError, match="has no export yet"):
        predict(finetune, run, finetune.photos / "val")
    assert snapshot(run / "checkpoints/rewound-1/model") == abandoned


def killed_at(number, work):
    """Whether `work`, in a fork, came to rename or remove so many files."""
    from benchmarks.drill_outputs import die_at

    if not (child := os.fork()):
        try:
            die_at(number, ROOT)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 1
    return bool(status)


def visible(folder):
    return {name: text for name, text in snapshot(folder).items() if "/." not in f"/{name}"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs forks and signals")
def test_an_export_is_whole_or_absent_after_a_kill_at_any_file(tmp_path):
    from common.exports import begin_export, finish_replacing, replace_export

    def export(folder, files):
        new = begin_export(folder)
        for name, text in files.items():
            (new / name).write_bytes(text)
        replace_export(folder)

    old, new, mine = {"a": b"old", "b": b"old"}, {"a": b"new", "c": b"new"}, {"notes": b"mine"}
    for number in itertools.count(1):
        (folder := tmp_path / str(number) / "model").parent.mkdir()
        export(folder, old)
        (folder / "notes").write_bytes(b"mine")
        if not killed_at(number, partial(export, folder, new)):
            break
        assert visible(folder) in (old | mine, new | mine, new, {})
        finish_replacing(folder)
        assert visible(folder) in (old | mine, new | mine) and os.listdir(folder.parent) == ["model"]
    assert number > 8 and visible(folder) == new | mine


@pytest.mark.skipif(sys.platform != "linux", reason="needs forks and signals")
@pytest.mark.parametrize("source", ["old", "new"])
def test_predictions_are_whole_or_absent_after_a_kill_at_any_file(source, tmp_path):
    from common.run.predictions import Predictions

    def write(folder, source, files):
        predictions = Predictions(folder, tmp_path / "run", source)
        predictions.open()
        for name, text in files.items():
            (predictions.partial / name).parent.mkdir(exist_ok=True)
            (predictions.partial / name).write_bytes(text)
        predictions.publish()

    old = dict.fromkeys(["predictions.csv", "embeddings.npy", "masks/a.png"], b"old")
    new = dict.fromkeys(["predictions.csv", "masks/b.png"], b"new")
    kept = {f"earlier_predictions/1-old/{name}": text for name, text in old.items() if source == "new"}
    for number in itertools.count(1):
        write(folder := tmp_path / str(number), "old", old)
        if not killed_at(number, partial(write, folder, source, new)):
            break
        assert "predictions.csv" not in visible(folder) or visible(folder) in (old, new | kept)
        write(folder, source, new)
        assert visible(folder) == new | kept
    assert number > 8 and visible(folder) == new | kept


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs forks and signals")
def test_exports_and_predictions_survive_a_kill_at_each_file(tmp_path):
    from benchmarks.drill import drill_files

    found = drill_files("finetune", tmp_path, ["export", "predict"])
    assert all(kills >= 10 and not faults for kills, faults in found.values()), found


# Predictions


def test_predictions_for_another_source_are_kept_whole_and_nothing_stale_stays(segment, segmenter, tmp_path):
    out, few = tmp_path / "out", make_scenes(tmp_path / "few", 2, seed=50) / "images"
    predict(segment, segmenter, segment.photos / "val/images", "--predict_to", out)
    masks = {row["file"]: Path(row["mask"]).read_bytes() for row in table(out / "predictions.csv")}
    for _ in range(2):
        predict(segment, segmenter, few, "--predict_to", out)
    assert sorted(os.listdir(out / "predicted_masks")) == ["0.png", "1.png"]
    (kept,) = (out / "earlier_predictions").iterdir()
    assert {row["file"]: Path(row["mask"]).read_bytes() for row in table(kept / "predictions.csv")} == masks
    assert len(masks) == 5 and (kept / "embeddings.npy").exists()


def test_predictions_that_were_corrected_are_kept(finetune, classifier, tmp_path):
    predict(finetune, classifier, finetune.photos / "val", "--predict_to", tmp_path)
    (tmp_path / "predictions.csv").write_text("corrected")
    predict(finetune, classifier, finetune.photos / "val", "--predict_to", tmp_path)
    assert (tmp_path / "earlier_predictions/1-val/predictions.csv").read_text() == "corrected"


def test_a_refused_prediction_claims_and_deletes_nothing(finetune, classifier, tmp_path):
    source = shutil.copytree(finetune.photos / "val", tmp_path / "source")
    (source / "broken.jpg").write_text("no picture")
    predict(finetune, classifier, source, "--predict_to", tmp_path / "out")
    before = snapshot(tmp_path)
    for place in ("out", "new/place"):
        with pytest.raises(UsageError, match="does not exist"):
            predict(finetune, classifier, tmp_path / "nothing", "--predict_to", tmp_path / place)
        with pytest.raises(RunError, match="no readable file"):
            predict(finetune, classifier, source / "broken.jpg", "--predict_to", tmp_path / place)
    assert snapshot(tmp_path) == before and "out/skipped.csv" in before and not (tmp_path / "new").exists()


def test_half_an_index_of_a_killed_prediction_is_cleared_by_the_next(finetune, classifier):
    left = classifier / ".plainloop.samples/.0123456789abcdef.partial"
    left.mkdir(parents=True)
    predict(finetune, classifier, finetune.photos / "val")
    assert not left.exists()


def test_names_of_any_length_get_their_masks(segment, segmenter, tmp_path):
    names = ["写" * 82 + ".jpg", "写" * 82 + ".png", "a" * 251 + ".jpg", "a" * 251 + ".png"]
    for name in names:
        picture(tmp_path / "source" / name)
    predict(segment, segmenter, tmp_path / "source", "--predict_to", tmp_path / "out", "--labels", "folders")
    masks = {row["mask"] for row in table(tmp_path / "out/predictions.csv")}
    assert len(masks) == 4 and all(map(os.path.isfile, masks))


def test_a_listing_replaces_only_an_unchanged_listing(finetune, tmp_path):
    file = tmp_path / "table.csv"
    for _ in range(2):
        call("--data", finetune.photos, "--list_data", file, script=finetune.script)
    for content in (file.read_bytes().replace(b",red", b",rose"), b"file,split,notes\r\na.jpg,train,mine\r\n"):
        file.write_bytes(content)
        with pytest.raises(UsageError, match="would overwrite"):
            call("--data", finetune.photos, "--list_data", file, script=finetune.script)
        assert file.read_bytes() == content


def test_the_segmenters_demo_is_scored_in_its_own_folder(segment, segmenter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = next(line for line in (ROOT / "configs/finetune/demo_segment.yaml").open() if "output_dir" in line)
    shutil.copytree(segmenter, folder.partition(":")[2].strip())
    assert "miou" in call("--task", "segment", "--eval_only", script=segment.script)["final"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_photo_of_48_megapixels_is_segmented_and_scored_in_little_memory(segment, segmenter, tmp_path):
    from helpers import scene

    for folder, name, image in zip(("images", "masks"), ("a.jpg", "a.png"), scene(0), strict=True):
        (tmp_path / folder).mkdir()
        image.resize((8000, 6000), 0).save(tmp_path / folder / name, compress_level=1)
    jobs = [
        ["--predict", tmp_path / "images", "--predict_to", tmp_path / "out"],
        ["--eval_only", "--val_data", tmp_path],
    ]
    program = (
        "import json, re, sys, train_finetune\n"
        "for flags in json.loads(sys.argv[1]): train_finetune.main(flags)\n"
        "print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
    )
    flags = json.dumps([list(map(str, ["--output_dir", segmenter, *job])) for job in jobs])
    output = subprocess.run(
        [sys.executable, "-c", program, flags], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert 1024 * int(output.stdout.split()[-1]) < 1.5e9


# The screen


@pytest.mark.skipif(sys.platform == "win32", reason="has other names and quotes")
def test_a_suggested_command_can_be_pasted(finetune, classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "my run; echo $(id) 'x'")
    with pytest.raises(UsageError) as refusal:
        finetune.run(run, "--max_steps", 3, "--batch_size", 4)
    suggestion = str(refusal.value).partition("(--init_from ")[2].partition(" keeps the weights")[0]
    assert shlex.split(suggestion) == [str(run)]


@pytest.mark.skipif(sys.platform == "win32", reason="has no such names")
def test_escape_codes_in_a_files_name_do_not_reach_the_terminal(finetune, classifier, tmp_path, capsys):
    from common.errors import exit_on_error

    source = tmp_path / "\x1b]0;title\x07"
    picture(source / "good.jpg")
    (source / "\x1b[2J\u202egpj.jpg").write_text("no picture")
    predict(finetune, classifier, source, "--predict_to", tmp_path / "out")
    with pytest.raises(SystemExit), exit_on_error():
        predict(finetune, classifier, source / "nothing")
    shown = "".join(capsys.readouterr())
    assert "\\x1b[2J" in shown and not set(shown) & set("\x1b\x07\u202e")
