"""--accept_changes and --rewind."""

import random
import re
import shutil

import pyarrow as pa
import pytest
import torch
from helpers import (
    assert_same_weights,
    exported,
    fork,
    make_photos,
    picture,
    results,
    rows,
    saved_steps,
    snapshot,
    table,
)

import train_contrast
import train_moe
from common.checkpoint import read_weights
from common.errors import RunError, UsageError
from common.run.saver import Saver
from readers.index import as_column
from readers.ledger import Ledger, entries


@pytest.fixture(scope="module")
def finished(moe, tmp_path_factory):
    return moe.run(tmp_path_factory.mktemp("finished"))


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def restored(monkeypatch):
    """The state of the latest launch, just after it was restored."""
    state, restore = {}, Saver.restore

    def note(saver, checkpoint):
        restore(saver, checkpoint)
        modules = {key: thing for key, thing in saver.state.items() if isinstance(thing, torch.nn.Module)}
        state.update({key: {name: x.clone() for name, x in each.state_dict().items()} for key, each in modules.items()})

    monkeypatch.setattr(Saver, "restore", note)
    return state


def listed(recipe, out, *flags):
    """Each file's split, as the run in `out` would have it."""
    recipe.run(out, *flags, "--list_data", out.parent / "listed.csv")
    found = {row["file"]: row["split"] for row in table(out.parent / "listed.csv")}
    (out.parent / "listed.csv").unlink()
    return found


# Settings


def test_a_new_rate_goes_on_with_the_optimizers_state_and_is_recorded(moe, finished, tmp_path):
    out = moe.run(tmp_path, "--stop_at", 4)
    with pytest.raises(UsageError, match=r"--lr was 0.001, now 0.002\. Undo that, add --accept_changes"):
        moe.run(out, "--lr", 2e-3)
    with pytest.raises(
        UsageError, match=r": --top_k was 1, now 2\. --accept_changes does not cover this.*config\.yaml"
    ):
        moe.run(out, "--lr", 2e-3, "--top_k", 2, "--accept_changes")
    changed = ["--lr", 2e-3, "--seed", 1, "--clip_grad", 1, "--weight_decay", 0]
    moe.run(out, *changed, "--accept_changes", "--stop_at", 5)
    moe.run(out, *changed)
    assert rows(out)[:5] == rows(finished)[:5] and rows(out)[5]["lr"] == pytest.approx(2 * rows(finished)[5]["lr"])
    assert {x.item() for name, x in read_weights(out, "optimizer").items() if name.endswith("head.fc.bias/step")} == {6}
    changes = results(out)["changes"]
    assert {each["text"].split()[0] for each in changes} == set(changed[::2])
    assert [each["step"] for each in changes] == [4] * 4 and "accept_changes" not in (out / "config.yaml").read_text()
    assert re.search(r'<line class="mark"[^>]*><title>--lr was 0.001, now 0.002', (out / "report.html").read_text())


def test_evaluation_settings_may_change_and_an_edited_script_is_pointed_out(contrast, tmp_path, capsys):
    script, out = shutil.copy(contrast.script, tmp_path), tmp_path / "run"
    contrast.run(out, "--stop_at", 2)
    with open(script, "rb+") as file:  # as Windows checks it out
        text = file.read().replace(b"\n", b"\r\n")
        file.seek(0)
        file.write(text)
    assert "edited" not in fork(contrast.flags(out, "--probe_samples", 9, "--stop_at", 3), script=script)
    with open(script, "a") as file:
        file.write("\n# mine\n")
    assert "the script was edited after step 3" in fork(contrast.flags(out, "--stop_at", 4), script=script)


# Data


@pytest.mark.parametrize("seed", range(20))
def test_each_training_sample_finds_its_earlier_position(seed):
    rng = random.Random(seed)
    before, now = ([f"{rng.randrange(12)}.jpg" for _ in range(rng.randrange(1, 15))] for _ in range(2))

    def ledger(names):
        parts = {"val": ["held.jpg"], "train": names}.items()
        return pa.concat_tables(
            entries(split, as_column(each), [1] * len(each), as_column(each)) for split, each in parts
        )

    found = Ledger(lambda: ledger(now)).compare(ledger(before), ledger(now))
    used = [position for position in found.earlier if position >= 0]
    assert len(found.earlier) == len(now) and len(set(used)) == len(used) and not found.leaked
    assert all(before[position] == name for position, name in zip(found.earlier, now, strict=True) if position >= 0)
    assert len(used) == sum(min(before.count(name), now.count(name)) for name in set(now))


