"""train_av.py with pretrained encoders, whole videos, and videos without sound."""

import re
import shutil
from urllib.parse import unquote

import av as pyav
import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, exported, fork, results, table
from recognisers import save_ctc, save_whisper
from safetensors.torch import load_file

import train_av
from common.errors import UsageError
from recipes.av.encoders import Frames, Speech

SCENES = {"red": ((220, 30, 30), 300), "green": ((30, 200, 30), 900), "blue": ((30, 30, 220), 2700)}


def film(path, scenes, seed=0, sound=True):
    """`scenes` has a name for each second."""
    rng = np.random.RandomState(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pyav.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=5, width=32, height=32)
        track, packets = container.add_stream("aac", rate=16_000, layout="mono") if sound else None, []
        for name in np.repeat(scenes, 5):
            pixels = np.clip(SCENES[name][0] + rng.randint(-25, 25, (32, 32, 3)), 0, 255).astype(np.uint8)
            packets += video.encode(pyav.VideoFrame.from_ndarray(pixels))
        if track:
            hertz = np.repeat([SCENES[name][1] + seed for name in scenes], 16_000)
            wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(len(hertz)) / 16_000)
            frame = pyav.AudioFrame.from_ndarray(wave[None].astype(np.float32), format="fltp", layout="mono")
            frame.sample_rate, frame.pts = 16_000, 0
            packets += [*track.encode(frame), *track.encode()]
        container.mux(sorted([*packets, *video.encode()], key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny_teachers):
    """Classes of unequal size. A third of the videos have no audio track."""
    root = tmp_path_factory.mktemp("everyday")
    for name, count in zip(SCENES, (12, 6, 6), strict=True):
        for i in range(count):
            film(root / f"data/{name}/{i} #?.mp4", [name] * (1 + i % 2), i, sound=i % 3 > 0)
    models = [
        "--video_model",
        shutil.copytree(tiny_teachers[1], root / "eye"),
        "--audio_model",
        save_whisper(root / "ear"),
    ]
    sizes = ["--image_size", 32, "--clusters", 3, "--batch_size", 8, "--max_steps", 60, "--lr", 0.02, "--workers", 0]
    return [
        "--config",
        ROOT / "configs/av/everyday.yaml",
        "--data",
        root / "data",
        "--val_share",
        0.25,
        *models,
        *sizes,
    ]


def run(out, *flags):
    call(*flags, "--output_dir", out, script=ROOT / "train_av.py")
    return out


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    frames, forward = [], Frames.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Frames, "forward", lambda self, video: frames.append(len(video)) or forward(self, video))
        return run(tmp_path_factory.mktemp("everyday") / "run", *flags), sum(frames)


def test_every_video_is_sorted_and_encoded_once(trained):
    out, encoded = trained
    labels = table(out / "clusters.csv")
    assert len(labels) == 24 and len({(row["file"].split("/")[-2], row["cluster"]) for row in labels}) == 3
    assert len({row["cluster"] for row in labels}) == 3 and not table(out / "skipped.csv")
    assert results(out)["final"]["nmi"] == results(out)["baselines"]["k-means"]["nmi"] == pytest.approx(1)
    assert encoded == 36 + 2 * 6 + 2  # each second; the export's check of both models; and one for each, when built
    links = re.findall(r'<a href="(\./[^"]+)"', page := (out / "report.html").read_text())
    assert "k-means" in page and len(links) == 8 + 6 + 6 and all((out / unquote(link)).is_file() for link in links)


