"""What train_av.py chooses by itself: its settings, the step that it exports, and when to give up."""

import shutil
from dataclasses import asdict, fields

import pytest
import torch
from helpers import ROOT, AvRecipe, call, results, rows, table
from videos import make_distinct_videos, write_video

import train_av
from common.config import RunConfig, parse
from common.errors import RunError
from readers.index import Index
from readers.samples import Sample
from readers.sources import read_source
from readers.splits import Splits
from readers.video import VIDEO_EXTENSIONS

DINO, WHISPER = "facebook/dinov2-small", "openai/whisper-tiny"
EVERYDAY = {"video_model": DINO, "audio_model": WHISPER, "freeze": ["video", "audio"], "max_steps": 600}
SMALL = {"video_model": "small", "audio_model": "small", "frames": 10, "epochs": 60, "freeze": []}
PAPER = {"video_model": "r2plus1d_18", "audio_model": "resnet9", "optimizer": "sgd", "freeze": []}


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    for kind, options in {"short": {"seconds": 0.5}, "long": {"seconds": 2}, "mute": {"audio": None}}.items():
        write_video(root / f"{kind}.mp4", **{"seconds": 0.5, "codec": "mpeg4", **options})

    def settings(kind, count, device, *flags, classes=0):
        (video,) = read_source(str(root / f"{kind}.mp4"), VIDEO_EXTENSIONS)
        train = Index.of(Sample(video.name, video.store, str(i % classes) if classes else None) for i in range(count))
        cfg = parse(train_av.Config, [str(flag) for flag in ["--data", root, "--output_dir", root / "run", *flags]])
        train_av.choose_settings(cfg, Splits(train, train[:0], []), torch.device(device))
        return cfg

    return settings


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (("long", 300, "cpu"), EVERYDAY | {"needs_sound": False, "scan_seconds": 1, "clusters": 10}),
        (("long", 300, "cuda"), EVERYDAY),
        (("long", 10_000, "cpu"), EVERYDAY),
        (("long", 10_000, "cuda"), PAPER | {"needs_sound": False, "scan_seconds": 1}),
        (("short", 300, "cpu"), SMALL),
        (("mute", 300, "cpu"), EVERYDAY),
        (("short", 9, "cpu"), EVERYDAY | {"clusters": 4}),
        (("long", 300, "cpu", "--epochs", 3, "--clusters", 7), EVERYDAY | {"max_steps": None, "clusters": 7}),
        (("short", 300, "cpu", "--video_model", "a/b"), EVERYDAY | {"video_model": "a/b"}),
        (("long", 300, "cpu", "--video_model", "a/b", "--audio_model", "small"), {"freeze": ["video"]}),
        (("long", 300, "cpu", "--video_model", "r2plus1d_18"), PAPER),
    ],
)
def test_the_settings_suit_the_videos_the_machine_and_what_is_given(chosen, case, expected):
    assert expected.items() <= asdict(chosen(*case)).items()


def test_the_choice_is_said_and_classes_give_the_number_of_clusters(chosen, capsys):
    assert chosen("short", 300, "cpu", classes=23).clusters == 23
    assert "chosen for 300 short clips with sound, as in configs/av/cpu.yaml: --" in capsys.readouterr().out


def test_the_papers_config_leaves_nothing_of_the_method_open(chosen):
    cfg = chosen("short", 300, "cpu", "--config", ROOT / "configs/av/selavi.yaml", classes=5)
    own = {field.name for field in fields(cfg)} - {field.name for field in fields(RunConfig)}
    # The statistics follow --init_from, and the rest has no part in training these encoders.
    assert own & cfg.unset == {"audio_mean", "audio_std", "width", "segments", "probe_samples"}
    paper = PAPER | {"clusters": 309, "needs_sound": True, "scan_seconds": 0, "max_steps": None, "epochs": 200}
    paper |= {"frames": 30, "fps": 30, "min_zoom": 128 / 112, "max_zoom": 160 / 112, "mel_bands": 257, "sharpness": 20}
    assert paper.items() <= asdict(cfg).items()


def test_a_warm_start_brings_its_encoders_and_its_clips(chosen):
    cfg = chosen("long", 300, "cpu", "--init_from", ROOT / "tests/stored/av/model")
    assert (cfg.video_model, cfg.width, cfg.frames, cfg.sample_rate, cfg.clusters) == ("small", 8, 4, 8000, 2)


@pytest.fixture(scope="module")
def three_splits(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    videos = make_distinct_videos(root / "train", 12)
    for split, numbers in [("val", (7, 8)), ("test", (9, 10, 11))]:
        for file in [file for number in numbers for file in videos.glob(f"*/{number}.mp4")]:
            (root / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.move(file, root / split / file.parent.name)
    return AvRecipe(root, teachers=[])


def wreck(monkeypatch, after, value):
    """From that many updates on, every weight has that value."""
    updates = []

    def set_lr(optimizer, lr):
        updates.append(lr)
        for group in optimizer.param_groups:
            group["lr"] = lr if len(updates) <= after else 0.0
            for parameter in group["params"] if len(updates) > after else ():
                parameter.data.fill_(value)

    monkeypatch.setattr(train_av, "set_lr", set_lr)


def clusters_of_classes(out):
    return {(row["file"].split("/")[-2], row["cluster"]) for row in table(out / "clusters.csv")}


def test_the_best_step_gives_the_clusters_and_the_test_split_the_verdict(three_splits, tmp_path, monkeypatch):
    wreck(monkeypatch, 40, 0.0)
    flags = ["--export", "best", "--max_steps", 50, "--rounds", 11, "--eval_every", 20, "--save_every", 0]
    out = three_splits.run(tmp_path / "run", *flags, "--stop_early", "false")
    found, log = results(out), {row["step"]: row for row in rows(out)}
    step = found["exported_step"]
    assert step in (20, 40) and log[50]["nmi"] == 0 and found["final"]["nmi"] > 0.8
    assert found["final"]["stability"] == pytest.approx(log[step]["stability"]) != log[50]["stability"]
    assert (found["verdict"]["split"], found["verdict"]["samples"]) == ("test", 9)
    assert len(table(out / "clusters.csv")) == 36 and len({c for _, c in clusters_of_classes(out)}) == 3
    scored = call("--output_dir", out, "--eval_only", script=three_splits.script)["final"]
    assert scored | {"stability": found["final"]["stability"]} == pytest.approx(found["final"])
    one_class = three_splits.photos / "val/low"  # and not the test split of --data, which has three
    scored = call("--output_dir", out, "--eval_only", "--val_data", one_class, script=three_splits.script)["final"]
    assert scored.get("nmi") != pytest.approx(found["final"]["nmi"])


@pytest.mark.parametrize(("value", "after", "reason"), [(0.0, 60, "one cluster"), (float("nan"), 51, "not finite")])
def test_without_labels_a_collapse_ends_the_run_with_its_last_sound_step(
    three_splits, tmp_path, monkeypatch, value, after, reason
):
    wreck(monkeypatch, after, value)
    flags = ["--labels", "none", "--export", "best", "--max_steps", 156, "--rounds", 13, "--eval_every", 50]
    with pytest.raises(RunError, match=f"step 50 is exported, but .*{reason}"):
        three_splits.run(tmp_path, *flags, "--save_every", 0, "--log_every", 50)
    assert results(tmp_path)["verdict"]["outcome"] == "unknown"
    assert len({cluster for _, cluster in clusters_of_classes(tmp_path)}) == 3
