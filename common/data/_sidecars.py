"""Small files that belong to a sample of the same name: its .cls, its .json or its transcript."""

import io
import json
import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from .._memory import raise_if_out_of_memory
from .._messages import Misread, some
from ..errors import first_line
from ._columns import LABEL_NAMES, column_key, find_column
from ._reading import Reading
from ._roles import Roles
from ._tables import Table
from ._trees import Archive, Folder, stem_key
from .samples import Sample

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
