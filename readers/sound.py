"""Decoding sound files, and the sound of videos, to mono at any rate."""

import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np

from readers.video import CANCELLED, SOUND_OPTIONS, VIDEO_EXTENSIONS

AUDIO_EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".m4a", ".ogg", ".oga", ".opus", ".aac", ".aif", ".aiff", ".au", ".sph", ".wma"),
    *(".amr", ".caf", ".mka", ".w64", *VIDEO_EXTENSIONS),
)
_EXACT_LENGTH = ("flac", "mov")  # other formats' lengths are FFmpeg's estimate
_LONG_SECONDS = 600
_CHUNK_SECONDS = 5


def decode_sound(
    file: BinaryIO, rate: int, limit: float, span: tuple[float, float] | None = None, channel: int | None = None
) -> np.ndarray:
    """float32 in -1 to 1. `span` is in seconds, as a player counts them. Gives up past `limit` seconds.

    Without a `channel` it is the mean of the channels or, if they cancel each other, the loudest one.
    """
    if limit > _LONG_SECONDS:  # finding out by decoding would take minutes and gigabytes
        start, end = span or (0, math.inf)
        if end - start > limit and _is_longer(file, start + limit):
            raise ValueError(f"longer than the limit of {limit:g} s")
    wave, energies = _decode(file, rate, limit, span, channel)
    if channel is None and len(energies) > 1 and _cancels(wave, energies):
        return _decode(file, rate, limit, span, int(energies.argmax()))[0]
    return wave


def stream_sound(file: BinaryIO, rate: int, channel: int | None = None) -> Iterator[np.ndarray]:
    """What `decode_sound` gives for a span from 0, a few seconds at a time."""
    with _audio_track(file) as (container, stream):
        silence, chunk = round(_delay(container, stream) * rate), _CHUNK_SECONDS * rate
        for done in range(0, silence, chunk):
            yield np.zeros(min(chunk, silence - done), np.float32)
        resampler = av.AudioResampler("fltp", rate=rate)
        pieces, count = list[Any](), 0
        for frame in chain(container.decode(stream), [None]):
            for piece in resampler.resample(frame):
                pieces.append(piece.to_ndarray())
                count += piece.samples
            if pieces and (count >= _CHUNK_SECONDS * rate or frame is None):
                channels = np.concatenate(pieces, axis=1)
                pieces, count = [], 0
                wave = _one_channel(channels, channel)
                energies = np.einsum("ct,ct->c", channels, channels)
                if not np.isfinite(wave).all():
                    raise ValueError("its sound is not finite")
                cancelled = channel is None and len(energies) > 1 and _cancels(wave, energies)
                yield channels[energies.argmax()] if cancelled else wave


