"""Transcribed speech: the sources that only it has, the lengths of its utterances, and its held-out shares.

An utterance is a `Sample` with a `text`. A corpus may have millions, so they are streamed into the index, and their
files are not looked at until they are needed.
"""

import hashlib
import math
import os
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.config import RunConfig, choose
from common.data import READING_VERSION, Limit
from common.errors import UsageError, clipped, quoted, some
from common.logs import say
from readers import dividing, splits
from readers.columns import TEXT_NAMES, as_channel, as_number, as_transcript
from readers.copies import find_copies
from readers.folders import find_tables
from readers.groups import COPIES, groupings, where_shared
from readers.index import Index, as_column, as_texts, canonical, digest, joined, spelled
from readers.layout import splits_among
from readers.ledger import Ledger, entries, held_before
from readers.manifests import Locator, Manifest
from readers.reading import Reading, progress, tell, watch, watch_loose
from readers.remote import is_address
from readers.samples import WORKING_DIRECTORY, Files, Rows, Sample, is_cut_already, located, part_of_file, unreadable
from readers.saved import Listing, saved_listing
from readers.sound import AUDIO_EXTENSIONS, decode_sound, end_of_sound, sound_seconds
from readers.sources import check_flags, read_rows
from readers.trees import Folder

MEASURED = 20_000  # up to this many utterances have their length read from their files
_MAX_HELD_OUT = 500  # some thousands of words, and quick to transcribe
_FEW_FOLDERS = 3
_PACKED = (".tar", ".zip", ".parquet")
_Lengths = dict[tuple[str, int], float]  # in seconds, of the files that have been measured, by their `_file_of`


@dataclass(frozen=True)
class Corpus:
    """Usable utterances, and what is known of their whole source.

    The index has two more columns, of checksums. `unit` stands for what is held out as a whole, and `content` for the
    transcript. Stored runs depend on both.
    """

    samples: Index
    characters: frozenset[str]  # of the transcripts
    left_out: dict[str, str]  # title: reason
    grouped: bool  # whether a row's `unit` is that of its group, and not of its name
    absolute: bool  # whether some name is an absolute path
    left_out_of: dict[str, str] | None = None  # the split of each that states one. An earlier release's index lacks it

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def seconds(self) -> np.ndarray:
        return self.samples.numbers("seconds").astype(np.float32)  # stored runs depend on this precision

    def wave(self, index: int, rate: int, limit: float, longer: float = 0.0) -> np.ndarray:
        """A part of a recording can be read `longer` by some seconds."""
        sample = self.samples[index]
        span = sample.span and (sample.span[0], sample.span[1] + longer)
        try:
            with located(sample).open() as file:
                return decode_sound(file, rate, limit, span, sample.channel)
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, sample.title) from None

    def without_longer(self, limit: float) -> "Corpus":
        """In a corpus too large to measure, a length may be wrong; there a long file is found out when it is read."""
        too_long = (self.seconds > limit) & (len(self) <= MEASURED)
        if too_long.all():
            raise UsageError(f"every training utterance is longer than {limit:g} s. Cut them, or see --max_seconds.")
        reasons = {each.title: f"longer than the limit of {limit:g} s" for each in self.samples.take(too_long)}
        return replace(self, samples=self.samples.take(~too_long), left_out=self.left_out | reasons)

    def with_left_out_of(self, names: Collection[str | None]) -> "Corpus":
        """Without what is left out of other splits than those."""
        if (known := self.left_out_of) is None:
            return self
        return replace(self, left_out={title: why for title, why in self.left_out.items() if known.get(title) in names})

    def fingerprint(self) -> dict[str, Any]:
        numbers = self.samples.numbers
        columns = {"file names or order": numbers("unit"), "transcripts": numbers("content"), "lengths": self.seconds}
        digests = {what: hashlib.sha256(column.data).hexdigest()[:16] for what, column in columns.items()}
        digests |= {"languages": digest(self.samples.column("language"))}
        return {"files": len(self), **digests, "reading": 1 if self.absolute else READING_VERSION}

    def entries(self, split: str, by_groups: bool) -> Any:
        """For the run's ledger. A length in milliseconds stands for the size, which may be unknown."""
        rows = self.samples
        lengths = np.rint(1000 * np.nan_to_num(self.seconds.astype(float))).astype(np.int64)
        contents = joined(spelled(rows.column("content")), rows.column("language"))
        units = rows.column("group") if by_groups else spelled(rows.column("unit"))
        return entries(split, _ledger_names(rows), lengths, contents, units)


