"""Decoding sound files, and the sound of videos, to mono at any rate."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np

from ._ffmpeg import SOUND_OPTIONS
from .recording import VIDEO_EXTENSIONS

AUDIO_EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".m4a", ".ogg", ".oga", ".opus", ".aac", ".aif", ".aiff", ".au", ".sph", ".wma"),
    *(".amr", ".caf", ".mka", ".w64", *VIDEO_EXTENSIONS),
)
_EXACT_LENGTH = ("flac", "mov")  # other formats' lengths are FFmpeg's estimate


class TooLong(ValueError):
    pass


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    if not file.seek(0, io.SEEK_END):
        raise ValueError("empty file")
    file.seek(0)
    with av.open(file, "r", container_options=dict(SOUND_OPTIONS), metadata_errors="ignore") as container:
        if (stream := container.streams.best("audio")) is None:
            raise ValueError("no audio track")
        yield container, stream


def _stated_seconds(container: Any, stream: Any) -> float:
    return float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6


def sound_seconds(file: BinaryIO) -> float:
    """From the header; if that states none, from the packets. Nothing is decoded."""
    with _opened(file) as (container, stream):
        packets = (float((packet.duration or 0) * stream.time_base) for packet in container.demux(stream))
        return _stated_seconds(container, stream) or sum(packets)


def decode_sound(file: BinaryIO, rate: int, limit: float, span: tuple[float, float] | None = None) -> np.ndarray:
    """float32 in -1 to 1, the mean of the channels. `span` is a stretch in seconds. Gives up past `limit` seconds."""
    with _opened(file) as (container, stream):
        origin = float((stream.start_time or 0) * stream.time_base)
        if span and span[0] > 1:
            with suppress(av.FFmpegError):
                container.seek(int((origin + span[0] - 1) / stream.time_base), stream=stream)
        resampler, count, skip = av.AudioResampler("fltp", rate=rate), 0, 0
        pieces: list[np.ndarray] = []
        for frame in chain(container.decode(stream), [None]):
            for piece in resampler.resample(frame):
                if span and not pieces:
                    skip = max(0, round((origin + span[0] - (piece.time or 0)) * rate))
                pieces.append(piece.to_ndarray().mean(axis=0))
                count += piece.samples
            if span and count - skip >= (span[1] - span[0]) * rate:
                break
            if count - skip > limit * rate:
                raise TooLong(f"longer than the limit of {limit:g} s")
        stated = _stated_seconds(container, stream)
        if not span and container.format.name.startswith(_EXACT_LENGTH) and count / rate < 0.98 * stated - 0.2:
            raise ValueError(f"truncated: it ends at {count / rate:.1f} s of {stated:.1f} s")
    wave = np.concatenate(pieces)[skip:] if pieces else np.zeros(0, np.float32)
    wave = wave[: round((span[1] - span[0]) * rate)] if span else wave
    if not len(wave) or not np.isfinite(wave).all():
        raise ValueError("its sound is not finite" if len(wave) else "it holds no sound")
    return wave


def cut_at_pauses(wave: np.ndarray, rate: int, seconds: float) -> list[np.ndarray]:
    """Pieces of at most `seconds`, each ending at the quietest fifth of a second in its second half."""
    pieces, longest, window = [], int(seconds * rate), max(1, int(min(0.2, seconds / 4) * rate))
    while len(wave) > longest:
        energy = np.cumsum(np.square(wave[longest // 2 : longest], dtype=np.float64))
        cut = longest // 2 + int((energy[window:] - energy[:-window]).argmin()) + window // 2
        pieces.append(wave[:cut])
        wave = wave[cut:]
    return [*pieces, wave]
