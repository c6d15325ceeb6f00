"""A data set of short clips with their sound: where in a video they come from, and how they are augmented."""

import math
import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from readers.augment import Augment, Step
from readers.samples import Sample, is_cut_already, unreadable
from readers.video import Recording

_CACHE_BYTES = 1 << 29  # for each process


@dataclass(frozen=True)
class ClipFormat:
    frames: int
    fps: float  # whatever the file's own rate
    size: int
    audio_seconds: float
    sample_rate: int

    @property
    def seconds(self) -> float:
        return max(self.frames / self.fps, self.audio_seconds)

    @property
    def samples(self) -> int:
        return round(self.audio_seconds * self.sample_rate)


@dataclass(frozen=True)
class ClipAugment:
    """Each is drawn once for a whole clip."""

    zoom: tuple[float, float]  # the short side, as a multiple of the crop
    flip: bool = True
    colours: tuple[Step, ...] = ()
    gain: float = 0.0  # the volume changes by up to this share
    shift: float = 0.0  # the sound starts up to this many seconds early or late
    mask: float = 0.0  # up to this share of the spectrogram's bands, and of its time, is to be hidden


@dataclass(frozen=True)
class _Stretch:
    """Decoded frames, and the sound from `lead` samples before the first. It exists within `heard`."""

    video: Tensor
    wave: Tensor
    lead: int
    heard: tuple[int, int]