def _ledger_names(rows: Index) -> Any:
    if not rows.has("channel"):
        return rows.titles()
    return as_column(sample.name + part_of_file(sample.span, sample.channel) for sample in rows)


@dataclass(frozen=True)
class Corpora:
    """A run's splits. `dev` is a slice of the training split that ranks checkpoints in place of `val`."""

    train: Corpus
    dev: Corpus | None
    val: Corpus
    test: Corpus | None
    prefix: str  # of the scores that rank: "dev_" for a share of training, when another split gives the verdict
    by_groups: bool  # whether the column `group` is what was held out as a whole, and not `unit`
    unused: Index
    copies: Sequence[Sequence[str]]  # see `dividing.Parts`

    @property
    def ranking(self) -> Corpus:
        return self.dev or self.val

    @property
    def judged(self) -> Corpus:
        """It gives the verdict."""
        return self.test or self.val

    @property
    def is_tested(self) -> bool:
        """Whether the verdict is from a test split that chooses nothing."""
        return bool(self.test or (self.dev and self.val.samples[0].split == "test"))

    @property
    def parts(self) -> dict[str, Corpus]:
        parts = {"train": self.train, "dev": self.dev, "val": self.val, "test": self.test}
        return {name: corpus for name, corpus in parts.items() if corpus}

    @property
    def left_out(self) -> dict[str, str]:
        return {title: why for corpus in self.parts.values() for title, why in corpus.left_out.items()}

    # For `Run.start`

    @property
    def files(self) -> int:
        return sum(map(len, self.parts.values())) + len(self.left_out)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.train.fingerprint(), self.val.fingerprint()

    def facts_about_test(self) -> dict[str, Any]:
        return self.test.fingerprint() if self.test else {}

    def limits(self) -> list[Limit]:
        """What is left out of a split that the run does not use counts against none."""
        train, val = self.train, self.val
        limits = []
        for name, corpus in {"validation": val, "test": self.test, "dev": self.dev}.items():
            if corpus:
                size = len(corpus) + len(corpus.left_out)
                limits.append(Limit(name, size, splits.among(corpus.samples), corpus.left_out))
        left_out = train.with_left_out_of({"train", None, *train.samples.counts("split")}).left_out
        others = (self.left_out.keys() - left_out.keys()) | val.left_out.keys()
        scored = [splits.among(corpus.samples) for corpus in self.parts.values() if corpus is not train]

        def in_train(file: str) -> bool:
            return not (file in others or any(holds(file) for holds in scored))

        limits.append(Limit("training", len(train) + len(left_out), in_train, left_out))
        if "val" not in val.samples.counts("split"):  # a stand-in must not hide that a whole val split is lost
            lost = val.with_left_out_of({"val"}).left_out
            limits.insert(0, Limit("validation", len(lost), lost.__contains__, lost))
        return limits

    def ledger(self) -> Ledger:
        return Ledger(self.entries, self.copies)

    def entries(self) -> Any:
        return pa.concat_tables(corpus.entries(split, self.by_groups) for split, corpus in reversed(self.parts.items()))


# Splits


