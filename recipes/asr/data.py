"""From a corpus to batches: its pieces of sound, buckets by length, Whisper's packed windows, and the demo's tones."""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any
from wave import open as open_wav

import numpy as np
import pyarrow.compute as pc
import torch

from common.errors import Unreadable
from common.files import replacing, write_csv
from common.logs import say
from common.orders import Batch, derive_seed
from common.ranks import on_main
from readers.index import Index, as_texts
from readers.sound import cut_at_pauses
from readers.speech import Corpus
from recipes.asr.family import Cue, Family
from recipes.asr.whisper import Whisper

PIECE_SECONDS = 30  # a longer recording is transcribed in pieces
_LONGEST_RECORDING = 6 * 3600
_LOOKED_AT = 2000  # transcripts, to judge their script
_LISTENED_TO = 12  # utterances, to judge their language


def some_texts(corpus: Corpus) -> list[str]:
    return as_texts(corpus.samples[:: len(corpus) // _LOOKED_AT + 1].column("text"))


def some_waves(corpus: Corpus, rate: int) -> Iterator[np.ndarray]:
    """The longest that fits a piece, from each of a few stretches of the corpus."""
    seconds = np.where(corpus.seconds <= PIECE_SECONDS, corpus.seconds, 0)
    for stretch in np.array_split(np.arange(len(corpus)), min(len(corpus), _LISTENED_TO)):
        with suppress(Unreadable):  # training will list it
            yield corpus.wave(int(stretch[seconds[stretch].argmax()]), rate, PIECE_SECONDS)


@dataclass(frozen=True)
class Utterances:
    """A data set for `Run`, to transcribe. An item has `pieces` that end at pauses, without the silent ones.

    A batch leaves its pieces on the `host`, where they are dealt into `passes` and padded.
    """

    corpus: Corpus
    family: Family

    @property
    def samples(self) -> Index:
        return self.corpus.samples

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: int) -> dict[str, Any]:
        family = self.family
        pieces = cut_at_pauses(self.corpus.wave(index, family.rate, _LONGEST_RECORDING), family.rate, PIECE_SECONDS)
        language = family.language_of(self.samples[index].language)
        return {"pieces": [family.item(piece) | {"language": language} for piece in pieces if piece.any()]}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        pieces = [piece | {"index": item["index"]} for item in items for piece in item["pieces"]]
        return {"host": pieces, "index": torch.tensor([item["index"] for item in items])}


def passes(items: Sequence[dict[str, Any]], budget: float, most: int) -> list[list[dict[str, Any]]]:
    """Groups that fit the budget by their real lengths, whatever the manifest said."""
    items = sorted(items, key=lambda item: -item["cost"])
    return [items[run] for run in _fill([item["cost"] for item in items], budget, most, padding=0.1)]


# Batches of similar length under a budget of padded seconds, as a function of the step

_GRAIN = 1.02  # lengths within this ratio count as equal, and so trade places from epoch to epoch
_PADDING = 0.08  # with the grain, under a tenth


def _fill(lengths: Sequence[float], budget: float, most: int, padding: float = _PADDING) -> Iterator[slice]:
    """Cut falling `lengths` into runs whose longest times their count fits the budget, or that hold just one."""
    start, total = 0, 0.0
    for i, length in enumerate(lengths):
        padded = lengths[start] * (i - start + 1)
        if i > start and (padded > budget or i - start == most or total + length < (1 - padding) * padded):
            yield slice(start, i)
            start, total = i, 0.0
        total += length
    if len(lengths):
        yield slice(start, len(lengths))


class Buckets:
    """A `Batching`, for `Bucketed`. An epoch walks `parts` consecutive parts, each shuffled within itself."""

    def __init__(self, seconds: np.ndarray, budget: float, most: int, seed: int, parts: int = 1) -> None:
        self._seconds, self._budget, self._most, self._seed = seconds, budget, most, seed
        self._edges = np.linspace(0, len(seconds), min(parts, len(seconds)) + 1).astype(int)
        self._batches = lru_cache(maxsize=2)(self._form)  # the loader runs ahead of the loop
        self._ends = list(accumulate(len(self._batches(0, part)) for part in range(len(self._edges) - 1)))
        self.steps_per_epoch = self._ends[-1]

    def __call__(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        part = bisect_right(self._ends, position)
        return self._batches(epoch, part)[position - (self._ends[part - 1] if part else 0)]

    def among(self, chosen: np.ndarray, number: int) -> "Buckets":
        """For the utterances of one window, when the data is larger than the cache."""
        return Buckets(self._seconds[chosen], self._budget, self._most, derive_seed(self._seed, "window", number))

    def _form(self, epoch: int, part: int) -> list[np.ndarray]:
        """The cuts depend on the rounded lengths alone, so every epoch has equally many batches."""
        rng = np.random.RandomState(derive_seed(self._seed, "buckets", epoch, part))
        first = self._edges[part]
        seconds = np.maximum(self._seconds[first : self._edges[part + 1]].astype(float), 0.01)
        rounded = _GRAIN ** np.ceil(np.log(seconds) / np.log(_GRAIN) - 1e-9)
        order = np.lexsort((rng.permutation(len(rounded)), -rounded))
        batches = [first + order[run] for run in _fill(rounded[order].tolist(), self._budget, self._most)]
        return [batches[i] for i in rng.permutation(len(batches))]


# --pack: filling Whisper's window with consecutive cues of a recording, and with unrelated short utterances

_WINDOW_S = 30
_SILENCE_S = 0.15  # between unrelated utterances
_PAUSE_S = 1.5  # up to this much between two cues is used as it is. More could hold speech that has no cue
_GRAIN_S = 0.2  # lengths within this count as equal, and so trade places from epoch to epoch


@dataclass(frozen=True)
class PackedSpeech(Utterances):
    """A training set for `Bucketed` with `batching`. The pieces of a batch are windows."""

    family: Whisper
    limit: float  # the longest utterance, in seconds
    speeds: Sequence[float]
    timestamps: float  # the share of the windows that have timestamp tokens

    def batching(self, windows: int, seed: int) -> "Packs":
        family, rows = self.family, self.samples
        stated = pc.dictionary_encode(rows.column("language"), null_encoding="encode")
        codes = [family.language_of(name and name.decode()) for name in stated.dictionary.to_pylist()]
        languages = np.array([codes.index(code) if code else -1 for code in codes])[stated.indices.to_numpy()]
        pauses = _pauses(rows)
        seconds = self.corpus.seconds + np.nan_to_num(pauses, nan=_SILENCE_S)
        names = rows.numbers("lot")
        continues = np.append(False, (names[1:] == names[:-1]) & (np.diff(rows.numbers("start")) > 0))
        return Packs(seconds, continues, languages, _WINDOW_S * min([1, *self.speeds]), windows, seed)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The utterances of a window have the same seed, and so draw alike."""
        family, sample = self.family, self.samples[index]
        window = random.random()  # by which `collate` knows them
        speed = random.choice(self.speeds or [1])
        timed = random.random() < self.timestamps
        language, text = family.language_of(sample.language), sample.text or ""
        try:
            family.timed_labels([Cue(0, 0, text)], language)
        except ValueError as error:
            raise Unreadable(sample.title, str(error)) from None
        pause = float(_pauses(self.samples[index : index + 1])[0])
        if not sample.span or math.isnan(pause) or sample.span[1] - sample.span[0] + pause > _WINDOW_S:
            pause = 0.0
        rate = round(family.rate / speed)
        wave = self.corpus.wave(index, rate, self.limit + pause, pause)
        if len(wave) > _WINDOW_S * family.rate:  # at that speed
            rate = family.rate
            wave = self.corpus.wave(index, rate, self.limit + pause, pause)[: _WINDOW_S * rate]
        said = max(1, len(wave) - round(pause * rate))
        after = wave[said:] if sample.span and pause else np.zeros(round(_SILENCE_S * family.rate), np.float32)
        return {
            "wave": wave[:said],
            "after": after,
            "text": text,
            "language": language,
            "window": window,
            "timed": timed,
        }

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        """What does not fit after all, by its true length or its tokens, starts a further window."""
        pieces = []
        for _, members in groupby(items, lambda item: item["window"]):
            window: list[dict[str, Any]] = []
            for member in members:
                if window and not self._labels([*window, member]):
                    pieces.append(self._joined(window))
                    window = []
                window.append(member)
            pieces.append(self._joined(window))
        return {"host": pieces, "index": torch.tensor([item["index"] for item in items])}

    def _labels(self, window: list[dict[str, Any]]) -> list[int] | None:
        family = self.family
        cues, start = [], 0
        for member in window:
            cues.append(Cue(start / family.rate, (start + len(member["wave"])) / family.rate, member["text"]))
            start += len(member["wave"]) + len(member["after"])
        if cues[-1].end > _WINDOW_S:
            return None
        try:
            if window[0]["timed"]:
                return family.timed_labels(cues, window[0]["language"])
            return family.labels(" ".join(cue.text for cue in cues), 0, window[0]["language"])
        except ValueError:
            return None

    def _joined(self, window: list[dict[str, Any]]) -> dict[str, Any]:
        wave = np.concatenate([member[part] for member in window for part in ("wave", "after")][:-1])
        return self.family.item(wave) | {"labels": self._labels(window), "index": window[0]["index"]}


def _pauses(rows: Index) -> np.ndarray:
    """The seconds until its recording's next cue, which may be held out. NaN if none follows soon."""
    if not rows.has("start"):
        return np.full(len(rows), np.nan)
    following = Index(rows.table, rows.stores, np.minimum(rows.positions + 1, len(rows.table) - 1))
    pauses = following.numbers("start") - rows.numbers("end")
    near = (following.numbers("lot") == rows.numbers("lot")) & (pauses > -0.1) & (pauses <= _PAUSE_S)
    return np.where(near, np.maximum(pauses, 0), np.nan)


class Packs:
    """A `Batching` whose rows are windows. Those of unknown language (-1) are joined only within a recording."""

    def __init__(
        self, seconds: np.ndarray, continues: np.ndarray, languages: np.ndarray, room: float, windows: int, seed: int
    ) -> None:
        self._given, self._room, self._windows, self._seed = (seconds, continues, languages), room, windows, seed
        # First, runs of consecutive cues. Any other utterance is a run by itself.
        self._edges = _cut(seconds, ~continues | np.append(False, np.diff(languages) != 0), room)
        lengths = _GRAIN_S * np.ceil(np.add.reduceat(seconds, self._edges[:-1]) / _GRAIN_S)
        languages = languages[self._edges[:-1]]
        self._kinds = np.unique(np.stack([languages, lengths]), axis=1, return_inverse=True)[1].ravel()
        # Then a place for each run in some window. An epoch fills the places with runs of the same kinds.
        order = np.lexsort((np.random.RandomState(derive_seed(seed, "packs")).permutation(len(lengths)), languages))
        apart = np.append(False, np.diff(languages[order]) != 0) | (languages[order] < 0)
        self._places, self._starts = self._kinds[order], _cut(lengths[order], apart, room + _SILENCE_S)
        self.steps_per_epoch = math.ceil((len(self._starts) - 1) / windows)
        self._epoch = lru_cache(maxsize=2)(self._deal)

    def among(self, chosen: np.ndarray, number: int) -> "Packs":
        seconds, continues, languages = (each[chosen] for each in self._given)
        continues = continues & np.append(False, np.diff(chosen.astype(int)) == 1)
        return Packs(seconds, continues, languages, self._room, self._windows, derive_seed(self._seed, number))

    def _deal(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The run in each place, and the order of the windows."""
        rng = np.random.RandomState(derive_seed(self._seed, "packs", epoch))
        runs = np.empty(len(self._places), int)
        runs[np.argsort(self._places, kind="stable")] = np.lexsort((rng.permutation(len(runs)), self._kinds))
        return runs, rng.permutation(len(self._starts) - 1)

    def __call__(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        runs, order = self._epoch(epoch)
        rows = []
        for window in order[position * self._windows : (position + 1) * self._windows]:
            own = runs[self._starts[window] : self._starts[window + 1]]
            rows.append([index for run in own for index in range(self._edges[run], self._edges[run + 1])])
        return np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])


def _cut(seconds: np.ndarray, apart: np.ndarray, room: float) -> np.ndarray:
    """Where each stretch that fits `room` starts, and the end. One starts wherever `apart` is true."""
    edges, total = [], math.inf
    for position, (length, starts) in enumerate(zip(seconds.tolist(), apart.tolist(), strict=True)):
        if starts or total + length > room:
            edges.append(position)
            total = 0.0
        total += length
    return np.array([*edges, len(seconds)])


# The demo's "speech": each letter is a tone, and so is the space

_RATE, _WORDS = 16_000, ("do", "re", "mi", "fa", "so", "la", "ti")
_HERTZ = {letter: 400 + 300 * i for i, letter in enumerate(sorted(set(" ".join(_WORDS))))}


def demo_speech(folder: Path) -> str:
    say(f"demo: this is generated audio, with a tone for each letter, in {folder}")
    on_main(lambda: sung_words(folder))
    return str(folder)


def tones(text: str, rng: np.random.RandomState) -> np.ndarray:
    parts = []
    for letter in f"_{text}_":
        t = np.arange(rng.randint(1200, 2000)) / _RATE
        parts.append(np.sin(2 * np.pi * _HERTZ.get(letter, 0) * t) * rng.uniform(0.3, 0.6))  # "_" is silent
    sound = np.concatenate(parts)
    return sound + 0.02 * rng.randn(len(sound))


def write_wav(path: Path, sound: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, open_wav(str(temporary), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((32767 * sound).astype("<i2").tobytes())


def sung_words(folder: Path, train: int = 240, val: int = 40) -> None:
    """train/ and val/, each with WAV files and a metadata.csv."""
    rng = np.random.RandomState(0)
    for split, count in [("train", train), ("val", val)]:
        rows = [(f"{i}.wav", " ".join(rng.choice(_WORDS, rng.randint(1, 5)))) for i in range(count)]
        for name, text in rows:
            write_wav(folder / split / name, tones(text, rng))
        write_csv(folder / split / "metadata.csv", ["file_name", "text"], rows)
