"""From what the user names with --data to utterances, one at a time: a corpus may be too large for a list."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..data._cells import as_number, as_transcript
from ..data._manifests import AUDIO_NAMES, MANIFEST_SUFFIXES, METADATA_FILES, TEXT_NAMES, Columns, Manifest, find_column
from ..data._split_names import split_named
from ..data._stores import Files, located
from ..data.samples import Sample
from ..data.sources import read_source
from ..errors import UsageError
from ..files import read_lines
from ..media.sound import AUDIO_EXTENSIONS

_SECONDS_PER_UNIT = {"source_len": 0.01, "duration": 1.0}  # FunASR's and NeMo's


@dataclass(slots=True)
class Utterance:
    sample: Sample
    seconds: float = math.nan  # as stated
    span: tuple[float, float] | None = None  # if it is only a part of the file
    problem: str | None = None  # why it cannot be used, if that is already known

    @property
    def file(self) -> str:
        return self.sample.file + (f"#t={self.span[0]:g},{self.span[1]:g}" if self.span else "")


def read_utterances(
    source: str, file_column: str | None = None, text_column: str | None = None, transcribed: bool = True
) -> Iterator[Utterance]:
    path = Path(source)
    texts: Sequence[str] = ()
    if transcribed:
        texts = [text_column] if text_column else TEXT_NAMES
    columns = Columns(file_column, media=AUDIO_NAMES, text=texts)
    parts = _parts(path) if path.is_dir() else {}
    if path.name == "wav.scp" or (path / "wav.scp").is_file():
        yield from _kaldi(path if path.is_dir() else path.parent, transcribed)
    elif parts:
        for part, split in parts.items():
            for utterance in read_utterances(str(part), file_column, text_column, transcribed):
                utterance.sample.split = utterance.sample.split or split
                yield utterance
    elif path.is_file() and (listed := _listed_manifests(path)):
        for manifest in listed:
            yield from _manifest(manifest, columns)
    elif path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        yield from _manifest(path, columns)
    else:
        yield from map(Utterance, read_source(source, AUDIO_EXTENSIONS, file_column=file_column, text_columns=texts))


def _parts(folder: Path) -> dict[Path, str | None]:
    """train/ and dev/ in Kaldi's form, or train.jsonl and val.jsonl in FunASR's."""
    entries = sorted(folder.iterdir())
    if any(entry.name.lower() in METADATA_FILES for entry in entries):
        return {}
    named = [entry for entry in entries if split_named(entry.stem)]
    parts = [entry for entry in named if (entry / "wav.scp").is_file() or entry.suffix.lower() == ".jsonl"]
    return {part: split_named(part.stem) for part in parts}


def _listed_manifests(path: Path) -> list[Path]:
    """FunASR's list of JSON Lines files, one path a line. Empty if `path` is something else."""
    if path.suffix.lower() not in ("", ".list", ".lst", ".txt"):
        return []

    def lines() -> Iterator[str]:
        return filter(None, map(str.strip, read_lines(path)))

    if not any(line.lower().endswith((".jsonl", ".json")) for line in islice(lines(), 1)):
        return []
    return [Path(located(Sample(line, Files(str(path.parent)))).file) for line in lines()]


def _manifest(path: Path, columns: Columns) -> Iterator[Utterance]:
    manifest = Manifest(path, columns, Files(os.path.dirname(path)))
    length = find_column(list(_SECONDS_PER_UNIT), manifest.header)
    for sample, row in manifest:
        utterance = Utterance(sample)
        if length:
            utterance.seconds = as_number(row.get(length)) * _SECONDS_PER_UNIT[length]
        if "://" in sample.name:
            utterance.problem = "an address, not a file: download it first"
        elif length == "duration" and (offset := as_number(row.get("offset"))) >= 0 and utterance.seconds > 0:
            utterance.span = offset, offset + utterance.seconds
        yield utterance


def _kaldi(folder: Path, transcribed: bool) -> Iterator[Utterance]:
    """wav.scp, text, and perhaps segments, joined on their keys."""
    files, recordings = Files(str(folder)), _keyed(folder / "wav.scp")
    texts = _keyed(folder / "text") if transcribed else {}
    segments = _keyed(folder / "segments") if (folder / "segments").is_file() else None
    keys = recordings if segments is None else segments
    for key in keys:
        recording, *times = [key] if segments is None else segments[key].split() or [""]
        name = recordings.get(recording, "")
        sample = Sample(name or f"wav.scp: {key}", files, text=as_transcript(texts.get(key)) if transcribed else None)
        utterance = Utterance(sample)
        if segments is not None:
            start, end = map(as_number, [*times, "", ""][:2])
            if not 0 <= start < end:
                raise UsageError(
                    f"{folder / 'segments'}: {key} needs a recording, a start and a later end. Correct it."
                )
            utterance.span, utterance.seconds = (start, end), end - start
        if not name:
            utterance.problem = f"{recording} has no file in wav.scp"
        elif name.endswith("|"):
            utterance.problem = f"{key} is a command, and commands are never run: write its output to a file"
        elif transcribed and key not in texts:
            utterance.problem = f"{key} is not in `text`"
        yield utterance
    for key in texts:
        if key not in keys:
            where = "wav.scp" if segments is None else "segments"
            yield Utterance(Sample(f"text: {key}", files), problem=f"{key} is in `text` but not in {where}")


def _keyed(path: Path) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, line in enumerate(read_lines(path), 1):
        if fields := line.split(maxsplit=1):
            if fields[0] in table:
                raise UsageError(f"{path}, line {number}: the key {fields[0]} comes twice. Remove one.")
            table[fields[0]] = "".join(fields[1:]).strip()
    return table