def index_splits(cfg: RunConfig, source: str, text_column: str | None, dev_share: float | None) -> Corpora:
    """Read `source`, which is --data or the demo, and --val_data."""
    if cfg.rating_column or cfg.labels != "auto":
        say("note: --rating_column and --labels have no effect on speech")
    dividing.check_sources(cfg)
    corpus = index_corpus(cfg, source, text_column)
    given = index_corpus(cfg, cfg.val_data, text_column) if cfg.val_data else None
    given_val, given_test = dividing.given_for_scoring(cfg, given.samples, ()) if given else (None, None)
    only_test = bool(given_test or corpus.samples.split("test")) and not (given_val or corpus.samples.split("val"))
    if dev_share and only_test and cfg.test_split == "verdict":
        choose(cfg, {"val_share": dev_share}, "--dev_share")  # one share of training is enough

    def hold_out(samples: Index, split: str = "val", share: float = cfg.val_share) -> np.ndarray:
        held = held_before(cfg, split, spelled(samples.column("unit"))) if cfg.hold_out == "files" else None
        return hold_out_by_checksum(samples, share, corpus.grouped) if held is None else held

    parts = dividing.partition(cfg, corpus.samples, given.samples if given else None, hold_out, _MAX_HELD_OUT)
    train, val, test = parts.train, parts.val, parts.test
    is_slice = only_test and bool(test) and dev_share in (None, cfg.val_share)
    if dev_share is None and not given and val[0].split == "test" and train[0].split in ("train", None):
        dev_share = cfg.val_share  # with --test_split val
    dev = None
    if dev_share and not is_slice:
        if cfg.hold_out == "groups":
            train, held = _slice_of_groups(cfg, train, dev_share, partial(hold_out, share=dev_share))
        else:
            held = hold_out(train, "dev", dev_share)
        dev = replace(corpus, samples=train.take(held), left_out={})
        train = train.take(~held)

    # A held-out share has only usable utterances.
    own = {"val", val[0].split} - {None, "train", *train.counts("split")}
    corpora = Corpora(
        replace(corpus, samples=train),
        dev,
        _scored(given, val) if given and given_val else replace(corpus, samples=val).with_left_out_of(own),
        _scored(given if given and given_test else corpus, test, {"test"}) if test else None,
        prefix="dev_" if dev or is_slice else "",
        by_groups=cfg.hold_out == "groups",
        unused=parts.unused,
        copies=parts.copies,
    )
    words = {"train": "training", "val": "validation"}
    sizes = (f"{len(c)} {words.get(name, name)} ({c.seconds.sum() / 60:.1f} min)" for name, c in corpora.parts.items())
    say("data: " + ", ".join(sizes))
    return corpora


def load_validation(cfg: RunConfig, text_column: str | None) -> Corpus:
    """--val_data alone."""
    corpus = index_corpus(cfg, cfg.val_data or "", text_column)
    val, test = dividing.given_for_scoring(cfg, corpus.samples, ())
    return _scored(corpus, dividing.without_listed_copies(cfg, test or val) or test or val)


def _scored(corpus: Corpus, samples: Index, lost: Collection[str] = ("val",)) -> Corpus:
    """With what is left out of their own split, and of those that it stands in for."""
    split, scored = samples[0].split, replace(corpus, samples=samples)
    return scored.with_left_out_of({*lost, split}) if split in ("val", "test") else scored


def _slice_of_groups(
    cfg: RunConfig, train: Index, share: float, hold_out: dividing.HoldOut
) -> tuple[Index, np.ndarray]:
    """`train` with the groups that the dev slice keeps whole, and for each utterance whether that has it."""
    kinds = groupings(train)
    kinds[COPIES] = where_shared(find_copies(train, train[:0]).first, canonical(train.titles()))
    held, groups = dividing.choose_share(replace(cfg, val_share=share), train, kinds, hold_out, _MAX_HELD_OUT)
    earlier = held_before(cfg, "dev", pc.coalesce(groups, _ledger_names(train)))
    return train.with_cells("group", groups), held if earlier is None else earlier


