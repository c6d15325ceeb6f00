"""A corpus read from a source, and divided into training, dev and validation utterances."""

import hashlib
import math
import os
import secrets
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from common.config import RunConfig
from common.errors import UsageError, clipped, quoted, some
from common.logs import say
from readers.columns import TEXT_NAMES, as_channel, as_number, as_transcript, part_of_file
from readers.index import Index, as_column, digest, joined, spelled
from readers.layout import splits_among
from readers.ledger import Ledger, entries, held_before
from readers.manifests import METADATA_FILES, Locator, Manifest
from readers.reading import VERSION, Reading, progress, tell, watch, watch_loose
from readers.samples import Files, Refused, Sample, located, raise_unless_damaged, unreadable
from readers.saved import Listing, saved_listing
from readers.sound import AUDIO_EXTENSIONS, decode_sound, sound_seconds
from readers.sources import stream_source
from readers.splits import check_listing, write_listing
from readers.trees import Folder

# The sources that only speech has: Kaldi folders, and FunASR's lists of manifests.


_Listed = Iterator[tuple[Sample, str | None]]  # each sample, and why it cannot be used


def stream_corpus(source: str, reading: Reading) -> _Listed:
    path = Path(source)
    if folders := _kaldi_folders(path):
        for folder in [path, path / "data", *folders]:
            watch(folder)
        reading.tell(f"layout: Kaldi's, in {some([folder.name or '.' for folder in folders])}")
        for folder, split in folders.items():
            yield from _kaldi(folder, split, reading)
        return
    if manifests := _listed_manifests(path, reading):
        tables = (Manifest(Folder(os.path.dirname(each)), os.path.basename(each), reading) for each in manifests)
        samples: Iterator[Sample] = (sample for table in tables for sample, _ in table.rows(lazily=True))
    else:
        samples = iter(stream_source(source, reading, lazily=True))
    first = list(islice(samples, 200))
    already_cut = _are_cut_already(first)
    if already_cut:
        reading.tell("note: the files are as long as their rows' times say, so they are not cut again")
    for sample in chain(first, samples):
        if already_cut:
            sample.span = sample.seconds = None
        if isinstance(sample.store, Refused):
            yield sample, sample.store.reason
        else:
            yield sample, "an address, not a file: download it first" if "://" in sample.name else None


def _are_cut_already(samples: list[Sample]) -> bool:
    """Many corpora of short files say where in a longer recording each came from."""
    verdicts = []
    for sample in [sample for sample in samples if sample.span and 0 < sample.span[0] < sample.span[1] < math.inf][:5]:
        start, end = sample.span or (0, 0)
        try:
            with located(sample).open() as file:
                seconds = sound_seconds(file)
        except Exception as error:  # it is listed when the corpus is measured
            raise_unless_damaged(error, sample.file)
            continue
        verdicts.append(abs(seconds - (end - start)) < min(0.2, start / 2))
    return bool(verdicts) and all(verdicts)


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    watch(path)
    return reading.text_file(str(path), lambda: path.open("rb")).lines()


def _listed_manifests(path: Path, reading: Reading) -> list[str]:
    """FunASR's list of JSON Lines files, one path a line. Empty if `path` is something else."""
    if not os.path.isfile(path) or path.suffix.lower() not in ("", ".list", ".lst", ".txt"):
        return []

    def lines() -> Iterator[str]:
        return filter(None, map(str.strip, _lines(path, reading)))

    if not any(line.lower().endswith((".jsonl", ".json")) for line in islice(lines(), 1)):
        return []
    return [located(Sample(line, Files(str(path.parent)))).file for line in lines()]


def _kaldi_folders(path: Path) -> dict[Path, str | None]:
    """The folder itself, or those below it that are named for splits."""
    if path.name == "wav.scp" or os.path.isfile(path / "wav.scp"):
        return {path if path.is_dir() else path.parent: None}
    if not os.path.isdir(path) or any((path / name).exists() for name in METADATA_FILES):
        return {}
    for parent in (path, path / "data"):
        splits = splits_among([file.parent.name for file in sorted(parent.glob("*/wav.scp"))], may_be_classes=False)
        if splits:
            return {parent / name: split for name, split in splits.items()}
    return {}


