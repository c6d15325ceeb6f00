"""train_av.py from flags to files."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import (
    AvRecipe,
    assert_same_weights,
    call,
    exported,
    fork,
    kill_and_resume,
    results,
    rows,
    saved_steps,
    table,
)
from videos import TINTS, make_distinct_videos, write_video

import train_av
from common.checkpoint import read_weights
from common.errors import UsageError
from common.hardware import make_accelerator
from common.run import Run


@pytest.fixture(scope="module")
def distinct(tmp_path_factory):
    """Classes so far apart that rounding does not decide any video's cluster."""
    root = tmp_path_factory.mktemp("distinct")
    make_distinct_videos(root / "train", 7)
    make_distinct_videos(root / "val", 3)
    return AvRecipe(root, teachers=[])


@pytest.fixture(scope="module")
def trained(distinct, tmp_path_factory):
    return distinct.run(tmp_path_factory.mktemp("av") / "run", "--max_steps", 40, "--rounds", 10, "--save_every", 0)


def assert_same_run(a, b):
    assert_same_weights(a, b)
    torch.testing.assert_close(read_weights(a, "labels"), read_weights(b, "labels"), atol=0, rtol=0)
    assert rows(a) == rows(b) and table(a / "clusters.csv") == table(b / "clusters.csv")


def test_it_finds_the_classes_and_writes_the_labels(trained):
    final, labels = results(trained)["final"], table(trained / "clusters.csv")
    assert final["nmi"] > 0.8 > results(trained)["initial"]["nmi"]
    assert min(final[name] for name in ("video_nmi", "audio_nmi", "agreement", "stability", "recall_1")) > 0.6
    assert list(labels[0]) == ["file", "cluster", "confidence"] and len({row["file"] for row in labels}) == 21 + 9
    assert len({(row["file"].split("/")[-2], row["cluster"]) for row in labels}) == 3


def test_predict_uses_the_picture_alone_without_sound(distinct, trained, tmp_path):
    new = shutil.copytree(distinct.photos / "train/high", tmp_path / "new")
    out = shutil.copytree(trained, tmp_path / "run")
    for name, options in [("mute", {"audio": None}), ("silent", {"volume": 0})]:
        write_video(new / f"{name}.mp4", 0.5, fps=50, codec="mpeg4", tint=TINTS["high"], **options)
    (new / "broken.mp4").write_bytes(b"no video")
    call("--output_dir", out, "--predict", new, script=distinct.script)
    predictions, embeddings = table(out / "predictions.csv"), np.load(out / "embeddings.npy")
    expected = next(row for row in table(out / "clusters.csv") if row["file"].endswith("high/0.mp4"))
    assert [row["cluster"] for row in predictions] == [expected["cluster"]] * 9
    assert embeddings[:, 16:].any(axis=1).tolist() == [True] * 7 + [False] * 2 and embeddings[:, :16].any(axis=1).all()
    assert [row["file"] for row in table(out / "skipped.csv")] == [str(new / "broken.mp4")]

    snippet = re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.DOTALL)[1]
    for video in (expected["file"], str(new / "mute.mp4")):
        exec(snippet, names := {"folder": out / "model", "video": video})
        assert names["cluster"] == int(expected["cluster"])


def test_eval_only_repeats_the_final_scores(av, trained, capsys):
    call("--output_dir", trained, "--eval_only", script=av.script)
    final = {name: value for name, value in results(trained)["final"].items() if name != "stability"}
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(final)


def test_a_messy_unlabelled_folder(av, tmp_path):
    folder = shutil.copytree(av.photos / "train/low", tmp_path / "videos")
    write_video(folder / "mute.mp4", audio=None)
    write_video(folder / "silent.mkv", volume=0)
    write_video(folder / "short portrait.MOV", seconds=0.1, size=(24, 48))
    (folder / "cut.mp4").write_bytes((folder / "1.mp4").read_bytes()[:2000])
    flags = ["--data", folder, "--val_data", av.photos / "val/low", "--heads", 1, "--head", "linear", "--colour_jitter"]
    out = av.run(tmp_path / "run", *flags)
    assert {row["file"].split("/")[-1] for row in table(out / "skipped.csv")} == {"cut.mp4"}
    assert len(table(out / "clusters.csv")) - 3 == 10 == (read_weights(out, "labels")["of_videos"] >= 0).sum()
    assert results(out)["final"].keys() == {"balance", "agreement", "stability"}
    assert all(row["loss"] > 0 for row in rows(out)[1:])
    with pytest.raises(UsageError, match="--clusters 10 is more than the 9 usable"):
        av.run(tmp_path / "ten", *flags, "--clusters", 10, "--needs_sound")
    with pytest.raises(UsageError, match="--clusters 50 is more than the 11 usable"):
        av.run(tmp_path / "fifty", *flags, "--clusters", 50)


def test_classes_play_no_part_in_training(av, tmp_path):
    files = sorted(av.photos.glob("train/*/*"))
    (tmp_path / "list.csv").write_text("\n".join(["video", *map(str, files)]))
    unlabelled = av.run(tmp_path / "a", "--data", tmp_path / "list.csv", "--val_data", av.photos / "val")
    assert_same_weights(unlabelled, av.run(tmp_path / "b"))


def test_a_data_set_of_videos_trains_like_the_folder(av, tmp_path):
    import datasets
    import pyarrow as pa

    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(av.photos.glob("train/*/*"))]
    info = datasets.DatasetInfo(features=datasets.Features({"video": datasets.Video()}))
    datasets.Dataset(pa.table({"video": cells}), info=info).to_parquet(tmp_path / "videos.parquet")
    packed = av.run(tmp_path / "a", "--data", tmp_path / "videos.parquet", "--val_data", av.photos / "val")
    assert_same_weights(packed, av.run(tmp_path / "b"))


