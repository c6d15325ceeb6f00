"""Decoding videos as they come: what is seen and heard, and when."""

import io
import random
import shutil
import tracemalloc

import av
import numpy as np
import pytest
import torch
from videos import write_video

from common.errors import Unreadable
from readers.augment import Jitter
from readers.clips import ClipAugment, ClipCache, ClipFormat, ClipSet
from readers.sources import read_source
from readers.video import VIDEO_EXTENSIONS, Recording, to_sdr

SECOND = ClipFormat(frames=25, fps=25, size=24, audio_seconds=1, sample_rate=8000)


def clip(path, form=SECOND, **options):
    return ClipSet(read_source(str(path), VIDEO_EXTENSIONS), form, **options)[0]


def brightness(item):
    return item["video"][:, :, 12:, 12:].float().mean(dim=(0, 2, 3))


def frame_numbers(item):
    return (brightness(item) / 8).round().int().tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("late.mp4", {"start": 3.2, "rate": 44100, "layout": "stereo"}),
        ("late sound.mp4", {"sound": (0.7, 6)}),
        ("fragments.mp4", {"options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("surround.mkv", {"rate": 48000, "layout": "5.1", "audio": "ac3"}),
        ("live.mkv", {"options": {"live": "1"}, "audio": "flac", "rate": 11025}),
        ("a.webm", {"codec": "libvpx-vp9", "audio": "libopus", "rate": 48000}),
        ("a.avi", {"codec": "mpeg4", "audio": "pcm_s16le", "rate": 22050}),
        ("a.mpg", {"codec": "mpeg2video", "audio": "mp2", "rate": 32000}),
        ("a.ts", {"start": 10}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_picture_and_sound_stay_aligned_after_a_seek(tmp_path, name, options):
    path, onsets = write_video(tmp_path / name, seconds=6, flash=4.0, **options), set()
    late = options.get("sound", [0])[0]
    for begins in (3.2, 3.55, 3.9):
        item = clip(path, place=(begins - late) / (5 - late))
        flash, beep = (brightness(item) > 128).int().argmax() / 25, (item["wave"].abs() > 4000).int().argmax() / 8000
        assert abs(flash - beep) <= 1 / 25 and abs(flash - (4 - begins)) < 0.15
        onsets.add(flash.item())
    assert len(onsets) == 3


def test_a_variable_frame_rate_is_read_by_time(tmp_path):
    path = write_video(tmp_path / "a.mp4", times=[0, 0.02, 0.04, 0.06, 0.35, 0.4, 0.75, 0.95, 0.97])
    assert frame_numbers(clip(path, ClipFormat(10, 10, 24, 1, 8000))) == [0, 3, 3, 3, 5, 5, 5, 5, 6, 6]


def test_a_short_video_repeats_its_last_frame_and_falls_silent(tmp_path):
    item = clip(write_video(tmp_path / "a.mp4", seconds=0.4))
    assert frame_numbers(item) == [*range(10), *[9] * 15]
    assert item["wave"][:3000].std() > 10_000 and not item["wave"][3800:].any()


def test_clips_come_from_where_there_is_sound(tmp_path):
    path = write_video(tmp_path / "a.mkv", seconds=6, sound=(0, 1.5))
    assert clip(path, place=1.0)["wave"][-400:].std() > 5000


@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (44100, "stereo"), (96000, "5.1")])
def test_pitch_and_loudness_survive_any_rate_and_layout(tmp_path, rate, layout):
    wave = clip(write_video(tmp_path / "a.mov", rate=rate, layout=layout, audio="pcm_s16le", tone=700))["wave"]
    assert torch.fft.rfft(wave).abs().argmax() == 700
    assert wave.std().item() == pytest.approx(0.5 * 32768 / 2**0.5, rel=0.02)


def test_silence_is_kept_but_not_audible(tmp_path):
    assert clip(write_video(tmp_path / "a.mp4", volume=0))["audible"] is False


@pytest.mark.parametrize(("rotation", "corner"), [(0, (0, 0)), (90, (-1, 0)), (-90, (0, -1)), (180, (-1, -1))])
def test_portrait_and_rotated_videos_are_upright(tmp_path, rotation, corner):
    with write_video(tmp_path / "a.mp4", size=(24, 48), rotation=rotation).open("rb") as file, Recording(file) as video:
        (frame,) = video.frames([0], 12)
    assert frame.shape[:2] == ((12, 24) if rotation % 180 else (24, 12))
    assert frame[corner][0] > 200


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("index last.mp4", {}, "Invalid data"),
        ("index first.mp4", {"options": {"movflags": "faststart"}}, "truncated"),
        ("a.mkv", {}, "truncated"),
        ("a.avi", {"codec": "mpeg4", "audio": "pcm_s16le"}, "truncated"),
    ],
)
def test_a_truncated_file_is_unreadable_wherever_the_clip_lies(tmp_path, name, options, reason):
    path = write_video(tmp_path / name, seconds=8, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(Unreadable, match=reason):
        clip(path, place=0)


def test_files_that_are_no_use_say_why(tmp_path):
    with pytest.raises(Unreadable, match="no audio track"):
        clip(mute := write_video(tmp_path / "mute.mp4", audio=None), needs_sound=True)
    assert frame_numbers(clip(mute)) == list(range(25))
    with pytest.raises(Unreadable, match="thinner than the limit"):
        clip(write_video(tmp_path / "strip.mp4", size=(400, 16)))
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(Unreadable, match="empty file"):
        clip(tmp_path / "empty.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile mute.mp4\n")  # must not open its neighbour
    with pytest.raises(Unreadable):
        clip(tmp_path / "list.mp4")


def test_work_and_memory_do_not_grow_with_the_length(tmp_path):
    class Counted(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            self.bytes_read += len(data := super().read(size))
            return data

    def cost(seconds):
        path = write_video(tmp_path / f"{seconds}.mov", seconds, fps=5, codec="mpeg4", audio="pcm_s16le", rate=48000)
        file = Counted(path.read_bytes())
        tracemalloc.start()
        with Recording(file) as video:
            video.frames([seconds - 2 + i / 5 for i in range(5)], 24), video.wave(seconds - 2, 8000, 8000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([file.bytes_read, peak])

    assert (cost(120) < 1.5 * cost(12)).all()


def test_augmentation_is_one_draw_for_a_clip_and_the_cache_changes_nothing(tmp_path):
    path, form = (
        write_video(tmp_path / "a.mp4", seconds=0.8, flash=5, sound=(0, 0.8)),
        ClipFormat(12, 25, 16, 0.4, 8000),
    )
    options = {"augment": ClipAugment((1, 1.5), True, (Jitter(0.4, 0.4, 0.4, 0),), 0.1, 0.1, 0.3)}

    def draw(seed, path, **more):
        random.seed(seed), torch.manual_seed(seed)
        return clip(path, form, **options, **more)

    videos = torch.stack([draw(seed, path)["video"] for seed in range(8)]).float()  # of a still picture
    assert videos.std(dim=2).mean() < 0.5 < videos.std(dim=0).mean()
    moving, cache = write_video(tmp_path / "b.mp4", seconds=0.8), ClipCache()
    for seed in range(4):
        torch.testing.assert_close(draw(seed, moving, cache=cache), draw(seed, moving), atol=0, rtol=0)
    assert len(cache._stretches) == 1


@pytest.mark.parametrize(("transfer", "paper_white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_levels(transfer, paper_white):
    frame = type("Frame", (), {"color_trc": transfer, "color_primaries": 9})
    greys = np.repeat((65535 * np.array([[[0], [paper_white], [1]]])).astype(np.uint16), 3, axis=2)
    assert np.abs(to_sdr(greys, frame)[0] - np.array([[0], [189], [255]])).max() <= 2  # 203 cd/m2 shows as 0.52


def test_real_files_match_a_plain_decode(real_data):
    samples = [
        s
        for name in ("video-formats", "avsync15-samples")
        for s in read_source(str(real_data / name), VIDEO_EXTENSIONS)
    ]
    assert len(samples) == 27
    heard = 0
    for sample in samples:
        with sample.open() as file, Recording(file) as video:
            time = video.picture[0] + 0.4 * (video.picture[1] - video.picture[0])
            (ours,), wave = video.frames([time], 32), video.wave(time, 4000, 16000)
        with av.open(sample.file) as container:
            decoded = container.decode(container.streams.best("video"))
            frame = next(f for f in decoded if (f.best_effort_timestamp + f.duration) * f.time_base > time + 1e-3)
            height, width = np.rot90(ours, -frame.rotation // 90).shape[:2]
            plain = np.rot90(frame.to_ndarray(width=width, height=height, format="rgb24"), frame.rotation // 90)
        assert min(ours.shape[:2]) == 32 and ours.std() > 5
        assert "hdr" in sample.name or np.array_equal(ours, plain), sample.name
        with av.open(sample.file) as container:
            if track := container.streams.best("audio"):
                resampler = av.AudioResampler("s16", "mono", 16000)
                pieces = [piece for f in container.decode(track) for piece in resampler.resample(f)]
                whole, first = (
                    np.concatenate([p.to_ndarray()[0] for p in pieces]),
                    round((time - pieces[0].time) * 16000),
                )
                match = max(np.corrcoef(wave, whole[first + lag :][:4000])[0, 1] for lag in range(-16, 17))
                assert match > 0.7, sample.name
                heard += 1
    assert heard == 20


def test_a_manifest_may_call_its_column_video(tmp_path):
    shutil.copy(write_video(tmp_path / "a.mp4"), tmp_path / "b.mp4")
    (tmp_path / "list.csv").write_text("source,image,video\nweb,a.jpg,b.mp4\n")
    assert [sample.name for sample in read_source(str(tmp_path / "list.csv"), VIDEO_EXTENSIONS)] == ["b.mp4"]
