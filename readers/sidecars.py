"""Small files that belong to the sample of the same name: its .cls, its .json or its transcript."""

import io
import math
import posixpath
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from common.errors import Misread, first_line, raise_if_out_of_memory, some
from common.files import TextFile
from readers.columns import LABEL_NAMES, Columns
from readers.layout import nfc, stem_key
from readers.reading import Notes, Reading
from readers.samples import Sample
from readers.tables import JSON, Table, column_key, find_column
from readers.trees import Archive, Folder, ReadSmall

# Whose sidecar is it?

_TRANSCRIPTS = (".txt", ".lab")


class Owners:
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

    files, known = Owners(media), set(media)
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
    for path in chain.from_iterable(paired.sidecars.values()):  # all of them, since an edit changes no folder's time
        tree.watch(path)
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