def _kaldi(folder: Path, split: str | None, reading: Reading) -> _Listed:
    """wav.scp, text, and perhaps segments, joined on their keys."""
    files, recordings, transcribed = Files(str(folder)), _keyed(folder / "wav.scp", reading), bool(reading.text_columns)
    texts = _keyed(folder / "text", reading) if transcribed else {}
    segments = _keyed(folder / "segments", reading) if (folder / "segments").is_file() else None
    speakers = {}
    if (reading.group_column or "").lower() in ("speaker", "spk", "utt2spk"):
        speakers = _keyed(folder / "utt2spk", reading)
        reading.roles.add("group")
    where, locator = str(folder / "wav.scp"), Locator(Folder(str(folder)), "", reading)
    locator.survey((name for name in recordings.values() if not name.endswith("|")), where)
    reading.roles.add("file")
    keys = recordings if segments is None else segments
    for key in keys:
        recording, *times = [key] if segments is None else segments[key].split() or [""]
        name, problem = recordings.get(recording, ""), None
        if not name:
            problem = f"{clipped(recording)} has no file in wav.scp"
        elif name.endswith("|"):
            problem = f"{clipped(key)} is a command, and commands are never run: write its output to a file"
        sample = Sample(name or f"wav.scp: {key}", files) if problem else locator.find(name, where, lazily=True)[0]
        if transcribed:
            sample.text = as_transcript(texts.get(key))
            problem = problem or (None if key in texts else f"{clipped(key)} is not in `text`")
        if segments is not None:
            _cut(sample, times, f"{folder / 'segments'}: {quoted(key)}")
        sample.split, sample.group = split, speakers.get(key)
        yield sample, problem
    for key in texts:
        if key not in keys:
            where = "wav.scp" if segments is None else "segments"
            yield Sample(f"text: {key}", files), f"{clipped(key)} is in `text` but not in {where}"


def _cut(sample: Sample, fields: list[str], where: str) -> None:
    """A start, an end or -1 for the recording's, and perhaps a channel."""
    start, end, channel = [*fields, "", "", ""][:3]
    span = as_number(start), math.inf if as_number(end) == -1 else as_number(end)
    if not 0 <= span[0] < span[1]:
        raise UsageError(f"{where} needs a recording, a start and a later end. Correct it.")
    sample.span = None if span == (0, math.inf) else span
    sample.seconds = None if span[1] == math.inf else span[1] - span[0]
    sample.channel = as_channel(channel)


def _keyed(path: Path, reading: Reading) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, line in enumerate(_lines(path, reading), 1):
        if fields := line.split(maxsplit=1):
            if fields[0] in table:
                raise UsageError(f"{path}, line {number}: the key {quoted(fields[0])} comes twice. Remove one.")
            table[fields[0]] = "".join(fields[1:]).strip()
    return table


# From what the user names with --data to utterances, one at a time: a corpus may be too large for a list.


@dataclass(slots=True)
class Utterance:
    sample: Sample
    seconds: float = math.nan  # as stated
    span: tuple[float, float] | None = None  # if it is only a part of the file
    problem: str | None = None  # why it cannot be used, if that is already known

    @property
    def file(self) -> str:
        return self.sample.file + part_of_file(self.span, self.sample.channel)


def read_utterances(
    source: str,
    file_column: str | None = None,
    text_column: str | None = None,
    transcribed: bool = True,
    *,
    cfg: RunConfig | None = None,
) -> Iterator[Utterance]:
    """`cfg` adds the other flags that say how to read data."""
    texts: Sequence[str] = [text_column] if text_column else TEXT_NAMES
    if not cfg:
        reading = Reading(AUDIO_EXTENSIONS, file_column, text_columns=texts if transcribed else (), labels="none")
    elif not transcribed:
        reading = Reading.for_predicting(cfg, AUDIO_EXTENSIONS)
    else:
        reading = Reading.for_run(cfg, AUDIO_EXTENSIONS, text_columns=texts, label_column=None, labels="none")
        if source == cfg.val_data != cfg.data:
            reading.split_column = reading.group_column = None
    for sample, problem in stream_corpus(source, reading):
        yield Utterance(sample, sample.seconds or math.nan, sample.span, problem)
    reading.show(source)
    reading.check_flags(source)


