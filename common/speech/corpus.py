"""Utterances in an index file, with a few numbers for each in memory; and their splits."""

import hashlib
import marshal
import math
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from ..config import RunConfig
from ..data._ledger import Entry, held_before
from ..data._reading import VERSION
from ..data._spans import part_of_file
from ..data._split_names import SPLITS
from ..data._stores import located
from ..data.samples import Sample
from ..errors import UsageError
from ..logs import say
from ..media._failures import unreadable
from ..media.sound import decode_sound, sound_seconds
from .sources import Utterance

MEASURED = 20_000  # up to this many files have their length read from their header
_MAX_HELD_OUT = 500  # some thousands of words, and quick to transcribe
_CODES = (None, *SPLITS)  # by their number in the index
_ROW = np.dtype([("start", "i8"), ("end", "i8"), ("seconds", "f4"), ("name", "u4"), ("content", "u4"), ("split", "u1")])


@dataclass(frozen=True)
class Corpus:
    """A sequence of utterances. Their names and texts stay in `path`."""

    path: Path
    _rows: np.ndarray
    _stores: list[Any]
    characters: frozenset[str]  # of the transcripts
    left_out: dict[str, str]  # file: reason
    _grouped: bool = False  # whether a row's "name" is that of its group
    _absolute: bool = False  # whether some name is an absolute path

    @classmethod
    def build(cls, utterances: Iterable[Utterance], path: Path, transcribed: bool = True) -> "Corpus":
        """Write the index. Lengths that are not stated are NaN until `measured`."""
        stores: dict[int, tuple[int, Any]] = {}
        characters: set[str] = set()
        left_out, numbers, position = {}, array("d"), 0
        grouped = absolute = False
        with path.open("wb") as file:
            for utterance in utterances:
                sample, text = utterance.sample, utterance.sample.text or ""
                if problem := utterance.problem or ("empty transcript" if transcribed and not text else None):
                    left_out[utterance.file] = problem
                    continue
                characters.update(text)
                store = stores.setdefault(id(sample.store), (len(stores), sample.store))[0]
                record = store, sample.name, sample.key, sample.size, text, utterance.span, sample.channel, sample.group
                size = file.write(marshal.dumps(record))
                name = zlib.crc32(f"{sample.name}{utterance.span}".encode("utf-8", "replace"))
                content = zlib.crc32(f"{text}{sample.channel or ''}".encode("utf-8", "replace"), name)
                if sample.group:
                    name, grouped = zlib.crc32(sample.group.encode("utf-8", "replace")), True
                absolute = absolute or os.path.isabs(sample.name)
                numbers.extend(
                    (position, position + size, utterance.seconds, name, content, _CODES.index(sample.split))
                )
                position += size
        rows = unstructured_to_structured(np.asarray(numbers).reshape(-1, len(_ROW.descr)), _ROW)
        kept = [store for _, store in stores.values()]
        return cls(path, rows, kept, frozenset(characters), left_out, grouped, absolute)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Utterance:
        (utterance,) = self._read(self._rows[index : index + 1])
        return utterance

    def __iter__(self) -> Iterator[Utterance]:
        return self._read(self._rows)

    def _read(self, rows: np.ndarray) -> Iterator[Utterance]:
        with self.path.open("rb") as file:
            for start, end, seconds, *_ in map(np.void.item, rows):
                file.seek(start)
                store, name, key, size, text, span, channel, group = marshal.loads(file.read(end - start))
                sample = Sample(name, self._stores[store], size=size, _key=key, text=text, channel=channel, group=group)
                yield Utterance(sample, seconds, span)

    @property
    def seconds(self) -> np.ndarray:
        return self._rows["seconds"]

    def select(self, chosen: np.ndarray) -> "Corpus":
        return replace(self, _rows=self._rows[chosen])

    def split(self, *names: str | None) -> "Corpus":
        """The first of these splits that has utterances; otherwise an empty corpus."""
        return next(
            filter(None, (self.select(self._rows["split"] == _CODES.index(n)) for n in names)),
            self.select(np.arange(0)),
        )

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus"]:
        """The rest, and a share that depends on the names alone. A file or a group lands on one side."""
        # The multiplication scatters the checksums of similar names.
        keys = (self._rows["name"].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
        distinct, sizes = np.unique(keys, return_counts=True)
        if len(distinct) < 2:
            what = "groups" if self._grouped else "usable utterances"
            raise UsageError(f"a run needs two {what}: one to train on and one to hold out. Check the data.")
        count = min(max(1, round(share * len(distinct))), _MAX_HELD_OUT)
        if self._grouped:  # as many groups as come nearest to the share of the utterances
            count = 1 + int(np.abs(sizes[:-1].cumsum() - min(share * len(self), _MAX_HELD_OUT)).argmin())
        held = keys <= distinct[count - 1]
        return self.select(~held), self.select(held)

    def hold_out_for(self, cfg: RunConfig, split: str, share: float) -> tuple["Corpus", "Corpus"]:
        """What the run has held out as `split` stays so, whatever files come or go."""
        before = held_before(cfg, split, map(str, self._rows["name"]))
        held = np.isin(self._rows["name"], list(map(int, before)))
        return (self.select(~held), self.select(held)) if before and not held.all() else self.hold_out(share)

    def entries(self, split: str) -> Iterator[Entry]:
        """For the run's ledger. A length in milliseconds stands for the size, which may be unknown."""
        for utterance, row in zip(self, self._rows, strict=True):
            name = utterance.sample.name + part_of_file(utterance.span, utterance.sample.channel)
            yield Entry(split, name, str(row["name"]), round(1000 * utterance.seconds), str(row["content"]))

    def without(self, *others: "Corpus") -> "Corpus":
        """`others` are selections from the same index."""
        return self.select(~np.isin(self._rows["start"], np.concatenate([other._rows["start"] for other in others])))

    def without_longer(self, limit: float) -> "Corpus":
        """In a corpus too large to measure, a length may be wrong; there a long file is found out when it is read."""
        too_long = (self.seconds > limit) & (len(self) <= MEASURED)
        if too_long.all():
            raise UsageError(f"every training utterance is longer than {limit:g} s. Cut them, or see --max_seconds.")
        reasons = {each.file: f"longer than the limit of {limit:g} s" for each in self._read(self._rows[too_long])}
        return replace(self.select(~too_long), left_out=self.left_out | reasons)

    def fingerprint(self) -> dict[str, Any]:
        """For `Run.expect`."""
        columns = {"file names or order": "name", "transcripts": "content", "lengths": "seconds"}
        digests = {
            what: hashlib.sha256(self._rows[column].tobytes()).hexdigest()[:16] for what, column in columns.items()
        }
        return {"files": len(self), **digests, "reading": 1 if self._absolute else VERSION}

    def wave(self, index: int, rate: int, limit: float) -> np.ndarray:
        utterance = self[index]
        try:
            with located(utterance.sample).open() as file:
                return decode_sound(file, rate, limit, utterance.span, utterance.sample.channel)
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, utterance.file) from None

    def measured(self) -> "Corpus":
        """With a length for every utterance, and without the files that turn out not to open.

        A stated length counts only in a corpus too large to measure. There, unknown lengths are measured if they
        are few, and otherwise estimated from the files' sizes. A wrong length costs padding, and nothing else.
        """
        rows, left_out = self._rows.copy(), dict(self.left_out)
        unknown = np.flatnonzero(~(rows["seconds"] > 0.011) | (len(self) <= MEASURED))  # FunASR's "missing" is 10 ms
        probed = unknown if len(unknown) <= MEASURED else unknown[:: len(unknown) // 200]
        usable = np.ones(len(self), bool)
        with ThreadPoolExecutor(8) as pool:  # a network file system answers slowly, but many at once
            for index, (seconds, problem) in zip(probed, pool.map(self._measure, probed), strict=True):
                rows["seconds"][index], usable[index] = seconds, problem is None
                left_out |= {self[index].file: problem} if problem else {}
        if len(probed) < len(unknown):
            say(f"note: {len(unknown)} utterances state no length, so it is estimated from their file sizes")
            sizes = np.fromiter((located(each.sample).size for each in self._read(rows[unknown])), float)
            known = np.isin(unknown, probed[usable[probed]]) & (sizes > 0)
            rate = np.median(rows["seconds"][unknown[known]] / sizes[known]) if known.any() else 1 / 32_000
            rows["seconds"][unknown] = np.maximum(sizes * rate, 0.1)
        return replace(self, _rows=rows[usable], left_out=left_out)

    def _measure(self, index: int) -> tuple[float, str | None]:
        utterance = self[index]
        try:
            with located(utterance.sample).open() as file:
                start, end = utterance.span or (0, math.inf)
                return (utterance.seconds if end < math.inf else max(0, sound_seconds(file) - start)), None
        except Exception as error:
            return math.nan, unreadable(error, utterance.file).reason


class Corpora(NamedTuple):
    """A run's splits. `dev` is the slice of the training split that ranks checkpoints, if there is one."""

    train: Corpus
    dev: Corpus | None
    val: Corpus

    @property
    def files(self) -> int:
        return len(self.train) + len(self.dev or ()) + len(self.val) + len(self.train.left_out | self.val.left_out)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of the training and of the validation data, for `Run.start`."""
        return self.train.fingerprint(), self.val.fingerprint()

    def entries(self) -> Iterator[Entry]:
        for split, corpus in [("val", self.val), ("dev", self.dev), ("train", self.train)]:
            if corpus:
                yield from corpus.entries(split)
