"""A file's audio track, and its channels as one."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np

from ._ffmpeg import CANCELLED, SOUND_OPTIONS

_CHUNK_SECONDS = 5


@contextmanager
def opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    if not file.seek(0, io.SEEK_END):
        raise ValueError("empty file")
    file.seek(0)
    with av.open(file, "r", container_options=dict(SOUND_OPTIONS), metadata_errors="ignore") as container:
        if (stream := container.streams.best("audio")) is None:
            raise ValueError("no audio track")
        yield container, stream


def cancels(mean: np.ndarray, energies: np.ndarray) -> bool:
    """Unrelated channels, or one among silent ones, keep the sum of their energies when they are added."""
    return float(mean @ mean) * len(energies) ** 2 < CANCELLED * float(energies.sum())


def one_channel(channels: np.ndarray, channel: int | None) -> np.ndarray:
    if channel is None or (len(channels) == 1 and channel <= 1):  # some corpora call a mono file's channel 1
        return channels.mean(axis=0)
    if channel >= len(channels):
        raise ValueError(f"its row names channel {channel}, counted from 0, and it has only {len(channels)}")
    return channels[channel].copy()


def stream_sound(file: BinaryIO, rate: int, channel: int | None = None) -> Iterator[np.ndarray]:
    """What `decode_sound` gives, a few seconds at a time."""
    with opened(file) as (container, stream):
        resampler, pieces, count = av.AudioResampler("fltp", rate=rate), list[Any](), 0
        for frame in chain(container.decode(stream), [None]):
            for piece in resampler.resample(frame):
                pieces.append(piece.to_ndarray())
                count += piece.samples
            if pieces and (count >= _CHUNK_SECONDS * rate or frame is None):
                channels, pieces, count = np.concatenate(pieces, axis=1), [], 0
                wave, energies = one_channel(channels, channel), np.einsum("ct,ct->c", channels, channels)
                if not np.isfinite(wave).all():
                    raise ValueError("its sound is not finite")
                cancelled = channel is None and len(energies) > 1 and cancels(wave, energies)
                yield channels[energies.argmax()] if cancelled else wave