# Utterances in an index; and their splits.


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

    def ledger(self) -> Ledger:
        return Ledger(self.entries)

    def entries(self) -> Any:
        parts = {"val": self.val, "dev": self.dev, "train": self.train}
        return pa.concat_tables(corpus.entries(split) for split, corpus in parts.items() if corpus)


def _utterance(sample: Sample) -> Utterance:
    utterance = Utterance(sample, math.nan if sample.seconds is None else sample.seconds, sample.span)
    sample.seconds = sample.span = None
    return utterance


def index_corpus(cfg: RunConfig, source: str, index: Path, text_column: str | None, transcribed: bool = True) -> Corpus:
    """Within a run, later launches reuse the index. Otherwise it stays in a new file beside `index`."""

    def build() -> Listing:
        utterances = read_utterances(source, text_column=text_column, transcribed=transcribed, cfg=cfg)
        own = index.with_name(f"{index.name}-{secrets.token_hex(4)}")
        corpus = Corpus.build(progress(utterances, source, " utterances"), own, transcribed)
        if transcribed:
            corpus = corpus.measured()
        if not len(corpus):
            example = next((f": {clipped(file, 200)}: {why}" for file, why in corpus.left_out.items()), "")
            needs = "It needs sound files with transcripts, in a table or in a .txt beside each. See also --files_dir."
            raise UsageError(f"{source} has no usable utterance{example}. {needs}")
        return corpus.as_listing()

    options = "speech", text_column, transcribed, source == cfg.val_data != cfg.data
    return Corpus.from_listing(saved_listing(cfg, [source], options, build))


def divide(cfg: RunConfig, corpus: Corpus, val_data: Corpus | None, dev_share: float | None) -> Corpora:
    """`val_data` is the corpus of --val_data."""
    if cfg.rating_column or cfg.labels != "auto":
        say("note: --rating_column and --labels have no effect on speech")
    train = corpus.split("train", None) or corpus
    own_val = None if train is corpus or val_data else corpus.split("val", "test")
    val = (val_data.split("val", "test") or val_data) if val_data else own_val
    if unused := len(corpus) - len(train) - len(own_val or ()):
        say(f"note: leaving out {unused} utterances that are in neither the training nor the validation split")
    # A test split is for the final score. Choosing checkpoints by it would flatter that score.
    if dev_share is None and own_val and not corpus.split("val"):
        dev_share = cfg.val_share
    if not val:
        train, val = train.hold_out_for(cfg, "val", cfg.val_share)
        say(f"note: no validation split, so {len(val)} utterances are held out (--val_share)")
    elif cfg.group_column and val.samples.counts("group").keys() & train.samples.counts("group").keys():
        say(f"warning: training and validation share values of {cfg.group_column}")
    train, dev = train.hold_out_for(cfg, "dev", dev_share) if dev_share else (train, None)
    sizes = {"training": train, "dev": dev, "validation": val}
    say("data: " + ", ".join(f"{len(c)} {name} ({c.seconds.sum() / 60:.1f} min)" for name, c in sizes.items() if c))
    return Corpora(train, dev, val)


def list_data(cfg: RunConfig, text_column: str | None, dev_share: float | None, longest: float) -> dict[str, int]:
    """For --list_data. Utterances that cannot be used, or are too long to train on, are `unused`."""
    check_listing(cfg)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        corpus = index_corpus(cfg, cfg.data or "", Path(scratch, "data"), text_column)
        val_data = index_corpus(cfg, cfg.val_data, Path(scratch, "val"), text_column) if cfg.val_data else None
        train, dev, val = divide(cfg, corpus, val_data, dev_share)
        train = train.without_longer(longest)
        unused = corpus.without(*filter(None, [train, dev, None if val_data else val]))
        unusable = corpus.left_out | val.left_out
        if problems := train.left_out | unusable:
            file, why = next(iter(problems.items()))
            say(f"warning: {len(problems)} utterances are left out, such as {clipped(file, 200)}: {why}")

        def rows() -> Iterator[tuple[Sample, str]]:
            for split, part in {"train": train, "dev": dev, "val": val, "unused": unused}.items():
                for utterance in part or ():
                    sample = located(utterance.sample)
                    sample.span, sample.seconds = utterance.span, utterance.seconds
                    yield sample, split
            yield from ((Sample(file, Files("")), "unused") for file in unusable)

        return write_listing(cfg, rows)