def cut_at_pauses(wave: np.ndarray, rate: int, seconds: float) -> list[np.ndarray]:
    """Pieces of at most `seconds`, each ending at the quietest fifth of a second in its second half."""
    pieces = []
    longest = int(seconds * rate)
    window = max(1, int(min(0.2, seconds / 4) * rate))
    while len(wave) > longest:
        energy = np.cumsum(np.square(wave[longest // 2 : longest], dtype=np.float64))
        cut = longest // 2 + int((energy[window:] - energy[:-window]).argmin()) + window // 2
        pieces.append(wave[:cut])
        wave = wave[cut:]
    return [*pieces, wave]


def sound_seconds(file: BinaryIO) -> float:
    """From the header; if that states none, from the packets. Nothing is decoded."""
    with _audio_track(file) as (container, stream):
        return _stated_seconds(container, stream) or _packet_seconds(container, stream)


def end_of_sound(file: BinaryIO, expected: float) -> float:
    """As a player counts. The header may understate it, so is believed only if it says more than `expected`."""
    with _audio_track(file) as (container, stream):
        delay, stated = _delay(container, stream), _stated_seconds(container, stream)
        if not stream.duration:  # it is the container's
            stated -= delay
        return delay + (stated if delay + stated > expected else max(stated, _packet_seconds(container, stream)))


def _delay(container: Any, stream: Any) -> float:
    """By how much the sound starts after the picture. A few hundredths of a second are only the codec's."""
    if stream.start_time is None or container.start_time is None:
        return 0.0
    delay = float(stream.start_time * stream.time_base) - container.start_time / 1e6
    return delay if delay > 0.05 else 0.0


def _is_longer(file: BinaryIO, seconds: float) -> bool:
    size = file.seek(0, io.SEEK_END)
    with _audio_track(file) as (container, stream):
        stated = _stated_seconds(container, stream)
        if 0 < stated <= seconds + 1:
            return False
        uncompressed = stream.codec_context.name.startswith("pcm_") and len(container.streams) == 1
        if stated and uncompressed and stream.bit_rate:
            return bool(8 * size > (seconds + 1) * stream.bit_rate)  # a cut or streamed file's header overstates
        exact = stated and container.format.name.startswith((*_EXACT_LENGTH, "ogg"))
        return bool(exact) or _packet_seconds(container, stream) > seconds + 1


def _stated_seconds(container: Any, stream: Any) -> float:
    return float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6


def _packet_seconds(container: Any, stream: Any) -> float:
    return float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base)


def _decode(
    file: BinaryIO, rate: int, limit: float, span: tuple[float, float] | None, channel: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The wave, and the energy of each channel over the same stretch."""
    start, end = span or (0, math.inf)
    wanted = round((end - start) * rate) if end < math.inf else sys.maxsize
    with _audio_track(file) as (container, stream):
        delay = _delay(container, stream) if span else 0.0
        origin = float((stream.start_time or 0) * stream.time_base) - delay
        if start > delay + 1:
            with suppress(av.FFmpegError):
                container.seek(int((origin + start - 1) / stream.time_base), stream=stream)
        resampler = av.AudioResampler("fltp", rate=rate)
        count = min(wanted, round(min(max(0, delay - start), limit + 1) * rate))  # of silence, before the sound
        skip = None if span else 0  # samples before the start, known once a piece has told its time
        pieces, energies = [np.zeros(count, np.float32)], np.zeros(1)
        for frame in chain(container.decode(stream), [None]):
            for piece in resampler.resample(frame):
                if skip is None:
                    skip = max(0, round((origin + start - (piece.time or 0)) * rate))
                channels = piece.to_ndarray()[:, skip : skip + wanted - count]
                skip = max(0, skip - piece.samples)
                pieces.append(_one_channel(channels, channel))
                count += channels.shape[1]
                if len(channels) > 1:
                    energies = energies + np.einsum("ct,ct->c", channels, channels)
            if count >= wanted:
                break
            if count > limit * rate:
                raise ValueError(f"longer than the limit of {limit:g} s")
        stated = _stated_seconds(container, stream)
        if not span and container.format.name.startswith(_EXACT_LENGTH) and count / rate < 0.98 * stated - 0.2:
            raise ValueError(f"truncated: it ends at {count / rate:.1f} s of {stated:.1f} s")
    wave = np.concatenate(pieces)
    if not len(wave):
        raise ValueError(f"it ends at {stated:.1f} s, before its row's start" if start else "it holds no sound")
    if not np.isfinite(wave).all():
        raise ValueError("its sound is not finite")
    return wave, energies


@contextmanager
def _audio_track(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    if not file.seek(0, io.SEEK_END):
        raise ValueError("empty file")
    file.seek(0)
    with av.open(file, "r", container_options=dict(SOUND_OPTIONS), metadata_errors="ignore") as container:
        if (stream := container.streams.best("audio")) is None:
            raise ValueError("no audio track")
        yield container, stream


def _cancels(mean: np.ndarray, energies: np.ndarray) -> bool:
    """Unrelated channels, or one among silent ones, keep the sum of their energies when they are added."""
    return float(mean @ mean) * len(energies) ** 2 < CANCELLED * float(energies.sum())


def _one_channel(channels: np.ndarray, channel: int | None) -> np.ndarray:
    if channel is None or (len(channels) == 1 and channel <= 1):  # some corpora call a mono file's channel 1
        return channels.mean(axis=0)
    if channel >= len(channels):
        raise ValueError(f"its row names channel {channel}, counted from 0, and it has only {len(channels)}")
    return channels[channel].copy()
