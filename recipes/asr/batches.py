"""Filling Whisper's 30 s window: with consecutive cues of a recording, and with unrelated short utterances."""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from common.errors import Unreadable
from common.orders import Batch, derive_seed
from readers.index import Index
from readers.speech import Corpus
from recipes.asr.family import Cue

# Batches of similar length under a budget of padded seconds, as a function of the step.


_GRAIN = 1.02  # lengths within this ratio count as equal, and so trade places from epoch to epoch
_PADDING = 0.08  # with the grain, under a tenth


def pack(lengths: Sequence[float], budget: float, most: int, padding: float = _PADDING) -> Iterator[slice]:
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
        first, rng = self._edges[part], np.random.RandomState(derive_seed(self._seed, "buckets", epoch, part))
        seconds = np.maximum(self._seconds[first : self._edges[part + 1]].astype(float), 0.01)
        rounded = _GRAIN ** np.ceil(np.log(seconds) / np.log(_GRAIN) - 1e-9)
        order = np.lexsort((rng.permutation(len(rounded)), -rounded))
        batches = [first + order[run] for run in pack(rounded[order].tolist(), self._budget, self._most)]
        return [batches[i] for i in rng.permutation(len(batches))]


_WINDOW_S = 30
_SILENCE_S = 0.15  # between unrelated utterances
_PAUSE_S = 1.5  # up to this much between two cues is used as it is. More could hold speech that has no cue
_GRAIN_S = 0.2  # lengths within this count as equal, and so trade places from epoch to epoch


@dataclass(frozen=True)
class PackedSpeech:
    """A training set for `Bucketed` with `batching`. `recipe` is the script's, and a batch is like its own."""

    corpus: Corpus
    recipe: Any

    def __len__(self) -> int:
        return len(self.corpus)

    def batching(self) -> "_Packs":
        cfg, family, rows = self.recipe.cfg, self.recipe.family, self.corpus.samples
        stated = pc.dictionary_encode(rows.column("language"), null_encoding="encode")
        codes = [family.language_of(name and name.decode()) for name in stated.dictionary.to_pylist()]
        languages = np.array([codes.index(code) if code else -1 for code in codes])[stated.indices.to_numpy()]
        pauses = _pauses(rows)
        seconds = self.corpus.seconds + np.nan_to_num(pauses, nan=_SILENCE_S)
        names = rows.numbers("lot")
        continues = np.append(False, (names[1:] == names[:-1]) & (np.diff(rows.numbers("start")) > 0))
        windows = max(1, min(cfg.batch_size, int(cfg.batch_seconds / _WINDOW_S)))
        return _Packs(seconds, continues, languages, _WINDOW_S * min([1, *cfg.speeds]), windows, cfg.seed)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The utterances of a window have the same seed, and so draw alike."""
        recipe, sample = self.recipe, self.corpus.samples[index]
        window, speed, timed = random.random(), random.choice(recipe.cfg.speeds or [1]), random.random()
        language, text = recipe.family.language_of(sample.language), sample.text or ""
        try:
            recipe.family.timed_labels([Cue(0, 0, text)], language)
        except ValueError as error:
            raise Unreadable(sample.title, str(error)) from None
        pause = float(_pauses(self.corpus.samples[index : index + 1])[0])
        pause = 0.0 if not sample.span or math.isnan(pause) or sample.span[1] - sample.span[0] + pause > 30 else pause
        rate = round(recipe.rate / speed)
        if len(wave := self._wave(index, rate, pause)) > _WINDOW_S * recipe.rate:
            rate, wave = recipe.rate, self._wave(index, recipe.rate, pause)[: _WINDOW_S * recipe.rate]
        said = max(1, len(wave) - round(pause * rate))
        after = wave[said:] if sample.span and pause else np.zeros(round(_SILENCE_S * recipe.rate), np.float32)
        item = {"wave": wave[:said], "after": after, "text": text, "language": language}
        return item | {"window": window, "timed": timed < recipe.cfg.timestamps}

    def _wave(self, index: int, rate: int, pause: float) -> np.ndarray:
        return self.corpus.wave(index, rate, self.recipe.limit + pause, pause)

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
        cues, start, family = [], 0, self.recipe.family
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
        return self.recipe.item(wave) | {"labels": self._labels(window), "index": window[0]["index"]}


def _pauses(rows: Index) -> np.ndarray:
    """The seconds until its recording's next cue, which may be held out. NaN if none follows soon."""
    if not rows.has("start"):
        return np.full(len(rows), np.nan)
    following = Index(rows.table, rows.stores, np.minimum(rows.positions + 1, len(rows.table) - 1))
    pauses = following.numbers("start") - rows.numbers("end")
    near = (following.numbers("lot") == rows.numbers("lot")) & (pauses > -0.1) & (pauses <= _PAUSE_S)
    return np.where(near, np.maximum(pauses, 0), np.nan)


class _Packs:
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
        self._epoch = lru_cache(maxsize=2)(self._fill)

    def among(self, chosen: np.ndarray, number: int) -> "_Packs":
        seconds, continues, languages = (each[chosen] for each in self._given)
        continues = continues & np.append(False, np.diff(chosen.astype(int)) == 1)
        return _Packs(seconds, continues, languages, self._room, self._windows, derive_seed(self._seed, number))

    def _fill(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The run in each place, and the order of the windows."""
        rng, runs = np.random.RandomState(derive_seed(self._seed, "packs", epoch)), np.empty(len(self._places), int)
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