def test_a_video_is_what_most_of_it_is_and_its_scenes_are_segments(trained, flags, tmp_path):
    out = shutil.copytree(trained[0], tmp_path / "run")
    cluster = {row["file"].split("/")[-2]: row["cluster"] for row in table(out / "clusters.csv")}
    film(tmp_path / "new/a.mp4", ["red"] * 4 + ["blue"] * 2 + ["red"] * 4)
    film(tmp_path / "new/b.mp4", ["green"] * 2, sound=False)
    eye = flags[flags.index("--video_model") + 1]
    eye.rename(tmp_path / "away")  # the export stands alone
    try:
        run(out, "--predict", tmp_path / "new", "--segments")
    finally:
        (tmp_path / "away").rename(eye)
    mixed, silent = table(out / "predictions.csv")
    assert (mixed["cluster"], silent["cluster"]) == (cluster["red"], cluster["green"])
    assert float(mixed["confidence"]) == pytest.approx(0.8, abs=0.06)
    segments = [
        (row["file"][-5], float(row["start"]), float(row["end"]), row["cluster"]) for row in table(out / "segments.csv")
    ]
    expected = [("a", 0, 4, "red"), ("a", 4, 6, "blue"), ("a", 6, 10, "red"), ("b", 0, 2, "green")]
    assert segments == [
        (file, pytest.approx(a, abs=0.55), pytest.approx(b, abs=0.55), cluster[c]) for file, a, b, c in expected
    ]
    run(out, "--predict", tmp_path / "new", "--scan_seconds", 0)
    assert table(out / "predictions.csv")[0]["cluster"] == cluster["blue"]
    assert str(eye.parent) not in (out / "model/config.json").read_text() + (out / "model/README.md").read_text()
    with pytest.raises(UsageError, match="Add --predict"):
        run(out, *flags, "--segments")


def test_a_resume_is_exact_and_two_processes_sort_alike(trained, flags, tmp_path):
    run(tmp_path / "run", *flags, "--stop_at", 25, "--workers", 1)
    assert_same_weights(run(tmp_path / "run", *flags), trained[0])
    fork([*flags, "--output_dir", tmp_path / "two"], 2, script=ROOT / "train_av.py")
    assert [row["cluster"] for row in table(tmp_path / "two/clusters.csv")] == [
        row["cluster"] for row in table(trained[0] / "clusters.csv")
    ]


@pytest.mark.parametrize("ear", ["picture", "waveform"])
def test_pretrained_encoders_can_train_and_keep_their_statistics(flags, tiny_teachers, tmp_path, ear):
    model = tiny_teachers[0] if ear == "picture" else save_ctc(tmp_path / "ear")
    changes = ["--audio_model", model, "--freeze", "--max_steps", 2, "--bn_warmup", 1, "--lr", 1e-3, "--rounds", 2]
    changes += ["--export", "last"]  # two steps need not beat the start
    out = run(tmp_path / "run", *flags, *changes, "--marginals", "uniform", "--mel_bands", 32, "--retrieval_clips", 1)
    before, after = load_file(f"{tiny_teachers[1]}/model.safetensors"), exported(out)
    same = {name for name, x in before.items() if after[f"video.net.model.{name}"].equal(x)}
    assert same == {name for name in before if "running" in name or "num_batches" in name}
    assert train_av.load_model(out / "model").audio.width == {"picture": 24, "waveform": 16}[ear]


def test_flags_that_pretrained_encoders_ignore_are_named(flags, tmp_path, capsys):
    changes = ["--motion_only", "--grey", 0.5, "--stop_at", 1]
    run(tmp_path / "frozen", *flags, *changes)
    assert "encoders ignore --motion_only, --grey\n" in capsys.readouterr().out
    run(tmp_path / "training", *flags, *changes, "--freeze", "audio")
    assert "encoders ignore --motion_only\n" in capsys.readouterr().out


def test_whisper_without_padding_is_whisper(tmp_path):
    encoder, wave = Speech(save_whisper(tmp_path / "ear"), 16_000, 1), 3000 * torch.randn(1, 30 * 16_000)
    x = encoder.extractor(wave[0].numpy() / 32768, sampling_rate=16_000, return_tensors="pt").input_features
    expected = torch.nn.functional.layer_norm(encoder.net(x).last_hidden_state.mean(dim=1), [8])
    torch.testing.assert_close(encoder(wave)[..., 0], expected)
    with pytest.raises(UsageError, match="--sample_rate 16000"):
        Speech(str(tmp_path / "ear"), 24_000, 1)
