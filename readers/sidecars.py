"""Small files that belong to the sample of the same name: its .cls, its .json, its transcript or its subtitles."""

import html
import io
import math
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from common.errors import Misread, first_line, quoted, raise_if_out_of_memory, some
from common.files import TextFile
from readers.columns import LABEL_NAMES, Columns, as_transcript
from readers.layout import nfc, stem_key
from readers.reading import Notes, Reading
from readers.samples import Sample
from readers.tables import JSON, Table, column_key, find_column
from readers.trees import Archive, Folder, ReadSmall

# Whose sidecar is it?

_TRANSCRIPTS = (".txt", ".lab")


class _Owners:
    """A sidecar belongs to the file whose name it continues: a.cls, a.jpg.cls and a.en.cls all belong to a.jpg."""

    def __init__(self, media: Sequence[str]) -> None:
        self._media = media
        self._by_name = {nfc(path): path for path in media}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in media:
            self._by_stem[nfc(path).rpartition(".")[0]].append(path)

    @cached_property
    def by_key(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self._media:
            found[_key(path)].append(path)
        return found

    def of(self, sidecar: str, extra_words: float = math.inf) -> list[str]:
        """The files that it continues most closely. `extra_words` limits those before its extension, such as "en"."""
        name = nfc(sidecar).rpartition(".")[0]
        while name not in self._by_name and name not in self._by_stem:
            if not extra_words or "." not in posixpath.basename(name):
                return []
            name = name.rpartition(".")[0]
            extra_words -= 1
        return [self._by_name[name]] if name in self._by_name else self._by_stem[name]


class Paired(NamedTuple):
    media: list[str]  # those that are samples
    sidecars: dict[str, list[str]]  # of each sample that has any
    notes: Notes


def pair_sidecars(tree: Folder, media: list[str], reading: Reading) -> Paired:
    """Where no name is continued, WebDataset's rule holds: all that agree up to the first dot are one sample."""
    notes = Notes()
    packed = isinstance(tree, Archive)
    endings: tuple[str, ...] = (".cls", *_TRANSCRIPTS) if reading.text_columns else (".cls",)
    # In a folder, opening every .json is worth it only if there is reason to look.
    if packed or reading.text_columns or reading.label_column or reading.group_column or reading.split_column:
        endings += (".json",)
    if packed and reading.file_column:
        chosen = [path for path in media if path.lower().endswith(f".{reading.file_column.lower()}")]
        if chosen:
            media = chosen
            notes.roles.add("part")
    candidates = [path for path in tree.paths if path.lower().endswith(endings)]
    if not candidates:
        return Paired(media, {}, notes)

    files, known = _Owners(media), set(media)
    sidecars: dict[str, list[str]] = defaultdict(list)
    for path in candidates:
        owners = files.of(path) or files.by_key.get(_key(path)) or _namesake(tree, path, known)
        if len(owners) > 1 or (owners and path in sidecars[owners[0]]):
            raise Misread(
                f"in {tree.root}, {path} could belong to any of {some(owners, 3)}: names that agree up to a dot are "
                "one sample. Give each sample a name of its own or, in an archive, pick a part: --file_column jpg."
            )
        if owners:
            sidecars[owners[0]].append(path)
    if packed and len(sidecars) < len(known):  # beside 0.jpg and 0.cls, 0.normals.png is a part of that sample
        mains = {_key(path) for path in sidecars if path.rpartition(".")[0] == _key(path)}
        media = [path for path in media if path in sidecars or _key(path) not in mains]
        if extra := known - set(media):
            notes.add(f"note: leaving out further parts of samples, such as {tree.where(min(extra))}", topic="parts")
    return Paired(media, dict(sidecars), notes)


def _key(path: str) -> str:
    folder, slash, base = path.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _namesake(tree: Folder, path: str, media: set[str]) -> list[str]:
    """For transcripts in a tree of their own, as in txt/a.txt beside wav/a.wav."""
    if not path.lower().endswith(_TRANSCRIPTS):
        return []
    same = tree.by_stem[stem_key(path)]
    recordings = [other for other in same if other in media]
    texts = [other for other in same if other.lower().endswith(_TRANSCRIPTS)]
    return recordings if len(recordings) == len(texts) == 1 else []


# Labels and transcripts

_MAX_BYTES = 1 << 22


def read_sidecars(
    tree: Folder, samples: Sequence[Sample], paired: Paired, reading: Reading, split: str | None
) -> Notes:
    """Fill in what each sample's sidecars say, as if they were the rows of a table.

    One that cannot be read costs only what it would have said.
    """
    notes = Notes()
    is_tar = isinstance(tree, Archive) and not tree.is_zip
    if not paired.sidecars:
        return notes
    rows, known = [], dict[bytes | None, tuple[dict[str, Any], str | None]]()
    with tree.small_files() as read:
        for sample, path in zip(samples, paired.media, strict=True):
            paths = paired.sidecars.get(path, [])
            # Most shards have only a .cls for each sample, with few different contents. Those share their row.
            label = read(paths[0], 64) if is_tar and len(paths) == 1 and paths[0].endswith(".cls") else None
            if label is None or label not in known:
                known[label] = _fields_of(tree, paths, reading, read, notes)
            row, unread = known[label]
            rows.append(row)
            if unread:
                notes.unread[sample.name] = unread
    header = list(dict.fromkeys(name for row in rows for name in row))
    if not header or (reading.text_columns and not find_column(reading.text_columns, header)):
        return notes
    kinds = sorted({path[path.rfind(".") :] for paths in paired.sidecars.values() for path in paths})
    notes.add(f"beside each sample: {some(kinds)}")
    table = Table(tree.root, header, lambda: enumerate(rows), "", unit="sample")
    columns = Columns(table, reading, named_split=split, cuts=False)  # its times say where the sample was cut from
    deque(columns.survey(), maxlen=0)
    notes.include(columns.notes)
    filled: dict[int, Sample] = {}
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True), 1):
        if twin := filled.get(id(row)):
            sample.label, sample.split, sample.text, sample.group = twin.label, twin.split, twin.text, twin.group
            sample.rating = twin.rating
        else:
            filled[id(row)] = columns.fill(sample, number, row)
    return notes


