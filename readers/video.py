"""Reading a stretch of a video file, with PyAV: seek, decode only that, and keep picture and sound on one clock."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from types import TracebackType
from typing import Any, BinaryIO, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter

VIDEO_EXTENSIONS = (
    *(".mp4", ".mov", ".mkv", ".avi", ".webm", ".m4v", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp"),
    *(".flv", ".wmv", ".ogv", ".mxf", ".vob"),
)
MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_FRAME_ASPECT = 20
_PRE_ROLL_S = 0.15  # sound decoders need some earlier packets to settle
_QUIET = 300  # of 32,767; only then can two channels have cancelled each other
_CLOCK_S = 1e-3  # Matroska rounds its times to this
CANCELLED = 0.02  # if mixing leaves less than this share of the energy, one channel is the other upside down

# What FFmpeg may open. A playlist can carry any extension, and would make it open other files and addresses.
_VIDEO_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf"
_SOUND_FORMATS = "wav,w64,flac,mp3,aac,aiff,au,nistsphere,amr,caf"
VIDEO_OPTIONS = {"format_whitelist": _VIDEO_FORMATS, "protocol_whitelist": "none"}
SOUND_OPTIONS = VIDEO_OPTIONS | {"format_whitelist": f"{_SOUND_FORMATS},{_VIDEO_FORMATS}"}


class Recording:
    """An open video. Times are seconds on the file's clock, which need not start at 0.

    `picture` and `sound` are (start, end); `sound` is None without an audio track. Of several
    tracks, FFmpeg's choice is read. A file that cannot be used raises ValueError or an FFmpeg error.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        if not self._size:
            raise ValueError("empty file")
        self._container: Any = None
        try:
            self._open()
            self._measure()
        except BaseException:
            self._close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._close()

    def frames(self, times: Sequence[float], short_side: int) -> np.ndarray:
        """What is on screen at each of the ascending `times`: upright uint8 [times, height, width, 3].

        Before the first frame and after the last, those stand in.
        """
        scaler = VideoReformatter()
        shown = []
        size = None
        with closing(self._decode_from("video", times[0])) as frames:
            current = next(frames, None)
            if current is None:
                raise ValueError("no frame can be decoded")
            following, pixels = next(frames, None), None
            for time in times:
                while following is not None and _time(following) <= time + _CLOCK_S:
                    current, following, pixels = following, next(frames, None), None
                if pixels is None:  # only frames that are used get converted, and at the small size
                    size = size or self._scaled_size(current, short_side)
                    hdr = current.color_trc in (_PQ, _HLG)
                    small = scaler.reformat(current, *size, "rgb48le" if hdr else "rgb24", threads=1).to_ndarray()
                    pixels = to_sdr(small, current) if hdr else small
                shown.append(pixels)
        return np.ascontiguousarray(np.rot90(np.stack(shown), round(current.rotation / 90), axes=(1, 2)))

    def wave(self, start: float, samples: int, rate: int) -> np.ndarray:
        """Mono int16 from `start` on. Where the file has no sound, silence."""
        wave = self._wave(start, samples, rate, mixed=True)
        if self.sound and self._streams["audio"].channels == 2 and wave.std() < _QUIET:
            left = self._wave(start, samples, rate, mixed=False)
            if wave.var() < CANCELLED / 2 * left.var():
                return left
        return wave

    def _wave(self, start: float, samples: int, rate: int, mixed: bool) -> np.ndarray:
        wave, position = np.zeros(samples, np.int16), None
        if self.sound is None:
            return wave
        resampler = av.AudioResampler("s16", "mono", rate) if mixed else av.AudioResampler("s16p", rate=rate)
        with closing(self._decode_from("audio", start - _PRE_ROLL_S)) as frames:
            for piece in (piece for frame in chain(frames, [None]) for piece in resampler.resample(frame)):
                stated = round(((piece.time or 0) - start) * rate)
                if position is None or (piece.time is not None and abs(stated - position) > 0.02 * rate):
                    position = stated  # a real gap, and not just a rounded time
                first, last = max(position, 0), min(position + piece.samples, samples)
                if first < last:
                    wave[first:last] = piece.to_ndarray()[0, first - position : last - position]
                position += piece.samples
                if position >= samples:
                    break
        return wave

    def _close(self) -> None:
        if self._container:
            self._container.close()

    def _open(self) -> None:
        self._close()
        self._file.seek(0)
        self._container = av.open(self._file, "r", container_options=dict(VIDEO_OPTIONS), metadata_errors="ignore")
        self._at_start = True
        self._streams = {kind: self._container.streams.best(kind) for kind in ("video", "audio")}
        video, audio = self._streams.values()
        if video is None or video.disposition & av.stream.Disposition.attached_pic:
            raise ValueError("no video track")
        if video.codec_context is None:
            raise ValueError("no decoder for its video track")
        if video.width * video.height > MAX_FRAME_PIXELS:
            raise ValueError(f"more than the limit of {MAX_FRAME_PIXELS:,} pixels in a frame")
        video.codec_context.thread_count = 1  # the loader's workers are the parallelism
        if audio is not None and audio.codec_context is None:
            self._streams["audio"] = None

    def _measure(self) -> None:
        """Find where each track starts and ends, and whether the file holds all that its header promises."""
        spans = {}
        for kind, stream in self._streams.items():
            if stream is not None:
                start = float((stream.start_time or 0) * stream.time_base)
                spans[kind] = start, start + float((stream.duration or 0) * stream.time_base)
        video = self._streams["video"]
        name = self._container.format.name
        if name.startswith("mov") and len(index := video.index_entries):  # it lists every frame's place
            if (last := index[len(index) - 1]).pos + last.size > self._size:
                raise ValueError("truncated: its index lists frames past the end of the file")
        else:
            promised = float(video.frames * video.time_base) if name == "avi" else (self._container.duration or 0) / 1e6
            ends = self._last_times(promised)
            if (end := max(ends.values(), default=0)) < promised - max(0.25, 0.02 * promised):
                raise ValueError(f"truncated: it ends at {end:.1f} s of {promised:.1f} s")
            spans = {k: (start, ends.get(self._streams[k].index, max(end, start))) for k, (start, end) in spans.items()}
        self.picture, self.sound = spans["video"], spans.get("audio")
        if self.sound and self.sound[1] <= self.sound[0]:  # a length that nothing states
            self.sound = self.sound[0], self.picture[1]

    def _last_times(self, near: float) -> dict[int, float]:
        """When each stream's last packet ends. Nothing is decoded."""
        wanted = {stream.index for stream in self._streams.values() if stream is not None}
        early = 1
        while True:
            sought = near - early > 1 and self._seek(near - early)
            if not sought and not self._at_start:
                self._open()
            ends: dict[int, float] = {}
            self._at_start = False
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    ends[packet.stream.index] = max(end, ends.get(packet.stream.index, end))
            if wanted <= ends.keys() or not sought:
                return ends
            early *= 8

    def _seek(self, time: float) -> bool:
        self._at_start = False
        video = self._streams["video"]
        with suppress(av.FFmpegError):
            self._container.seek(math.floor(time / video.time_base), stream=video)
            return True
        return False

    def _decode_from(self, kind: str, time: float) -> Any:
        """Frames from one at or before `time`. A seek can land late (MPEG has no index), so it is checked."""
        start = (self.picture if kind == "video" else self.sound or self.picture)[0]
        for early in (0, 1, 4, 16):
            if self._at_start and time - early <= start:
                break
            if self._seek(time - early):
                frames = self._decode(kind, time)
                first = next(frames, None)
                if first is not None and _time(first) <= max(time, start) + _CLOCK_S:
                    yield first
                    yield from frames
                    return
            if time - early < start - 1:
                break
        if not self._at_start:
            self._open()
        yield from self._decode(kind, time)

    def _decode(self, kind: str, time: float) -> Iterator[Any]:
        self._at_start = False
        waiting = None
        decoded = False
        for packet in self._container.demux(self._streams[kind]):
            if kind == "audio" and not decoded and packet.pts is not None and packet.pts * packet.time_base <= time:
                waiting = packet  # sound has no key frames, so earlier packets need no decoding
                continue
            if waiting:
                with suppress(av.InvalidDataError):  # after a seek, it may be half a packet
                    yield from waiting.decode()
            waiting = None
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if decoded:
                    raise
                continue
            decoded = decoded or bool(frames)
            yield from frames

    def _scaled_size(self, frame: Any, short_side: int) -> tuple[int, int]:
        width, height = frame.width * float(self._streams["video"].sample_aspect_ratio or 1), frame.height
        if max(width, height) > MAX_FRAME_ASPECT * min(width, height):
            raise ValueError(f"thinner than the limit of 1:{MAX_FRAME_ASPECT}")
        scale = short_side / min(width, height)
        return round(width * scale), round(height * scale)


