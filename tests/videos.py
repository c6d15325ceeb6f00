"""Videos with known contents: brightness counts the frames, and a flash comes with a beep."""

from fractions import Fraction

import av
import numpy as np


def write_video(
    path,
    seconds=1.0,
    fps=25,
    size=(32, 24),
    codec="libx264",
    audio="aac",
    rate=16000,
    layout="mono",
    sound=None,
    flash=None,
    start=0.0,
    times=None,
    tone=440,
    volume=0.5,
    rotation=0,
    options=None,
    tint=(1, 1, 1),
):
    """`sound` is the track's (start, end), `times` the frames' own. With `flash`, all else is dark and silent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=options or {}) as container:
        video = container.add_stream(codec, rate=fps, width=size[0], height=size[1])
        video.codec_context.gop_size = 20
        if times is not None:
            video.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            video.set_display_rotation(rotation)
        track = container.add_stream(audio, rate=rate, layout=layout) if audio else None
        packets = []
        for number, time in enumerate(np.arange(round(seconds * fps)) / fps if times is None else times):
            pixels = np.full((size[1], size[0], 3), 8 * number % 256, np.uint8)
            if flash is not None:
                pixels[:] = 255 * (flash - 1e-6 <= time < flash + 0.2)
            pixels *= np.array(tint, np.uint8)
            pixels[:8, :8] = (255, 0, 0)  # marks the top left corner
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.time_base = Fraction(1, fps if times is None else 1000)
            frame.pts = round((start + time) / frame.time_base)
            packets += video.encode(frame)
        packets += video.encode()
        if track:
            begins, ends = sound or (0, seconds)
            t = np.arange(round(begins * rate), round(ends * rate)) / rate
            wave = volume * np.sin(2 * np.pi * tone * t) * (1 if flash is None else (flash <= t) & (t < flash + 0.2))
            channels = np.tile(wave.astype(np.float32), (track.layout.nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round((start + begins) * rate)
            packets += [*track.encode(frame), *track.encode()]
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def make_videos(root, per_class):
    for k, name in enumerate(["low", "middle", "high"]):
        for i in range(per_class):
            options = {"tone": 400 * 2**k + 10 * i, "fps": 10 * (k + 1), "seconds": 0.5 + 0.5 * (i % 2)}
            write_video(root / name / f"{i}.mp4", codec="mpeg4", rate=8000, volume=_volume(root), **options)
    return root


def _volume(root):
    """So that no validation video is a copy of a training one."""
    return 0.5 if root.name == "train" else 0.45


TINTS = {"low": (1, 0, 0), "middle": (0, 1, 0), "high": (0, 0, 1)}


def make_distinct_videos(root, per_class):
    """Each class brightens in a colour of its own. In `make_videos`, the middle one looks much like both others."""
    for k, (name, tint) in enumerate(TINTS.items()):
        for i in range(per_class):
            options = {"tone": 300 * 3**k + 5 * i, "tint": tint, "seconds": 0.5 + 0.1 * (i % 2)}
            write_video(root / name / f"{i}.mp4", fps=50, codec="mpeg4", rate=8000, volume=_volume(root), **options)
    return root
