"""Videos over their whole length, features that are kept for frozen encoders, and the demo's videos."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from common.errors import Unreadable, UsageError
from common.files import replacing, write_csv
from common.logs import say
from common.orders import Batch
from common.ranks import on_main
from common.run import Run
from readers.clips import ClipFormat, ClipSet
from readers.samples import Sample, unreadable
from readers.sources import read_source
from readers.splits import spread
from readers.video import VIDEO_EXTENSIONS, Recording

Rows = dict[str, Tensor]  # each has a row for each video, or for each clip
Read = Callable[[Batch], Mapping[str, Tensor]]
FEWEST_CLIPS = 3  # that a classifier sees of a video, if it has so many
_MOST_CLIPS = 32  # of a video, unless its segments are wanted


def whole_videos(
    run: Run, clips: ClipSet, read: Read, every: float, segments: bool = False, names: Sequence[str] = ()
) -> Rows:
    """For each video, the mean of what `read` gives for its clips. For `audio`, that is over the audible ones.

    There is a clip for `every` so many seconds, or just the middle one if that is 0.
    If `read` gives the probabilities `both`, `place` is that of the clip that is most like the video's cluster.
    With `segments`, they are also written to segments.csv.
    A classifier has `names` for its choices.
    """
    path = run.prediction_path("segments.csv") if segments else None
    if segments:  # twice as often, or a short scene could be half of one clip and half of the next
        every = (every or max(1.0, clips.format.seconds)) / 2
    rows = _scan(run, clips, read, every, math.inf if segments else _MOST_CLIPS, FEWEST_CLIPS if names else 1)
    videos, owners, counts = rows["index"].unique_consecutive(return_inverse=True, return_counts=True)

    def mean(x: Tensor, weights: Tensor) -> Tensor:
        totals = weights.new_zeros(len(videos)).index_add_(0, owners, weights)
        shares = (weights / totals[owners]).view(-1, *[1] * (x.ndim - 1))
        return x.new_zeros(len(videos), *x.shape[1:]).index_add_(0, owners, shares * x)

    even, heard = torch.ones(len(owners)), rows["audible"].float()
    found = {"index": videos, "label": rows["label"][counts.cumsum(0) - 1], "audible": mean(heard, even) > 0}
    for name in rows.keys() - {*found, "place", "times"}:
        found[name] = mean(rows[name], heard + 1e-9 if name == "audio" else even)
    if "both" in rows:
        fit = rows["both"][torch.arange(len(owners)), found["both"][:, :, 0].argmax(dim=1)[owners], 0]
        pairs = zip(rows["place"].split(counts.tolist()), fit.split(counts.tolist()), strict=True)
        found["place"] = torch.stack([places[own.argmax()] for places, own in pairs])
    if path:
        on_main(lambda: _write_segments(path, clips, rows, names))
    return found


def _write_segments(path: Path, clips: ClipSet, rows: Rows, names: Sequence[str]) -> None:
    """Neighbouring clips of one cluster form a segment."""
    confidence, cluster = rows["both"][:, :, 0].max(dim=1)
    kinds, counts = torch.stack([rows["index"], cluster], dim=1).unique_consecutive(dim=0, return_counts=True)
    spans, confidences = rows["times"].split(counts.tolist()), confidence.split(counts.tolist())
    table = []
    for (video, number), times, sure in zip(kinds.tolist(), spans, confidences, strict=True):
        start, end = (round(time, 2) for time in (times[0, 0].item(), times[-1, 1].item()))
        table.append([clips.samples[video].title, start, end, names[number] if names else number, sure.mean().item()])
    write_csv(path, ["file", "start", "end", "label" if names else "cluster", "confidence"], table)
    say(f"found {len(table)} segments")


@dataclass(frozen=True)
class _Lengths:
    """Where the usable part of each video starts and ends, in seconds."""

    clips: ClipSet

    @property
    def samples(self) -> Sequence[Sample]:
        return self.clips.samples

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if isinstance(self.clips, EncodedClips):
            return {"host": self.clips.rows_of(index)["times"][[0, -1], [0, 1]]}
        sample = self.clips.samples[index]
        try:
            with sample.open() as file, Recording(file) as recording:
                start, end = self.clips.usable_part(sample, recording)
                return {"host": torch.tensor([start, end], dtype=torch.float64) - recording.picture[0]}
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, sample.title) from None


@dataclass(frozen=True)
class _Scan:
    """A clip for each of `places`. Its `samples` name each video once for each of its clips."""

    clips: ClipSet
    samples: Sequence[Sample]
    places: list[float]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return replace(self.clips, samples=self.samples, place=self.places[index])[index]


def _scan(run: Run, clips: ClipSet, read: Read, every: float, most: float, fewest: int = 1) -> Rows:
    """For each readable clip: what `read` gives, its video's `index`, its `place`, and the `times` it stands for."""
    lengths = run.collect(_Lengths(clips), lambda batch: {"times": batch["host"]})
    seconds, fps = clips.format.seconds, clips.format.fps
    videos, places, times = [], [], []
    for video, (start, end) in zip(lengths["index"].tolist(), lengths["times"].tolist(), strict=True):
        spare = max(0, math.floor((end - start - seconds) * fps + 1e-3))  # frames beyond one clip
        count = int(max(min(fewest, spare + 1), min(most, round((end - start) / every)))) if every else 1
        share = (end - start) / count
        for number in range(count):
            videos.append(video)
            first = math.floor(((number + 0.5) * share - seconds / 2) * fps + 0.4)  # a clip starts at a whole frame
            places.append((min(spare, max(0, first)) + 0.5) / (spare + 1) if count > 1 else 0.5)
            times.append([start + number * share, start + (number + 1) * share])
    if not videos:
        raise UsageError("none of the videos can be read. The warnings above say why.")
    scan = _Scan(clips, [clips.samples[video] for video in videos], places)
    rows = run.collect(scan, lambda batch: {**read(batch), "audible": batch["audible"]})
    known = {
        "index": torch.tensor(videos),
        "place": torch.tensor(places),
        "times": torch.tensor(times, dtype=torch.float64),
    }
    return rows | {name: x[rows["index"]] for name, x in known.items()}