def test_changed_files_are_named_and_a_bank_follows_its_pictures(contrast, tmp_path, restored):
    data, out = make_photos(tmp_path / "data", 12), tmp_path / "run"
    (data / "green/3.jpg").write_text("broken")
    flags = ["--data", data, "--method", "insdis", "--val_share", 0.25, "--max_steps", "none", "--epochs", 3]
    contrast.run(out, *flags, "--batch_size", 9, "--stop_at", 4)
    flags += ["--batch_size", 9]
    before, bank = listed(contrast, out, *flags), read_weights(out, "memory")["rows"]
    trained, held = ([file for file in before if before[file] == split] for split in ("train", "val"))
    assert [row["file"] for row in table(out / "skipped.csv")] == [str(data / "green/3.jpg")]

    picture(data / "green/3.jpg")
    picture(data / "blue/0 new.jpg")
    (tmp_path / "aside").mkdir()
    for file in [*[file for file in trained if "green/3" not in file][:2], held[0]]:
        shutil.move(file, tmp_path / "aside" / file.replace("/", "_"))
    untouched = snapshot(out)
    with pytest.raises(
        UsageError, match=r"added blue/0 new.jpg; removed blue/.*; changed green/3.jpg.*--accept_changes"
    ):
        contrast.run(out, *flags)
    assert snapshot(out) == untouched

    contrast.run(out, *flags, "--accept_changes", "--stop_at", 5)
    now = listed(contrast, out, *flags)
    assert [file for file in now if now[file] == "val"] == held[1:]
    for position, file in enumerate(file for file in now if now[file] == "train"):
        row = restored["memory"]["rows"][:, position]
        assert row.equal(bank[:, trained.index(file)]) if file in trained else (bank[0] @ row[0]).max() < 0.9
    assert results(out)["total_steps"] == 6, "an epoch has two steps now, and had three"
    assert table(out / "skipped.csv") == []

    shutil.move(tmp_path / "aside" / held[0].replace("/", "_"), held[0])  # it returns to where it was
    contrast.run(out, *flags, "--accept_changes")
    assert [file for file, split in listed(contrast, out, *flags).items() if split == "val"] == held
    assert [change["step"] for change in results(out)["changes"]] == [4, 5]
    assert "validation data has changed" in results(out)["verdict"]["summary"]


def test_a_queue_that_shrinks_keeps_its_newest_keys():
    queue, shorter = train_contrast.Queue(1, 5, 1), train_contrast.Queue(1, 3, 1)
    for key in range(7):
        queue.write(torch.tensor([[[float(key)]]]))
    shorter.load_state_dict(shorter.carry_over(queue.state_dict(), None))
    shorter.write(torch.tensor([[[7.0]]]))
    assert sorted(shorter.rows.flatten().tolist()) == [5, 6, 7]


def test_labels_follow_their_videos(av, tmp_path, restored):
    data, out = shutil.copytree(av.photos, tmp_path / "data"), tmp_path / "run"
    av.run(out, "--data", data, "--stop_at", 3)
    labels, videos = read_weights(out, "labels")["of_videos"], sorted(data.glob("train/*/*"))
    shutil.move(videos[1], videos[-1].with_stem("z"))
    av.run(out, "--data", data, "--accept_changes", "--stop_at", 4)
    assert restored["labels"]["of_videos"].tolist() == [labels[0].tolist(), *labels[2:].tolist(), [-1, -1]]


def test_speech_keeps_its_held_out_utterances_and_its_vocabulary(asr, tmp_path):
    data, out = shutil.copytree(asr.photos / "train", tmp_path / "data"), tmp_path / "run"
    flags, (manifest,) = ["--data", data, "--val_share", 0.2, "--dev_share", 0.2], data.glob("*.csv")
    header, *lines = manifest.read_text().splitlines()
    manifest.write_text("\n".join([header, *lines[:14]]))
    asr.run(out, *flags, "--stop_at", 2)
    before = listed(asr, out, *flags)
    manifest.write_text("\n".join([header, *lines]))
    asr.run(out, *flags, "--accept_changes", "--stop_at", 3)
    now = listed(asr, out, *flags)
    assert len(now) == 24 and now == dict.fromkeys(now, "train") | before
    assert listed(asr, tmp_path / "new", *flags) != now, "a new run would hold out others"
    manifest.write_text("\n".join([header, lines[0] + "ø", *lines[1:]]), encoding="utf-8")
    with pytest.raises(UsageError, match="the vocabulary has different characters"):
        asr.run(out, *flags, "--accept_changes")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("val/red/0.jpg", "train/green/x/0.jpg", "would train on what was held out: train/green/x/0.jpg"),
        ("train/red", "train/azure", "was built for its earlier classes"),
    ],
)
def test_what_cannot_be_accepted(moe, out, tmp_path, source, target, message):
    data = shutil.copytree(moe.photos, tmp_path / "data")
    (data / target).parent.mkdir(exist_ok=True)
    (data / source).rename(data / target)
    with pytest.raises(UsageError, match=message):
        moe.run(out, "--data", data, "--accept_changes")