def test_a_round_sees_each_video_once_in_fresh_views_and_aligns_the_sound(av, tmp_path, monkeypatch):
    passes, collect = [], Run.collect

    def noted(run, clips, read, purpose=()):
        found = collect(run, clips, read, purpose=purpose)
        if "relabel" in purpose:
            passes.append(found)
        return found

    monkeypatch.setattr(Run, "collect", noted)
    monkeypatch.setattr(train_av, "alignment", lambda *_: torch.tensor([2, 0, 1]))
    aligned = av.run(tmp_path / "a", "--lr", 0, "--max_steps", 2)
    assert [rows["index"].tolist() for rows in passes] == [list(range(21))] * 4  # two rounds of two groups
    assert not passes[0]["video"].equal(passes[1]["video"])
    plain = exported(av.run(tmp_path / "b", "--lr", 0, "--max_steps", 2, "--align", "false"))
    for name, x in exported(aligned).items():
        assert x.equal(plain[name][[2, 0, 1]] if re.match(r"audio_heads\.\d\.5", name) else plain[name])


@pytest.mark.parametrize("during", ["warm-up", "the first round", "a later round"])
def test_a_stop_in_the_middle_of_a_pass_changes_nothing(av, tmp_path, monkeypatch, capsys, during):
    whole, batches = av.run(tmp_path / "whole"), Run.batches
    target = {"warm-up": (), "the first round": ("relabel", 0, 1), "a later round": ("relabel", 2, 1)}[during]

    def interrupted(run, samples, batch_size=None, purpose=()):
        for batch in batches(run, samples, batch_size, purpose):
            yield batch
            if tuple(purpose) == target:
                signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "batches", interrupted)
        out = av.run(tmp_path / "broken", "--save_every", 0)
    assert "stopped by a signal" in capsys.readouterr().out and saved_steps(out) == list(target[1:2])
    assert_same_run(whole, av.run(out, "--save_every", 0))


def test_resume_on_every_step_with_other_workers(av, tmp_path):
    for step in range(1, 7):
        out = av.run(tmp_path / "broken", "--stop_at", step, "--save_every", 0, "--workers", int(step == 2))
    assert read_weights(out, "labels")["rounds"] == 3
    assert_same_run(av.run(tmp_path / "whole"), out)


def test_a_killed_run_on_two_processes_ends_bit_identical(av, tmp_path):
    def flags(out):
        return av.flags(out, "--max_steps", 24, "--rounds", 10, "--heads", 3, "--batch_size", 5)

    whole, out = tmp_path / "whole", tmp_path / "broken"
    fork(flags(whole), 2, script=av.script)
    kill_and_resume(flags(out), out, after=6, script=av.script)
    assert_same_run(whole, out)
    assert results(out)["processes"] == 2 and (read_weights(out, "labels")["of_videos"] >= 0).all()


def test_labels_do_not_depend_on_the_process_count_or_on_sharding(av, tmp_path):
    flags = ["--bn_warmup", 0, "--max_steps", 1, "--heads", 3]
    one, program = av.run(tmp_path / "one", *flags), av.script.parent / "tests/programs/sharded.py"
    fork([av.script, *av.flags(tmp_path / "two", *flags)], 2, script=program)
    assert read_weights(tmp_path / "two", "labels")["of_videos"].equal(read_weights(one, "labels")["of_videos"])


def test_a_warm_start_keeps_the_encoders_when_the_clusters_change(av, trained, tmp_path):
    out = av.run(tmp_path, "--init_from", trained / "model", "--clusters", 4, "--freeze", "video", "--max_steps", 2)
    assert exported(out)["video.0.weight"].equal(exported(trained)["video.0.weight"])
    assert len(exported(out)["video_heads.0.5.bias"]) == 4


def test_a_finished_run_starts_another_from_its_export_and_a_stopped_one_from_its_checkpoint(av, tmp_path):
    flags, name = ["--eval_every", 2, "--average_best", 3, "--audio_mean", 3, "--retrieval_clips", 0], "video.0.weight"

    def started(out):
        out = av.run(out, "--init_from", source, "--lr", 0, "--max_steps", 1, "--retrieval_clips", 0)
        assert train_av.load_model(out / "model").cfg.audio_mean == 3
        return exported(out)[name]

    source = av.run(tmp_path / "source", *flags)
    assert started(tmp_path / "a").equal(exported(source)[name])
    assert not read_weights(source)[name].equal(exported(source)[name])
    av.run(source, *flags, "--max_steps", 9, "--stop_at", 7)  # its earlier export is still there
    assert started(tmp_path / "b").equal(read_weights(source)[name])


def test_someone_elses_clusters_are_not_overwritten(av, tmp_path):
    (tmp_path / "clusters.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"holds clusters\.csv"):
        av.run(tmp_path)


def test_bf16_on_a_cpu_gives_the_picture_encoder_its_true_gradients():
    """Two frames are left after the first layer, which is where PyTorch's bf16 kernel goes wrong."""
    make_accelerator(train_av.Config())
    model = train_av.SeLaVi(train_av.Config(video_model="small", audio_model="small", width=16, audio_mask=0))
    batch = {"video": torch.randint(256, (7, 3, 4, 16, 16)), "wave": torch.randn(7, 8000), "hidden": None}

    def gradients(low):
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            out = model(batch, logits=False)
        return torch.autograd.grad(out["video"].float().square().sum(), list(model.video.parameters()))

    for low, exact in zip(gradients(True), gradients(False), strict=True):
        assert (low - exact).norm() < 0.3 * exact.norm()