def are_short_events(samples: Sequence[Sample]) -> bool:
    """Whether most of a few videos have sound, and last less than a second."""
    lengths = _Lengths(ClipSet(spread(samples, 15), ClipFormat(1, 1, 16, 1, 8000), needs_sound=True))
    short = 0
    for index in range(len(lengths)):
        with suppress(Unreadable):
            start, end = lengths[index]["host"].tolist()
            short += end - start < 0.95
    return 2 * short > len(lengths)


# What frozen encoders have made of the videos


@dataclass(frozen=True)
class EncodedClips(ClipSet):
    """Once `encode` has run, an item holds a clip's features in place of its picture and sound."""

    encoded: dict[str, Rows] = field(default_factory=dict)  # by a video's title: a row for each of its clips

    @classmethod
    def of(cls, clips: ClipSet) -> "EncodedClips":
        return cls(**_settings(clips))

    def encode(self, run: Run, read: Read, every: float, fewest: int = 1) -> None:
        """Sets that were made from this one with `replace` share the result."""
        say(f"encoding {len(self)} videos, once for this launch")
        rows = _scan(run, plain(self), read, every, _MOST_CLIPS, fewest)
        videos, counts = rows["index"].unique_consecutive(return_counts=True)
        parts = {name: x.split(counts.tolist()) for name, x in rows.items()}
        for number, video in enumerate(videos.tolist()):
            self.encoded[self.samples[video].title] = {name: part[number].clone() for name, part in parts.items()}

    def rows_of(self, index: int) -> Rows:
        if (title := self.samples[index].title) not in self.encoded:
            raise Unreadable(title, "it could not be encoded")
        return self.encoded[title]

    def __getitem__(self, index: int) -> dict[str, Any]:
        rows, label = self.rows_of(index), self.samples[index].label
        places = rows["place"]
        clip = random.randrange(len(places)) if self.augment else int((places - self.place).abs().argmin())
        return {
            "video_features": rows["video"][clip],
            "audio_features": rows["audio"][clip],
            "audible": rows["audible"][clip],
            "label": self.classes.index(label) if label in self.classes else -1,
        }


def plain(clips: ClipSet) -> ClipSet:
    """The same videos as pictures and sound, without augmentation."""
    return replace(ClipSet(**_settings(clips)), augment=None)


def _settings(clips: ClipSet) -> dict[str, Any]:
    return {each.name: getattr(clips, each.name) for each in fields(ClipSet)}


# The demo

_FPS, _RATE, _SIDE, _FRAMES = 12, 8000, 48, 8
# What moves, in which direction, and the pitch of its sound at the start and the end.
_KINDS = [
    ("rising", (0, -1), (400, 1200)),
    ("falling", (0, 1), (1200, 400)),
    ("low_to_the_left", (-1, 0), (300, 300)),
    ("high_to_the_right", (1, 0), (2000, 2000)),
]


def demo_videos(folder: Path) -> Sequence[Sample]:
    say(f"demo: these are generated videos of moving dots with tones, in {folder}")
    on_main(lambda: moving_dots(folder))
    return read_source(str(folder), VIDEO_EXTENSIONS)


def moving_dots(folder: Path) -> None:
    """train/ and val/ with four classes. A dot's colour, size and place say nothing; its motion and tone do."""
    for number in range(200):
        kind, direction, pitch = _KINDS[number % 4]
        path = folder / ("train" if number < 160 else "val") / kind / f"{number}.mp4"
        if path.exists():
            continue
        rng = np.random.RandomState(number)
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
