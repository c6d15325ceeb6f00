"""Utterances in an index; and their splits."""

import hashlib
import math
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..config import RunConfig
from ..data._index import Index
from ..data._ledger import entries, held_before
from ..data._reading import VERSION
from ..data._record import tell, watch_loose
from ..data._saved import Listing
from ..data._spans import part_of_file
from ..data._stores import Files, located
from ..data._texts import as_column, digest, joined, spelled
from ..data.samples import Sample
from ..errors import UsageError
from ..media._failures import unreadable
from ..media.sound import decode_sound, sound_seconds
from .sources import Utterance

MEASURED = 20_000  # up to this many files have their length read from their header
_MAX_HELD_OUT = 500  # some thousands of words, and quick to transcribe


@dataclass(frozen=True)
class Corpus:
    """A sequence of utterances. Its index has two more columns, of checksums: `unit` and `content`."""

    path: Path  # of the index
    _rows: Index
    _stores: Sequence[Any]
    characters: frozenset[str]  # of the transcripts
    left_out: dict[str, str]  # file: reason
    _grouped: bool = False  # whether a row's `unit` is that of its group, and not of its name
    _absolute: bool = False  # whether some name is an absolute path

    @classmethod
    def build(cls, utterances: Iterable[Utterance], path: Path, transcribed: bool = True) -> "Corpus":
        """Write the index. Lengths that are not stated are NaN until `measured`."""
        characters: set[str] = set()
        left_out, seconds, units, contents = {}, array("f"), array("I"), array("I")
        grouped = absolute = False

        def samples() -> Iterator[Sample]:
            nonlocal grouped, absolute
            for utterance in utterances:
                sample, text = utterance.sample, utterance.sample.text or ""
                if problem := utterance.problem or ("empty transcript" if transcribed and not text else None):
                    left_out[utterance.file] = problem
                    continue
                characters.update(text)
                name = zlib.crc32(f"{sample.name}{utterance.span}".encode("utf-8", "replace"))
                contents.append(zlib.crc32(f"{text}{sample.channel or ''}".encode("utf-8", "replace"), name))
                units.append(zlib.crc32(sample.group.encode("utf-8", "replace")) if sample.group else name)
                seconds.append(utterance.seconds)
                grouped, absolute = grouped or bool(sample.group), absolute or os.path.isabs(sample.name)
                same = (sample.text, sample.span) == (text, utterance.span)
                yield sample if same else replace(sample, text=text, span=utterance.span)

        index = Index.of(samples())
        for name, values in {"seconds": seconds, "unit": units, "content": contents}.items():
            index = index.with_column(name, pa.array(np.asarray(values)))
        index = index.saved_as(path)
        pa.default_memory_pool().release_unused()
        return cls(path, index, index.stores, frozenset(characters), left_out, grouped, absolute)

    def as_listing(self) -> Listing:
        return Listing({"all": self._rows}, [sorted(self.characters), self.left_out, self._grouped, self._absolute])

    @classmethod
    def from_listing(cls, listing: Listing) -> "Corpus":
        rows, (characters, *rest) = listing.parts["all"], listing.extra
        return cls(rows.file or Path(), rows, rows.stores, frozenset(characters), *rest)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Utterance:
        return _utterance(self._rows[index])

    def __iter__(self) -> Iterator[Utterance]:
        return map(_utterance, self._rows)

    @property
    def samples(self) -> Index:
        return self._rows

    @property
    def seconds(self) -> np.ndarray:
        return self._rows.numbers("seconds")

    def select(self, chosen: np.ndarray) -> "Corpus":
        return replace(self, _rows=self._rows.take(np.arange(len(self))[chosen]))

    def split(self, *names: str | None) -> "Corpus":
        """The first of these splits that has utterances; otherwise an empty corpus."""
        return next(filter(None, (self.select(self._rows.equal("split", n)) for n in names)), self.select(np.arange(0)))

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus"]:
        """The rest, and a share that depends on the names alone. A file or a group lands on one side."""
        # The multiplication scatters the checksums of similar names.
        keys = (self._rows.numbers("unit").astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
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
        held = held_before(cfg, split, spelled(self._rows.column("unit")))
        return self.hold_out(share) if held is None else (self.select(~held), self.select(held))

    def entries(self, split: str) -> Any:
        """For the run's ledger. A length in milliseconds stands for the size, which may be unknown."""
        rows, names = self._rows, self._rows.titles()
        if rows.has("channel"):
            names = as_column(sample.name + part_of_file(sample.span, sample.channel) for sample in rows)
        lengths = np.rint(1000 * np.nan_to_num(self.seconds.astype(float))).astype(np.int64)
        contents = joined(spelled(rows.column("content")), rows.column("language"))
        return entries(split, names, lengths, contents, spelled(rows.column("unit")))

    def without(self, *others: "Corpus") -> "Corpus":
        """`others` are selections from the same index."""
        return replace(self, _rows=self._rows.without(*(other._rows for other in others)))

    def without_longer(self, limit: float) -> "Corpus":
        """In a corpus too large to measure, a length may be wrong; there a long file is found out when it is read."""
        too_long = (self.seconds > limit) & (len(self) <= MEASURED)
        if too_long.all():
            raise UsageError(f"every training utterance is longer than {limit:g} s. Cut them, or see --max_seconds.")
        reasons = {each.file: f"longer than the limit of {limit:g} s" for each in self.select(too_long)}
        return replace(self.select(~too_long), left_out=self.left_out | reasons)

    def fingerprint(self) -> dict[str, Any]:
        """For `Run.expect`."""
        columns = {"file names or order": "unit", "transcripts": "content", "lengths": "seconds"}
        digests = {
            what: hashlib.sha256(self._rows.numbers(column).data).hexdigest()[:16] for what, column in columns.items()
        }
        digests |= {"languages": digest(self._rows.column("language"))}
        return {"files": len(self), **digests, "reading": 1 if self._absolute else VERSION}

    def wave(self, index: int, rate: int, limit: float, longer: float = 0.0) -> np.ndarray:
        """A part of a recording can be read `longer` by some seconds."""
        utterance = self[index]
        span = utterance.span and (utterance.span[0], utterance.span[1] + longer)
        try:
            with located(utterance.sample).open() as file:
                return decode_sound(file, rate, limit, span, utterance.sample.channel)
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, utterance.file) from None

    def measured(self) -> "Corpus":
        """With a length for every utterance, and without the files that turn out not to open.

        A stated length counts only in a corpus too large to measure. There, unknown lengths are measured if they
        are few, and otherwise estimated from the files' sizes. A wrong length costs padding, and nothing else.
        """
        lengths, left_out = self.seconds.copy(), dict(self.left_out)
        unknown = np.flatnonzero(~(lengths > 0.011) | (len(self) <= MEASURED))  # FunASR's "missing" is 10 ms
        probed = unknown if len(unknown) <= MEASURED else unknown[:: len(unknown) // 200]
        usable = np.ones(len(self), bool)
        for sample in self._rows.take(probed):
            if isinstance(sample.store, Files):
                watch_loose(located(sample).file)
        with ThreadPoolExecutor(8) as pool:  # a network file system answers slowly, but many at once
            for index, (seconds, problem) in zip(probed, pool.map(self._measure, probed), strict=True):
                lengths[index], usable[index] = seconds, problem is None
                left_out |= {self[index].file: problem} if problem else {}
        if len(probed) < len(unknown):
            tell(f"note: {len(unknown)} utterances state no length, so it is estimated from their file sizes")
            sizes = np.fromiter((located(each.sample).size for each in self.select(unknown)), float)
            known = np.isin(unknown, probed[usable[probed]]) & (sizes > 0)
            rate = np.median(lengths[unknown[known]] / sizes[known]) if known.any() else 1 / 32_000
            lengths[unknown] = np.maximum(sizes * rate, 0.1)
        path = self.path.with_name(f"{self.path.name}.measured")
        rows = self._rows.with_column("seconds", pa.array(lengths))
        rows = (rows if usable.all() else rows.take(usable)).saved_as(path)  # taking rows copies all columns
        return replace(self, path=path, _rows=rows, left_out=left_out)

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

    def entries(self) -> Any:
        parts = {"val": self.val, "dev": self.dev, "train": self.train}
        return pa.concat_tables(corpus.entries(split) for split, corpus in parts.items() if corpus)


def _utterance(sample: Sample) -> Utterance:
    utterance = Utterance(sample, math.nan if sample.seconds is None else sample.seconds, sample.span)
    sample.seconds = sample.span = None
    return utterance
