"""Small generated videos, for the demo."""

from pathlib import Path

import av
import numpy as np

from ...data.samples import Sample
from ...data.sources import read_source
from ...files import replacing
from ...logs import say
from ...media.recording import VIDEO_EXTENSIONS
from ...ranks import on_main
from ...run import Run

_FPS, _RATE, _SIDE, _FRAMES = 12, 8000, 48, 8
# What moves, in which direction, and the pitch of its sound at the start and the end.
_KINDS = {
    "rising": ((0, -1), (400, 1200)),
    "falling": ((0, 1), (1200, 400)),
    "low_to_the_left": ((-1, 0), (300, 300)),
    "high_to_the_right": ((1, 0), (2000, 2000)),
}


def demo_videos(run: Run) -> list[Sample]:
    say(f"demo: these are generated videos of moving dots with tones, in {run.dir / 'generated'}")
    on_main(lambda: moving_dots(run.dir / "generated"))
    return read_source(str(run.dir / "generated"), VIDEO_EXTENSIONS)


def moving_dots(folder: Path) -> None:
    """train/ and val/ with four classes. A dot's colour, size and place say nothing; its motion and tone do."""
    for number in range(200):
        rng, (kind, (direction, pitch)) = np.random.RandomState(number), list(_KINDS.items())[number % 4]
        path = folder / ("train" if number < 160 else "val") / kind / f"{number}.mp4"
        if path.exists():
            continue
        path_of_dot = rng.uniform(18, 30, 2) + np.linspace(-12, 12, _FRAMES)[:, None] * direction
        y, x = np.mgrid[:_SIDE, :_SIDE]
        radius, colour, ground = rng.uniform(5, 8), rng.randint(140, 256, 3), rng.randint(0, 80, 3)
        frames = [np.where(np.hypot(x - a, y - b)[..., None] < radius, colour, ground) for a, b in path_of_dot]
        hertz = rng.uniform(0.9, 1.1) * np.linspace(*pitch, _RATE * _FRAMES // _FPS)
        wave = rng.uniform(0.2, 0.5) * np.sin(2 * np.pi * hertz.cumsum() / _RATE) + 0.02 * rng.randn(len(hertz))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            _write_mp4(temporary, np.array(frames, np.uint8), wave.astype(np.float32))


def _write_mp4(path: Path, frames: np.ndarray, wave: np.ndarray) -> None:
    with av.open(str(path), "w", format="mp4") as container:
        video = container.add_stream("mpeg4", rate=_FPS, width=_SIDE, height=_SIDE)
        audio = container.add_stream("aac", rate=_RATE, layout="mono")
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame)))
        sound = av.AudioFrame.from_ndarray(wave[None], format="fltp", layout="mono")
        sound.sample_rate, sound.pts = _RATE, 0
        container.mux([*video.encode(), *audio.encode(sound), *audio.encode()])