def hold_out_by_checksum(samples: Index, share: float, grouped: bool) -> np.ndarray:
    """For each utterance. It depends on the names alone, and a file or a group lands on one side."""
    # The multiplication scatters the checksums of similar names.
    keys = (samples.numbers("unit").astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
    distinct, sizes = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        what = "groups" if grouped else "usable utterances"
        raise UsageError(f"a run needs two {what}: one to train on and one to hold out. Check the data.")
    count = min(max(1, round(share * len(distinct))), _MAX_HELD_OUT)
    if grouped:  # as many groups as come nearest to the share of the utterances
        count = 1 + int(np.abs(sizes[:-1].cumsum() - min(share * len(samples), _MAX_HELD_OUT)).argmin())
    return keys <= distinct[count - 1]


def list_data(cfg: RunConfig, text_column: str | None, dev_share: float | None, longest: float) -> dict[str, int]:
    """For --list_data. Utterances that cannot be used, or are too long to train on, are `unused`."""
    splits.check_listing(cfg)
    corpora = index_splits(cfg, cfg.data or "", text_column, dev_share)
    unusable, all_lengths = corpora.left_out, corpora.train.samples
    corpora = replace(corpora, train=corpora.train.without_longer(longest))
    if problems := corpora.left_out:
        file, why = next(iter(problems.items()))
        say(f"warning: {len(problems)} utterances are left out, such as {clipped(file, 200)}: {why}")
    splits.foresee_limits(cfg, corpora.limits())
    parts = {name: Index.of(map(located, part.samples)) for name, part in corpora.parts.items()}
    unused = map(located, chain(corpora.unused, all_lengths.without(corpora.train.samples)))
    lost = (Sample(title, WORKING_DIRECTORY, problem=why) for title, why in unusable.items())
    parts["unused"] = Index.of(chain(unused, lost))
    return splits.write_listing(Path(cfg.list_data or ""), parts, corpora.copies)


# From utterances to a corpus


def index_corpus(cfg: RunConfig, source: str, text_column: str | None, transcribed: bool = True) -> Corpus:
    """Within a run, later launches reuse the index."""

    def read() -> Listing:
        known: _Lengths = {}
        utterances = read_utterances(cfg, source, text_column, transcribed, known)
        corpus = build_corpus(utterances, transcribed, named_groups=bool(cfg.group_column))
        if transcribed:
            corpus = _measured(corpus, known)
        if not corpus:
            example = next((f": {clipped(file, 200)}: {why}" for file, why in corpus.left_out.items()), "")
            needs = (
                "It needs sound files with transcripts, in a table or in a .txt or .srt beside each. See --files_dir."
            )
            raise UsageError(f"{source} has no usable utterance{example}. {needs}")
        if transcribed and cfg.hold_out == "groups" and not corpus.samples.count_filled("group"):
            corpus = replace(corpus, samples=_with_speaker_folders(corpus.samples))
        extra = [sorted(corpus.characters), corpus.left_out, corpus.grouped, corpus.absolute, corpus.left_out_of]
        return Listing({"all": corpus.samples}, extra)

    options = "speech", text_column, transcribed, _is_only_for_validation(cfg, source)
    parts, (characters, *rest) = saved_listing(cfg, [source], options, read, leaves_out=lambda extra: bool(extra[1]))
    return Corpus(parts["all"], frozenset(characters), *rest)


def _is_only_for_validation(cfg: RunConfig, source: str) -> bool:
    return source == cfg.val_data != cfg.data


def _with_speaker_folders(samples: Index) -> Index:
    """Each split's folders become its groups, unless they sort the utterances by their text or their language."""
    folders = pc.replace_substring_regex(samples.column("name"), r"(?s)(^|/)[^/]*$", "", max_replacements=1)
    groups = pa.nulls(len(samples), folders.type)
    for split in [None, *samples.counts("split")]:
        rows = pa.array(samples.equal("split", split))
        distinct = folders.filter(rows).unique()
        if not (speakers := _speakers_in(as_texts(distinct))):
            continue
        own = as_column(speakers).take(pc.index_in(folders.filter(rows), distinct))
        if not any(_sorts_by(own, samples.column(name).filter(rows)) for name in ("text", "language")):
            groups = pc.replace_with_mask(groups, rows, own)
    return samples.with_column("group", groups)


def _speakers_in(folders: Sequence[str]) -> list[str]:
    """For each, its part on the outermost level that has several. A few may be subsets, as in LibriSpeech."""
    paths = [[part for part in folder.split("/") if not part.endswith(_PACKED)] for folder in folders]
    levels = [list(level) for level in zip(*paths, strict=False) if len(set(level)) >= _FEW_FOLDERS]
    return next((level for level in levels if len(set(level)) > _FEW_FOLDERS), levels[-1] if levels else [])


def _sorts_by(groups: Any, column: Any) -> bool:
    """Whether the column has several values, and each group just one of them."""
    return len(column.unique()) > 1 and len(joined(groups, column).unique()) == len(groups.unique())


def build_corpus(utterances: Iterable[Sample], transcribed: bool, named_groups: bool = True) -> Corpus:
    """No file is opened, so lengths that are not stated are NaN. Only `named_groups` become units."""
    characters: set[str] = set()
    left_out, left_out_of = {}, {}
    seconds, units, contents = array("f"), array("I"), array("I")
    grouped = absolute = False

    def usable() -> Iterator[Sample]:
        nonlocal grouped, absolute
        for sample in utterances:
            sample.text = text = sample.text or ""
            if sample.problem or (transcribed and not text):
                left_out[sample.title] = sample.problem or "empty transcript"
                if sample.split:
                    left_out_of[sample.title] = sample.split
                continue
            characters.update(text)
            name = zlib.crc32(f"{sample.name}{sample.span}".encode("utf-8", "replace"))
            contents.append(zlib.crc32(f"{text}{sample.channel or ''}".encode("utf-8", "replace"), name))
            group = sample.group if named_groups else None
            units.append(zlib.crc32(group.encode("utf-8", "replace")) if group else name)
            seconds.append(sample.seconds or math.nan)
            grouped = grouped or bool(group)
            absolute = absolute or os.path.isabs(sample.name)
            yield sample

    index = Index.of(usable())
    for name, values in {"seconds": seconds, "unit": units, "content": contents}.items():
        index = index.with_column(name, pa.array(np.asarray(values)))
    pa.default_memory_pool().release_unused()
    return Corpus(index, frozenset(characters), left_out, grouped, absolute, left_out_of)


def _measured(corpus: Corpus, known: _Lengths) -> Corpus:
    """With a length for every utterance, and without the files that turn out not to open.

    A stated length counts only in a corpus too large to measure. There, unknown lengths are measured if they are few,
    and otherwise estimated from the files' sizes. A wrong length costs padding, and nothing else.
    """
    samples = corpus.samples
    lengths = corpus.seconds
    left_out, left_out_of = dict(corpus.left_out), dict(corpus.left_out_of or {})
    unknown = np.flatnonzero(~(lengths > 0.011) | (len(samples) <= MEASURED))  # FunASR's "missing" is 10 ms
    probed = unknown if len(unknown) <= MEASURED else unknown[:: len(unknown) // 200]
    probes = list(samples.take(probed))
    usable = np.ones(len(samples), bool)
    for sample in probes:
        if isinstance(sample.store, Files):
            watch_loose(located(sample).file)
    for position, sample, (seconds, problem) in zip(probed, probes, _measure_all(probes, known), strict=True):
        lengths[position] = seconds
        if problem is not None:
            usable[position] = False
            left_out[sample.title] = problem
            if sample.split:
                left_out_of[sample.title] = sample.split
    if len(probed) < len(unknown):
        tell(f"note: {len(unknown)} utterances state no length, so it is estimated from their file sizes")
        sizes = np.fromiter((located(sample).size for sample in samples.take(unknown)), float)
        sure = np.isin(unknown, probed[usable[probed]]) & (sizes > 0)
        rate = np.median(lengths[unknown[sure]] / sizes[sure]) if sure.any() else 1 / 32_000
        lengths[unknown] = np.maximum(sizes * rate, 0.1)
    if not usable.all():  # taking rows copies all columns
        samples, lengths = samples.take(usable), lengths[usable]
    samples = samples.with_column("seconds", pa.array(lengths, pa.float64()))
    return replace(corpus, samples=samples, left_out=left_out, left_out_of=left_out_of)


def _file_of(sample: Sample) -> tuple[str, int]:
    return sample.file, sample.key  # a tar may hold a name twice


def _measure_all(samples: Iterable[Sample], known: _Lengths) -> list[tuple[float, str | None]]:
    """The length of each, or NaN and why it cannot be read. It adds to `known`, whose files it does not open."""

    def measure(sample: Sample) -> tuple[float, str | None]:
        start, end = sample.span or (0, math.inf)
        if _file_of(sample) not in known:
            try:
                with located(sample).open() as file:
                    if end == math.inf:
                        known[_file_of(sample)] = sound_seconds(file)
            except Exception as error:  # decoders fail on damaged files in every way imaginable
                return math.nan, unreadable(error, sample.title).reason
        if end < math.inf:
            return sample.seconds or math.nan, None
        return max(0, known[_file_of(sample)] - start), None

    with ThreadPoolExecutor(8) as pool:  # a network file system answers slowly, but many at once
        return list(pool.map(measure, samples))


# From a source to utterances


def read_utterances(
    cfg: RunConfig, source: str, text_column: str | None = None, transcribed: bool = True, known: _Lengths | None = None
) -> Iterator[Sample]:
    """One that is known to be of no use has a `problem`. Any length that is read on the way is added to `known`."""
    if transcribed:
        texts = [text_column] if text_column else TEXT_NAMES
        divides = not _is_only_for_validation(cfg, source)
        reading = Reading.for_run(cfg, AUDIO_EXTENSIONS, divides, text_columns=texts, label_column=None, labels="none")
        reading = replace(reading, end_of_sound=end_of_sound)
    else:
        reading = Reading.for_predicting(cfg, AUDIO_EXTENSIONS)
    if folders := _kaldi_folders(Path(source)):
        rows = _read_kaldi(Path(source), folders, reading)
    else:
        rows = _read_funasr_list(Path(source), reading) or read_rows(source, reading, lazily=True)
        # Transcribed files are opened anyway, to be measured. Others are not worth a download.
        ask_each = transcribed or not is_address(source)
        rows = _as_utterances(rows, ask_each, {} if known is None else known)
    yield from progress(rows.samples, source, " utterances")
    rows.notes.show(source)
    check_flags(source, reading, rows.notes.roles)


def _as_utterances(rows: Rows, ask_each: bool, known: _Lengths) -> Rows:
    """Files that are cut already lose their times, and addresses are not fetched.

    Five files speak for all, unless it is to `ask_each` and the corpus is small enough to measure.
    """
    remaining = iter(rows.samples)
    first = list(islice(remaining, MEASURED + 1))
    # A row that starts at 0 fits its file either way.
    timed = [each for each in first if not each.problem and each.span and 0 < each.span[0] < each.span[1] < math.inf]
    verdicts = _are_cut_already(timed if ask_each and len(first) <= MEASURED else timed[:5], known)
    usually = bool(verdicts) and all(islice(verdicts.values(), 5))
    if any(verdicts.values()):
        rows.notes.add("note: files that are as long as their rows' times say are not cut again")

    def samples() -> Iterator[Sample]:
        for sample in chain(first, remaining):
            if verdicts.get(id(sample), usually):
                sample.span = sample.seconds = None
            if not sample.problem and "://" in sample.name:
                sample.problem = "an address, not a file: download it first"
            yield sample

    return Rows(samples(), rows.notes)


def _are_cut_already(samples: list[Sample], known: _Lengths) -> dict[int, bool]:
    """By the `id` of each sample whose file tells: it has just the length of the span, or is long enough to hold it."""
    whole_files = {_file_of(sample): replace(sample, span=None) for sample in samples}
    _measure_all(whole_files.values(), known)
    verdicts = {}
    for sample in samples:
        span = sample.span or (0, 0)
        seconds = known.get(_file_of(sample), math.nan)
        if is_cut_already(span, seconds, tolerance=0.2):
            verdicts[id(sample)] = True
        elif seconds >= span[1] - 0.2:
            verdicts[id(sample)] = False
    return verdicts


def _read_funasr_list(path: Path, reading: Reading) -> Rows | None:
    """A list of JSON Lines files, one path a line. None if `path` is something else."""
    if not os.path.isfile(path) or path.suffix.lower() not in ("", ".list", ".lst", ".txt"):
        return None
    lines = filter(None, map(str.strip, Folder(str(path.parent)).text(path.name, reading.encoding).lines()))
    first = next(lines, "")
    if not first.lower().endswith((".jsonl", ".json")):
        return None
    files = [os.path.split(located(Sample(line, Files(str(path.parent)))).file) for line in [first, *lines]]
    trees = {folder: Folder(folder) for folder, _ in files}
    return Rows.join([Manifest(trees[folder], name, reading).as_split(None, lazily=True) for folder, name in files])


# Kaldi's folders


def _kaldi_folders(path: Path) -> dict[Path, str | None]:
    """The folder itself, or those below it that are named for splits."""
    if path.name == "wav.scp" or os.path.isfile(path / "wav.scp"):
        return {path if path.is_dir() else path.parent: None}
    if not os.path.isdir(path) or find_tables(Folder(str(path)).top()).metadata:
        return {}
    for parent in (path, path / "data"):
        named = splits_among([file.parent.name for file in sorted(parent.glob("*/wav.scp"))], may_be_classes=False)
        if named:
            return {parent / name: split for name, split in named.items()}
    return {}


def _read_kaldi(source: Path, folders: dict[Path, str | None], reading: Reading) -> Rows:
    for folder in [source, source / "data", *folders]:
        watch(folder)
    rows = Rows.join([_read_kaldi_folder(Folder(str(folder)), split, reading) for folder, split in folders.items()])
    rows.notes.add(f"layout: Kaldi's, in {some([folder.name or '.' for folder in folders])}")
    return rows


def _read_kaldi_folder(tree: Folder, split: str | None, reading: Reading) -> Rows:
    """wav.scp, text, and perhaps segments, joined on their keys."""
    transcribed = bool(reading.text_columns)
    has_segments = os.path.isfile(tree.where("segments"))
    by_speaker = (reading.group_column or "").lower() in ("speaker", "spk", "utt2spk")
    if reading.group_names and not reading.group_column:
        by_speaker = os.path.isfile(tree.where("utt2spk"))
    recordings = _keyed(tree, "wav.scp", reading)
    texts = _keyed(tree, "text", reading) if transcribed else {}
    utterances = _keyed(tree, "segments", reading) if has_segments else recordings
    speakers = _keyed(tree, "utt2spk", reading) if by_speaker else {}
    locator = Locator(tree, "wav.scp", reading)
    notes = locator.survey(name for name in recordings.values() if not name.endswith("|"))
    notes.roles |= {"file", "group"} if by_speaker else {"file"}

    def recording_of(key: str, recording: str) -> Sample:
        name = recordings.get(recording, "")
        if not name:
            return Sample(f"wav.scp: {key}", tree.files, problem=f"{clipped(recording)} has no file in wav.scp")
        if name.endswith("|"):
            problem = f"{clipped(key)} is a command, and commands are never run: write its output to a file"
            return Sample(name, tree.files, problem=problem)
        return locator.find(name, lazily=True)[0]

    def samples() -> Iterator[Sample]:
        for key, value in utterances.items():
            if has_segments:
                recording, *times = value.split() or [""]
                sample = recording_of(key, recording)
                _cut(sample, times, f"{tree.where('segments')}: {quoted(key)}")
            else:
                sample = recording_of(key, key)
            if transcribed:
                sample.text = as_transcript(texts.get(key))
                if key not in texts and not sample.problem:
                    sample.problem = f"{clipped(key)} is not in `text`"
            sample.split, sample.group = split, speakers.get(key)
            yield sample
        for key in texts:
            if key not in utterances:
                problem = f"{clipped(key)} is in `text` but not in {'segments' if has_segments else 'wav.scp'}"
                yield Sample(f"text: {key}", tree.files, problem=problem)

    return Rows(samples(), notes)


def _cut(sample: Sample, fields: list[str], where: str) -> None:
    """A start, an end or -1 for the recording's, and perhaps a channel."""
    start, end, channel = [*fields, "", "", ""][:3]
    span = as_number(start), math.inf if as_number(end) == -1 else as_number(end)
    if not 0 <= span[0] < span[1]:
        raise UsageError(f"{where} needs a recording, a start and a later end. Correct it.")
    sample.span = None if span == (0, math.inf) else span
    sample.seconds = None if span[1] == math.inf else span[1] - span[0]
    sample.channel = as_channel(channel)


def _keyed(tree: Folder, name: str, reading: Reading) -> dict[str, str]:
    """The rest of each line, by its first word."""
    file = tree.text(name, reading.encoding)
    table: dict[str, str] = {}
    for number, line in enumerate(file.lines(), 1):
        if fields := line.split(maxsplit=1):
            if fields[0] in table:
                raise UsageError(f"{file.name}, line {number}: the key {quoted(fields[0])} comes twice. Remove one.")
            table[fields[0]] = "".join(fields[1:]).strip()
    return table