def _time(frame: Any) -> float:
    """AVI stores no presentation times, so a picture's is the decoder's estimate."""
    stamp = getattr(frame, "best_effort_timestamp", None)
    stamp = frame.pts if stamp is None else stamp
    return math.inf if stamp is None or frame.time_base is None else float(stamp * frame.time_base)


# HDR video (PQ or HLG, as phones record it) as an ordinary screen shows it. Read as it is, it looks washed out.

_PQ, _HLG, _BT2020 = 16, 18, 9  # ITU-T H.273's codes
_WHITE, _PEAK = 203.0, 1000.0  # cd/m2: paper white, and the usual mastering peak
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def to_sdr(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """uint16 [height, width, 3] in the frame's own encoding, to uint8."""
    v = pixels.astype(np.float32) / 65535
    if frame.color_trc == _PQ:
        p = v ** (1 / 78.84375)
        light = 10_000 * (np.maximum(p - 0.8359375, 0) / (18.8515625 - 18.6875 * p)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(v <= 0.5, v * v / 3, (np.exp((v - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = _PEAK * scene**1.2
    x = np.maximum(light @ _TO_BT709.T if frame.color_primaries == _BT2020 else light, 0) / _WHITE
    # Reinhard's curve takes the peak to 1. It acts on the brightest channel, so that hues stay.
    top = x.max(axis=-1, keepdims=True)
    x = x * np.minimum((1 + top * (_WHITE / _PEAK) ** 2) / (1 + top), 1 / np.maximum(top, 1e-6))
    return np.rint(255 * x ** (1 / 2.2)).astype(np.uint8)