def test_a_run_without_a_ledger_gets_one_from_a_launch_on_its_own_data(moe, out, tmp_path):
    shutil.rmtree(out / ".plainloop.samples")
    picture(shutil.copytree(moe.photos, tmp_path / "data") / "train/red/new.jpg")
    changed = ["--data", tmp_path / "data", "--accept_changes", "--max_steps", 8]
    with pytest.raises(UsageError, match="no list of its earlier files"):
        moe.run(out, *changed)
    moe.run(out, "--max_steps", 7)
    assert "added train/red/new.jpg" in results(moe.run(out, *changed))["changes"][0]["text"]


def test_moved_data_does_not_count_its_bad_files_twice(moe, tmp_path):
    data = shutil.copytree(moe.photos, tmp_path / "data")
    for number in range(5):  # of 69, and the limit is a tenth
        (data / f"train/red/{number}.jpg").write_text("broken")
    out = moe.run(tmp_path / "run", "--data", data, "--max_steps", 10, "--stop_at", 5)
    moe.run(out, "--data", data.rename(tmp_path / "moved"), "--max_steps", 10)
    assert [row["file"] for row in table(out / "skipped.csv")] == [
        str(tmp_path / f"moved/train/red/{number}.jpg") for number in range(5)
    ]


# Rewinding


def test_a_rewind_sets_later_checkpoints_aside_and_happens_once(moe, finished, out, capsys):
    with pytest.raises(UsageError, match=r"no checkpoint of step 3\. Choose one of 2, 4, 6"):
        moe.run(out, "--rewind", 3)
    with pytest.raises(UsageError, match="--lr was"):
        moe.run(out, "--rewind", 2, "--lr", 0.1)
    assert snapshot(out) == snapshot(finished)
    moe.run(out, "--rewind", 2, "--stop_at", 3)
    assert saved_steps(out) == [2, 3] and not results(out)["finished"] and rows(out) == rows(finished)[:4]
    aside = out / "checkpoints/rewound-1"
    assert snapshot(aside / "step-6") == snapshot(finished / "checkpoints/step-6") and rows(aside) == rows(finished)
    shutil.rmtree(aside)
    moe.run(out, "--rewind", 2, "--keep", 1)
    assert "resuming from step 3" in capsys.readouterr().out
    assert_same_weights(out, finished)
    assert [(change["step"], change["kind"]) for change in results(out)["changes"]] == [(2, "rewind")]
    assert saved_steps(moe.run(out, "--rewind", 2)) == [4, 6], "although step 2 has been pruned"


def test_the_same_command_completes_a_rewind_that_was_cut_short(moe, finished, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("common.run.folder.write_json", lambda *_: 1 / 0)
        moe.run(out, "--rewind", 2)
    moe.run(out, "--rewind", 2)
    assert rows(out) == rows(finished) and results(out)["changes"][0]["kind"] == "rewind"


def test_the_divergence_message_gives_a_command_that_recovers(moe, tmp_path, monkeypatch):
    rate, flags = train_moe.learning_rate, ["--max_steps", 8]

    def too_high(cfg, step, total):
        return 1e30 if step == 3 and cfg.lr > 5e-4 else rate(cfg, step, total)

    monkeypatch.setattr(train_moe, "learning_rate", too_high)
    with pytest.raises(RunError, match="non-finite") as error:
        moe.run(tmp_path, *flags)
    advice = str(error.value).partition("add: ")[2].split()
    assert saved_steps(tmp_path) == [2, 4] and advice[:2] == ["--rewind", "2"]
    fork(moe.flags(tmp_path, *flags, *advice), 2, script=moe.script)
    assert results(tmp_path)["finished"] and all(x.float().abs().max() < 10 for x in exported(tmp_path).values())
    assert [change["kind"] for change in results(tmp_path)["changes"]] == ["rewind", "setting"]