def _fields_of(
    tree: Folder, paths: list[str], reading: Reading, read: ReadSmall, notes: Notes
) -> tuple[dict[str, Any], str | None]:
    """One sample's sidecars as a row, and the first of them that cannot be read."""
    fields: dict[str, Any] = {}
    unread = None
    if not paths:
        return fields, unread
    texts = [path for path in paths if path.lower().endswith(_TRANSCRIPTS)]
    for path in paths:
        try:
            content = _content(tree, path, reading, read)
        except Exception as error:  # archives and JSON fail in many ways
            raise_if_out_of_memory(error)
            if isinstance(error, Misread) and path in texts:  # one --encoding mends all transcripts
                raise
            problem = f"warning: ignoring {tree.where(path)}, and any like it: {first_line(error)}"
            notes.add(problem, topic=f"sidecar in {tree.root}")
            unread = unread or path
            continue
        if isinstance(content, dict):
            fields |= {column_key(name): value for name, value in content.items()}
        elif path in texts:  # of several, a.normalized.txt is the column normalized_txt
            plain = len(texts) == 1 or path.count(".") < max(text.count(".") for text in texts)
            fields["txt" if plain else "_".join(path.lower().split(".")[-2:])] = content
        elif path.lower().endswith(".cls"):
            fields["cls"] = content
    # One sample may have its label in a .cls, and the next in a .json.
    if not reading.label_column and (label := next((name for name in LABEL_NAMES if name in fields), None)):
        fields["label"] = fields.pop(label)
    if reading.text_columns and (text := find_column(reading.text_columns, list(fields))):
        fields[column_key(reading.text_columns[0])] = fields.pop(text)
    elif len(texts) > 1 and len(fields) > 1:
        raise Misread(f"{tree.root} has the transcripts {some(texts)}. Choose one of {some(fields)}: --text_column.")
    return fields, unread


def _content(tree: Folder, path: str, reading: Reading, read: ReadSmall) -> Any:
    if (data := read(path, _MAX_BYTES)) is None:
        raise ValueError(f"larger than the limit of {_MAX_BYTES >> 20} MB")
    text = "".join(TextFile(tree.where(path), lambda: io.BytesIO(data), reading.encoding).lines(_MAX_BYTES))
    return JSON.decode(text) if path.lower().endswith(".json") else text


# Subtitles. Each cue is a sample.

_SUBTITLES = (".srt", ".vtt")
_OVERLAP_S = 0.1  # less is rounding
_TIME = r"(\d+:)?[0-5]?\d:[0-5]?\d[.,]\d{1,3}"
# Sounds that are described and not said, and a dialogue's dashes.
_UNSPOKEN = re.compile(r"\[[^\]]*\]|[\u266a\u266b]|^\s*[-\u2013](?!\d)|^\s*\([^)]*\)\s*$", re.MULTILINE)


class _Cue(NamedTuple):
    span: tuple[float, float] | None
    text: str
    problem: str | None = None


def asks_for_subtitles(reading: Reading) -> bool:
    """As with --text_column srt, or en.vtt."""
    return len(reading.text_columns) == 1 and f".{reading.text_columns[0].lower()}".endswith(_SUBTITLES)


