"""Recordings with SRT or WebVTT files beside them. Each cue is a sample."""

import html
import io
import json
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from common.errors import Misread, first_line, quoted, raise_if_out_of_memory, some
from readers.columns import LABEL_NAMES, as_transcript, column_key, find_column, nfc
from readers.manifests import Roles
from readers.reading import Reading, watch
from readers.samples import Refused, Sample
from readers.tables import Table
from readers.trees import Archive, Folder, stem_key

# Small files that belong to a sample of the same name: its .cls, its .json or its transcript.


_MAX_BYTES = 1 << 22
_JSON = json.JSONDecoder(parse_float=str)
_Read = Callable[[str, int], bytes | None]
_TRANSCRIPTS = (".txt", ".lab")


def pair_parts(tree: Folder, media: list[str], reading: Reading) -> tuple[list[str], dict[str, list[str]]]:
    """Which of `media` are samples, and the sidecars of each.

    A sidecar belongs to the file whose name it continues: `a.1.cls` to `a.1.jpg`, and `a.en.txt` to `a.wav`. Failing
    that, WebDataset's rule holds, by which all names that agree up to the first dot are parts of one sample.
    """
    packed = isinstance(tree, Archive)
    suffixes = [".cls", *_TRANSCRIPTS] if reading.text_columns else [".cls"]
    # In a folder, opening every .json is worth it only if there is reason to look.
    if packed or reading.text_columns or reading.label_column or reading.group_column or reading.split_column:
        suffixes.append(".json")
    endings = tuple(suffixes)
    sidecars = [path for path in tree.paths if path.lower().endswith(endings)]
    if packed and reading.file_column:
        chosen = [path for path in media if path.lower().endswith(f".{reading.file_column.lower()}")]
        reading.roles.update(["part"] if chosen else [])
        media = chosen or media
    if not sidecars:
        return media, {}
    by_stem, by_key = defaultdict(list), defaultdict(list)
    for path in media:
        by_stem[path.rpartition(".")[0]].append(path)
        by_key[_key(path)].append(path)
    known = set(media)
    parts: dict[str, list[str]] = defaultdict(list)
    for path in sidecars:
        stem = path.rpartition(".")[0]
        owners = [stem] if stem in known else by_stem.get(stem)
        owners = owners or next((by_stem[shorter] for shorter in _stems(path) if shorter in by_stem), [])
        owners = owners or by_key.get(_key(path), []) or _namesake(tree, path, known)
        if len(owners) > 1 or (owners and path in parts[owners[0]]):
            raise Misread(
                f"in {tree.root}, {path} could belong to any of {some(owners, 3)}: names that agree up to a dot are "
                "one sample. Give each sample a name of its own or, in an archive, pick a part: --file_column jpg."
            )
        if owners:
            parts[owners[0]].append(path)
    # Beside 0.jpg and 0.cls, 0.normals.png is a part of that sample.
    mains = {key for path in parts if path.rpartition(".")[0] == (key := _key(path))} if packed else set()
    samples = [path for path in media if path in parts or _key(path) not in mains]
    if extra := sorted(known - set(samples)):
        reading.tell(f"note: leaving out further parts of samples, such as {tree.where(extra[0])}", topic="parts")
    return samples, dict(parts)


def _key(path: str) -> str:
    folder, slash, base = path.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _stems(path: str) -> list[str]:
    """a.b.c.txt gives a.b.c, a.b and a."""
    folder, base = posixpath.split(path)
    words = base.split(".")
    return [posixpath.join(folder, ".".join(words[:count])) for count in range(len(words) - 1, 0, -1)]


def _namesake(tree: Folder, path: str, media: set[str]) -> list[str]:
    """For transcripts in a tree of their own, as in txt/a.txt beside wav/a.wav."""
    if not path.lower().endswith(_TRANSCRIPTS):
        return []
    same = tree.by_stem[stem_key(path)]
    recordings = [other for other in same if other in media]
    texts = [other for other in same if other.lower().endswith(_TRANSCRIPTS)]
    return recordings if len(recordings) == len(texts) == 1 else []


def read_sidecars(
    tree: Folder, samples: Sequence[Sample], parts: Sequence[list[str]], reading: Reading, split: str | None
) -> None:
    """Fill in what each sample's `parts` say. One that cannot be read costs only what it would have said."""
    tree_is_tar = isinstance(tree, Archive) and not tree.is_zip
    rows, known = [], dict[bytes | None, dict[str, Any]]()
    with tree.small_files() as read:
        for paths in parts:
            # Most shards have only a .cls for each sample, with few different contents.
            label = read(paths[0], 64) if len(paths) == 1 and paths[0].endswith(".cls") and tree_is_tar else None
            if label is None or label not in known:
                known[label] = _fields_of(tree, paths, reading, read) if paths else {}
            rows.append(known[label])
    header = list(dict.fromkeys(name for row in rows for name in row))
    if not header or (reading.text_columns and not find_column(reading.text_columns, header)):
        return
    kinds = sorted({path[path.rfind(".") :] for paths in parts for path in paths})
    reading.tell(f"beside each sample: {some(kinds)}")
    table = Table(tree.root, header, lambda: enumerate(rows), "", unit="sample")
    roles = Roles(table, None, reading, split, cuts=False)  # its times say where the sample was cut from
    deque(roles.surveyed_rows(), maxlen=0)
    roles.describe()
    filled: dict[int, Sample] = {}
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True), 1):
        if twin := filled.get(id(row)):
            sample.label, sample.split, sample.text, sample.group = twin.label, twin.split, twin.text, twin.group
            sample.rating = twin.rating
        else:
            filled[id(row)] = roles.fill(sample, number, row)


