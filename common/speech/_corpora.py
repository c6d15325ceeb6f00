"""The sources that only speech has: Kaldi folders, and FunASR's lists of manifests."""

import math
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from .._messages import clipped, quoted, some
from ..data._cells import as_number, as_transcript
from ..data._locate import Locator
from ..data._manifests import METADATA_FILES, Manifest
from ..data._reading import Reading
from ..data._record import watch
from ..data._sources import stream_source
from ..data._spans import as_channel
from ..data._split_names import splits_among
from ..data._stores import Files, Refused, located
from ..data._trees import Folder
from ..data.samples import Sample
from ..errors import UsageError
from ..media._failures import raise_unless_damaged
from ..media.sound import sound_seconds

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