class ClipCache:
    """Short videos, decoded whole. Shared by the data sets of a run; results are the same without it."""

    def __init__(self) -> None:
        self._stretches: dict[tuple[Any, ...], _Stretch] = {}
        self._bytes = 0
        self._name = uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader worker gets a new copy of the data set for each pass, and keeps its own cache between them."""
        return _cache_of_this_process, (self._name,)

    def get(self, key: tuple[Any, ...]) -> _Stretch | None:
        return self._stretches.get(key)

    def keep(self, key: tuple[Any, ...], stretch: _Stretch) -> None:
        if (total := self._bytes + stretch.video.nbytes + stretch.wave.nbytes) <= _CACHE_BYTES:
            self._stretches[key], self._bytes = stretch, total


@lru_cache(maxsize=2)
def _cache_of_this_process(name: str) -> ClipCache:
    return ClipCache()


@dataclass(frozen=True)
class ClipSet:
    """For `Run`. Items hold `video` (uint8 [3, frames, size, size]), `wave` (int16 scale), `audible`, `label`,
    and `hidden`: the stretches of the spectrogram to hide, as shares of its bands and of its time.

    With `augment`, a clip starts at random. Without, it is the centre crop at `place`, from 0 (the
    video's start) to 1. A video that is too short repeats its last frame, and its sound ends in silence.
    """

    samples: Sequence[Sample]
    format: ClipFormat
    augment: ClipAugment | None = None
    classes: Sequence[str] = ()
    place: float = 0.5
    needs_sound: bool = False
    cache: ClipCache | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample, clip, augment = self.samples[index], self.format, self.augment
        try:
            stretch, first = self._read(sample, random.random() if augment else self.place)
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, sample.title) from None

        start = stretch.lead + round(first / clip.fps * clip.sample_rate)
        gain = 1.0
        if augment:
            reach = min(round(augment.shift * clip.sample_rate), stretch.lead)
            earliest = min(start, max(start - reach, stretch.heard[0]))
            start = random.randint(earliest, max(start, min(start + reach, stretch.heard[1] - clip.samples)))
            gain += random.uniform(-augment.gain, augment.gain)
        wave = stretch.wave[start : start + clip.samples] * gain
        label = self.classes.index(sample.label) if sample.label in self.classes else -1
        video = self._view(stretch.video[first : first + clip.frames])
        shares = [random.uniform(0, augment.mask) if augment else 0 for _ in range(2)]
        lows = [random.uniform(0, 1 - share) for share in shares]
        hidden = torch.tensor([[low, low + share] for low, share in zip(lows, shares, strict=True)])
        return {"video": video, "wave": wave, "hidden": hidden, "audible": bool(wave.any()), "label": label}

    def usable_part(self, sample: Sample, recording: Recording) -> tuple[float, float]:
        """Where there is both picture and sound, on the file's clock."""
        if self.needs_sound and recording.sound is None:
            raise ValueError("no audio track")
        picture, sound = recording.picture, recording.sound or recording.picture
        start, end = max(picture[0], sound[0]), min(picture[1], sound[1])
        start, end = (start, end) if start < end else picture
        return _within(sample.span, start, end, origin=picture[0]) if sample.span else (start, end)

    def _read(self, sample: Sample, place: float) -> tuple[_Stretch, int]:
        """A stretch that holds the clip, and the clip's first frame in it."""
        clip, augment = self.format, self.augment
        side = round(clip.size * augment.zoom[1]) if augment else clip.size
        lead = round(augment.shift * clip.sample_rate) if augment else 0
        key = sample.title, clip, side, lead, self.needs_sound
        if self.cache and (stretch := self.cache.get(key)):
            return stretch, _first_frame(len(stretch.video) - clip.frames, place)

        with sample.open() as file, Recording(file) as recording:
            start, end = self.usable_part(sample, recording)
            sound = recording.sound or recording.picture
            spare = max(0, math.floor((end - start - clip.seconds) * clip.fps + 1e-3))  # in frames
            whole = spare <= clip.frames
            first = _first_frame(spare, place)
            start, extra = (start, spare) if whole else (start + first / clip.fps, 0)
            last = max(start, end - 0.01) if sample.span else math.inf  # what follows belongs to another sample
            video = recording.frames([min(start + i / clip.fps, last) for i in range(clip.frames + extra)], side)
            begins = start - lead / clip.sample_rate
            length = round(extra / clip.fps * clip.sample_rate) + clip.samples
            wave = recording.wave(begins, length + 2 * lead, clip.sample_rate)
            if sample.span:
                wave[max(0, round((end - begins) * clip.sample_rate)) :] = 0
        heard = round((sound[0] - begins) * clip.sample_rate), round((sound[1] - begins) * clip.sample_rate)
        stretch = _Stretch(torch.from_numpy(video), torch.from_numpy(wave), lead, heard)
        if whole and self.cache:
            self.cache.keep(key, stretch)
        return stretch, first if whole else 0

    def _view(self, frames: Tensor) -> Tensor:
        height, width = frames.shape[1:3]
        size = self.format.size
        augment = self.augment
        side = round(min(height, width) / random.uniform(*augment.zoom)) if augment else size
        top, left = (random.randint(0, room) if augment else room // 2 for room in (height - side, width - side))
        x = frames[:, top : top + side, left : left + side].permute(0, 3, 1, 2)
        if side != size:
            x = F.interpolate(x.contiguous(memory_format=torch.channels_last), size, mode="bilinear", antialias=True)
        x = x.transpose(0, 1)
        if augment and augment.flip and random.random() < 0.5:
            x = x.flip(-1)
        if augment and augment.colours:  # as one tall picture, so that all frames change alike
            colours = Augment(1.0, augment.colours)
            x = colours.colour(x.flatten(1, 2)[None], colours.draw()[None]).reshape(x.shape)
        return x.contiguous()


def _within(span: tuple[float, float], start: float, end: float, origin: float) -> tuple[float, float]:
    """The part of a video that its row names."""
    if is_cut_already(span, end - start, tolerance=0.5):
        return start, end
    if origin + span[0] >= end:
        raise ValueError(f"it ends at {end - origin:.1f} s, before its row's start")
    return max(start, origin + span[0]), min(end, origin + span[1])


def _first_frame(spare: int, place: float) -> int:
    return min(spare, math.floor(place * (spare + 1)))