def _fields_of(tree: Folder, paths: list[str], reading: Reading, read: _Read) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    texts = [path for path in paths if path.lower().endswith(_TRANSCRIPTS)]
    for path in paths:
        try:
            content = _content(tree, path, reading, read)
        except Exception as error:  # archives and JSON fail in many ways
            raise_if_out_of_memory(error)
            if isinstance(error, Misread) and path in texts:  # one --encoding mends all transcripts
                raise
            problem = f"warning: ignoring {tree.where(path)}, and any like it: {first_line(error)}"
            reading.tell(problem, topic=f"sidecar in {tree.root}")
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
    return fields


def _content(tree: Folder, path: str, reading: Reading, read: _Read) -> Any:
    if (data := read(path, _MAX_BYTES)) is None:
        raise ValueError(f"larger than the limit of {_MAX_BYTES >> 20} MB")
    text = "".join(reading.text_file(tree.where(path), lambda: io.BytesIO(data)).lines(_MAX_BYTES))
    return _JSON.decode(text) if path.lower().endswith(".json") else text


_SUFFIXES = (".srt", ".vtt")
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
    return len(reading.text_columns) == 1 and f".{reading.text_columns[0].lower()}".endswith(_SUFFIXES)


def subtitled(
    tree: Folder, samples: Sequence[Sample], media: Sequence[str], reading: Reading, needed: bool
) -> list[tuple[Sample, str]]:
    """Each cue with its recording's path. Empty if there are no subtitles, or if they are not `needed`."""
    ending = (f".{reading.text_columns[0].lower()}",) if asks_for_subtitles(reading) else _SUFFIXES
    files = _by_recording([path for path in tree.paths if path.lower().endswith(ending)], media)
    if files and not needed:
        reading.tell("note: there are transcripts, so the subtitles are not read. To read them: --text_column srt")
    if not files or not needed:
        return []
    reading.tell("layout: recordings with subtitles, and one utterance for each cue")
    rows = []
    for sample, path in zip(samples, media, strict=True):
        if path not in files:
            rows.append((replace(sample, _store=Refused(sample.store.root, "it has no subtitles")), path))
            continue
        file = _only_one(files[path], tree)
        # As in talk.de.srt. Other words stand there too, so it has to look like a code.
        code = re.fullmatch(r"\.([a-z]{2}(?:[-_][A-Za-z]{2,4})?)\.\w+", file[path.rfind(".") :])
        for span, text, problem in _checked(list(_cues(tree, file, reading))) or [_Cue(None, "", "it has no cues")]:
            cue = replace(sample, span=span, text=text, seconds=span and span[1] - span[0], language=code and code[1])
            if problem:
                name = f"{cue.name} ({quoted(text)})" if text and not span else cue.name
                cue = replace(cue, name=name, _store=Refused(cue.store.root, f"{file}: {problem}"))
            rows.append((cue, path))
    return rows


def _by_recording(subtitles: list[str], media: Sequence[str]) -> dict[str, list[str]]:
    """talk.srt, talk.en.srt and talk.mp3.srt all belong to talk.mp3."""
    owners, found = defaultdict(list), defaultdict(list)
    for path in media if subtitles else ():
        owners[nfc(path)].append(path)
        owners[nfc(path.rpartition(".")[0])].append(path)
    for file in subtitles:
        stem = nfc(file.rpartition(".")[0])
        recordings = owners.get(stem) or owners.get(stem.rpartition(".")[0], [])
        if len(recordings) > 1:
            raise Misread(f"{file} could belong to any of {some(recordings, 3)}. Name it {recordings[0]}{file[-4:]}.")
        for recording in recordings:
            found[recording].append(file)
    return dict(found)


def _only_one(files: list[str], tree: Folder) -> str:
    """The same name in both formats counts as one."""
    if len({file.rpartition(".")[0] for file in files}) > 1:
        example = ".".join(max(files, key=len).split(".")[-2:])
        raise Misread(
            f"{tree.root} has the subtitles {some(files, 4)}. Choose one kind, as in --text_column {example}."
        )
    return files[0]


def _cues(tree: Folder, file: str, reading: Reading) -> Iterator[_Cue]:
    """The library passes over a cue that it cannot read, or takes it for text, so it is given one at a time."""
    import pysubs2

    watch(tree.where(file))
    content = "".join(reading.text_file(tree.where(file), lambda: tree.open(file)).lines())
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