def pair_subtitles(tree: Folder, media: Sequence[str], reading: Reading) -> dict[str, list[str]]:
    """The subtitles of each recording that has any."""
    endings = (f".{reading.text_columns[0].lower()}",) if asks_for_subtitles(reading) else _SUBTITLES
    files = [path for path in tree.paths if path.lower().endswith(endings)]
    if not files:
        return {}
    owners = _Owners(media)
    found = defaultdict(list)
    for file in files:
        recordings = owners.of(file, extra_words=1)
        if len(recordings) > 1:
            raise Misread(f"{file} could belong to any of {some(recordings, 3)}. Name it {recordings[0]}{file[-4:]}.")
        if recordings:
            found[recordings[0]].append(file)
    return dict(found)


def read_cues(tree: Folder, recording: Sample, path: str, subtitles: list[str], reading: Reading) -> Iterator[Sample]:
    """Those of the recording at `path`. What cannot be used has a `problem`."""
    if not subtitles:
        yield replace(recording, problem="it has no subtitles")
        return
    file = _only_one(subtitles, tree)
    # As in talk.de.srt. Other words stand there too, so it has to look like a code.
    code = re.fullmatch(r"\.([a-z]{2}(?:[-_][A-Za-z]{2,4})?)\.\w+", file[path.rfind(".") :])
    cues = _checked(list(_cues(tree.text(file, reading.encoding)))) or [_Cue(None, "", "it has no cues")]
    for span, text, problem in cues:
        cue = replace(recording, span=span, text=text, seconds=span and span[1] - span[0], language=code and code[1])
        if problem:
            cue.problem = f"{file}: {problem}"
        if text and not span:  # so that each has a line of its own in skipped.csv
            cue.name += f" ({quoted(text)})"
        yield cue


def _only_one(files: list[str], tree: Folder) -> str:
    """The same name in both formats counts as one."""
    if len({file.rpartition(".")[0] for file in files}) > 1:
        example = ".".join(max(files, key=len).split(".")[-2:])
        raise Misread(
            f"{tree.root} has the subtitles {some(files, 4)}. Choose one kind, as in --text_column {example}."
        )
    return files[0]


def _cues(file: TextFile) -> Iterator[_Cue]:
    """The library passes over a cue that it cannot read, or takes it for text, so it is given one at a time."""
    import pysubs2

    content = "".join(file.lines())
    if content.lstrip().startswith("WEBVTT"):
        content = re.sub(r"(?m)^[ \t]*\n(NOTE|STYLE|REGION)\b.*(\n[ \t]*\S.*)*", "", content)
    # A line of times may follow a number or, after a blank line, any name.
    parts = re.split(rf"(?m)(?:^[ \t]*\n.+\n|^ *\d+ *\n)?^(.*-->.*|[ \t]*{_TIME}\W+{_TIME}[ \t]*)$", content)
    for times, body in zip(parts[1::4], parts[4::4], strict=True):
        both = re.fullmatch(rf"\s*(?P<start>{_TIME})\s*-->\s*(?P<end>{_TIME})(\s.*)?", times)
        if not both:
            yield _Cue(None, times.strip(), "a cue's times cannot be read")
            continue
        start, end = (re.sub(r"^(?=\d+:\d+[.,])", "00:", both[name]) for name in ("start", "end"))
        lines = re.sub(r"<[\d:.]+>|</?c[.\w]*>", "", body).strip()
        # The last line keeps the library from taking a spoken number for that of the next cue.
        event = pysubs2.SSAFile.from_string(f"{start} --> {end}\n{lines}\n{{}}", format_="srt")[0]
        text = as_transcript(_UNSPOKEN.sub("", html.unescape(event.plaintext)))
        yield _Cue((event.start / 1000, event.end / 1000), text)


def _checked(cues: list[_Cue]) -> list[_Cue]:
    """In the order of their times. Where two overlap, the sound of each has words of the other."""
    timed = sorted((cue for cue in cues if cue.span), key=lambda cue: cue.span or ())
    latest, until = 0, 0.0  # the cue that ends last so far, and when
    for number, cue in enumerate(timed):
        start, end = cue.span or (0, 0)
        if end <= start:
            timed[number] = cue._replace(problem="the cue does not end after its start")
        elif cue.text:
            if start < until - _OVERLAP_S:
                for each in (latest, number):
                    timed[each] = timed[each]._replace(problem="the cue overlaps another")
            if end > until:
                latest, until = number, end
    return [cue for cue in timed if cue.text or cue.problem] + [cue for cue in cues if not cue.span]
