"""Manifests: tables whose rows name files."""

import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any

from common.errors import Misread, UsageError, clipped, quoted, some
from readers.columns import (
    CHANNEL_NAMES,
    FILE_NAMES,
    LABEL_NAMES,
    LANGUAGE_NAMES,
    SPLIT_NAMES,
    Times,
    as_channel,
    as_label,
    as_rating,
    as_text,
    as_transcript,
    column_key,
    find_column,
    names_channels,
    nfc,
)
from readers.layout import find_splits, split_at, split_named, split_of_shard
from readers.masks import MaskFiles, mask_column
from readers.reading import Reading, watch
from readers.samples import Files, Sample
from readers.tables import Table, parquet_table, read_table
from readers.trees import Archive, Folder, stem_key

# What each column of a table says about its sample.


_MOST_VALUES = 40  # that a column of splits or channels can have
_YES_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Roles:
    """Use `surveyed_rows` once, and then `fill`. `named_split` is what the name of a shard says."""

    def __init__(
        self,
        table: Table,
        file: str | None,
        reading: Reading,
        named_split: str | None = None,
        cuts: bool = True,
        mask: str | None = None,
    ) -> None:
        self._table, self._file, self._reading, self._named_split = table, file, reading, named_split
        self._mask = mask
        rest = [name for name in table.header if name and name not in (file, mask)]
        wanted = reading.text_columns
        self._text = self._column(wanted[0], "text") if len(wanted) == 1 else find_column(wanted, rest)
        self._label = self._column(reading.label_column, "label")
        if not self._label and reading.labels != "none":
            self._label = find_column(LABEL_NAMES, rest)
        if not table.headed:
            others = _without_splits(table, rest)
            self._text = self._text or (others[-1] if others and wanted else None)
            self._label = self._label or (others[0] if others and reading.labels != "none" else None)
        if wanted and not self._text:
            raise missing_column(table, f"{wanted[0]!r} of transcripts", "text")
        self._rating = find_column([reading.rating_column], rest) if reading.rating_column else None
        self._group = self._column(reading.group_column, "group")
        self._split = self._column(reading.split_column, "split")
        self._free = [name for name in rest if name not in (self._text, self._label, self._rating, self._group)]
        recorded = cuts and reading.kind != "picture"
        self._times = Times(self._free if recorded else [], table.name)
        self._channel = find_column(CHANNEL_NAMES, self._free) if recorded else None
        self._language = find_column(LANGUAGE_NAMES, self._free) if reading.kind == "sound" else None

    def _column(self, name: str | None, role: str) -> str | None:
        if name and not (found := find_column([name], self._table.header)):
            raise missing_column(self._table, quoted(name), role)
        return found if name else None

    def surveyed_rows(self) -> Iterator[Mapping[str, Any]]:
        """The rows. Some columns are known only by their values, which are noted on the way."""
        first = [row for _, row in islice(self._table.rows(), 20)]
        values: dict[str, set[str]] = {
            name: set()
            for name in self._free
            if name == self._channel
            or column_key(name) in SPLIT_NAMES
            or any(split_named(clipped(as_text(row.get(name)))) for row in first)
        }
        for _, row in self._table.rows():
            for name, seen in values.items():
                if len(seen) <= _MOST_VALUES:
                    seen.add(clipped(as_text(row.get(name))))
            yield row
        if self._channel and not names_channels(self._channel, values[self._channel], self._table.name):
            self._channel = None
        if self._channel and self._reading.kind == "video":
            raise Misread(f"{self._table.name} picks channels, but a video's are all mixed. Drop {self._channel}.")
        self._split = self._split or self._split_column({name: seen - {""} for name, seen in values.items()})

    def _split_column(self, values: Mapping[str, set[str]]) -> str | None:
        found = []
        for name, seen in values.items():
            splits = set(map(split_named, seen))
            usual = column_key(name) in SPLIT_NAMES
            if self._named_split:  # the shard's name holds, unless the column divides it further
                fits = None not in splits and len(splits) > 1
            elif usual:
                fits = column_key(name) == "split" or bool(splits - {None})
            else:
                fits = None not in splits and "train" in splits and len(splits) > 1
            found += [name] if fits else []
        if plain := find_column(["split"], found):
            return plain
        if len(found) > 1:
            raise UsageError(f"each of {some(found)} in {self._table.name} names splits. Choose with --split_column.")
        flags = [name for name in self._free if _flag_of(name) or column_key(name) in SPLIT_NAMES[2:5]]
        if flags and not found and not self._named_split:
            self._reading.tell(f"warning: the column {quoted(flags[0])} is ignored. Is it the --split_column?")
        return found[0] if found else None

    def describe(self) -> None:
        columns = {
            "file": self._file,
            "mask": self._mask,
            "label": self._label,
            "text": self._text,
            "language": self._language,
            "rating": self._rating,
            "split": self._split,
            "group": self._group,
            "start": self._times.start,
            "end": self._times.end,
            "length": self._times.length,
            "channel from 0": self._channel,
        }
        self._reading.roles |= {role for role, name in columns.items() if name}
        used = [name if name == role else f"{clipped(name)} ({role})" for role, name in columns.items() if name]
        ignored = [name for name in self._table.header if name and name not in columns.values()]
        line = f"columns used: {', '.join(used) or 'none'}" + (f"; ignored: {some(ignored, 12)}" if ignored else "")
        self._reading.tell(line)

    def fill(self, sample: Sample, number: int, row: Mapping[str, Any]) -> Sample:
        where = f"{self._table.name}, {self._table.unit} {number}"
        if self._label:
            sample.label = as_label(row.get(self._label), f"{where}: the column {self._label}")
        if self._rating:
            sample.rating = as_rating(row.get(self._rating), where)
        if self._text:
            sample.text = as_transcript(row.get(self._text), where)
        if self._group:
            sample.group = as_text(row.get(self._group)) or None
        if self._language:
            sample.language = as_text(row.get(self._language)) or None
        if self._channel:
            sample.channel = as_channel(row.get(self._channel))
        sample.split = self._split_in(self._split, row, where) if self._split else self._named_split
        sample.span, seconds = self._times.read(row, where)
        sample.seconds = None if math.isnan(seconds) else seconds
        return sample

    def _split_in(self, column: str, row: Mapping[str, Any], where: str) -> str:
        name = as_text(row.get(column)) or "train"
        if (meant := _flag_of(column)) and name.lower() in _YES_NO:
            return meant if _YES_NO[name.lower()] else "val" if meant == "train" else "train"
        if split := split_named(clipped(name)):
            return split
        raise UsageError(f"{where}: split {quoted(name.lower())} is not train, val, test or unused. Rename it.")


def _without_splits(table: Table, columns: list[str]) -> list[str]:
    """Drop those that name splits from the first row to the last."""
    maybe = set(columns)
    for _, row in table.rows():
        maybe = {name for name in maybe if split_named(clipped(as_text(row.get(name))))}
        if not maybe:
            break
    return [name for name in columns if name not in maybe]


def _flag_of(column: str) -> str | None:
    """The split that a column such as `is_valid` marks."""
    words = column_key(column).split("_")
    return split_named(words[1]) if len(words) > 1 and words[0] == "is" else None


def missing_column(table: Table, wanted: str, role: str) -> UsageError:
    names = [clipped(name, 24) for name in table.header[:12]]
    return UsageError(f"{table.name} has no column {wanted}; it has {names}. Name one with --{role}_column.")


# Where the files that a table lists really are.


_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Locator:
    """Finds names as written or, if none is there, among all files below the table. `prefix` is the table's folder."""

    def __init__(self, tree: Folder, prefix: str, reading: Reading, split: str | None = None) -> None:
        self._reading, self._split = reading, split
        self._places = [(tree, prefix)]
        if reading.files_dir:
            if not os.path.isdir(reading.files_dir):
                raise UsageError(f"--files_dir {reading.files_dir} is not a folder. Check the path.")
            self._places.insert(0, (Folder(reading.files_dir), ""))
        self._tree, self._prefix = self._places[0]
        self.searching = False
        self.found_any = False
        self.folders: Counter[tuple[str, ...]] = Counter()  # of the names as written
        self._shared: list[str] = []  # the folders that all names start with
        self._home: Files | None = None  # the same for absolute names, where they are to be left out

    def could_be_file(self, cell: str) -> bool:
        return self._reading.wants(cell.strip()) or self.is_file(cell)

    def is_file(self, cell: str) -> bool:
        name = _slashed(cell.strip())
        return any(self._as_written(name, *place) or self._namesakes(name, *place) for place in self._places if name)

    def survey(self, names: Iterable[str], where: str) -> None:
        """Look at every name once, and at the disk for a few of them."""
        probes, folders = [], Counter[str]()
        for number, name in enumerate(filter(None, names)):
            if "://" not in name:
                folders["".join(_slashed(name).rpartition("/")[:2])] += 1
                if number < 20 or number.bit_count() <= 2:
                    probes.append(name)
        self.folders.update({tuple(folder.split("/")[:-1]): count for folder, count in folders.items()})
        self._shared = shared_folders(self.folders)
        absolute = [tuple(folder.split("/")[:-1]) for folder in folders if _ABSOLUTE.match(folder)]
        if absolute and self._reading.portable:
            self._home = Files("/".join(shared_folders(absolute)) + "/")
        for place in self._places:
            self._tree, self._prefix = place
            self.found_any = any(self._as_written(name, self._tree, self._prefix) for name in probes)
            found = {} if self.found_any else {name: path for name in probes if (path := self._search(name, where))}
            if found:
                self.searching = self.found_any = True
                name, path = next(iter(found.items()))
                example = f"{quoted(name)} is {clipped(self._tree.where(path), 120)}"
                self._reading.tell(f"files: found by their names, so {example} (--files_dir)", topic="files")
            if self.found_any:
                break
        if self._reading.files_dir and probes and not self.found_any:
            raise UsageError(f"--files_dir {self._reading.files_dir} has no {quoted(probes[0])}, which {where} lists.")
        if self._reading.files_dir and self._tree is not self._places[0][0]:
            self._reading.tell(f"note: the files of {where} are not in --files_dir, but in {self._tree.root or '.'}")

    def find(self, name: str, where: str, lazily: bool) -> tuple[Sample, str]:
        """The sample, and the path whose folders may name its split. `lazily` does not look at the disk."""
        written = _slashed(name)
        path = self._search(name, where) if self.searching else None
        absolute = bool(_ABSOLUTE.match(written))
        if absolute and self._home and not isinstance(self._tree, Archive):
            inner, home = written.removeprefix(self._home.root), self._home
            if path and f"/{path}".endswith(f"/{inner}"):  # the folder has moved
                return Files(self._tree.where(path.removesuffix(inner))).sample(inner), written
            if not path:
                return Sample(inner, home) if lazily else home.locate(inner), written
        if path:
            return self._tree.samples([path])[0], path
        if lazily and not self._prefix and not isinstance(self._tree, Archive):
            return Sample(name, self._tree.files), written
        return self._tree.locate(name, self._prefix), posixpath.join(self._prefix, written)

    def _as_written(self, name: str, tree: Folder, prefix: str) -> bool:
        sample = tree.locate(name, prefix)
        if isinstance(tree, Archive):
            return sample.size > 0
        # Kaldi's and FunASR's own tools resolve paths from the working directory.
        from_here = self._reading.kind == "sound" and not self._reading.files_dir and os.path.isfile(name)
        return os.path.isfile(sample.file) or from_here

    def _namesakes(self, name: str, tree: Folder, prefix: str) -> list[str]:
        """The files below `prefix` of this name, which may lack its extension."""
        base = nfc(name.rpartition("/")[2]).lower()
        whole = self._reading.wants(base)
        paths = tree.by_stem.get(stem_key(base) if whole else base, [])
        below = [path for path in paths if path.startswith(posixpath.join(prefix, "")) and self._reading.wants(path)]
        return [path for path in below if not whole or nfc(path).lower().endswith(base)]

    def _search(self, name: str, where: str) -> str | None:
        written = nfc(_slashed(name)).split("/")
        needed = len(written) - 1 - len(self._shared)  # the folders that tell the names apart must be there
        stated = _split_of(written[-2:-1])
        ranked: dict[tuple[int, bool, bool], list[str]] = {}
        for path in self._namesakes(written[-1], self._tree, self._prefix):
            parts = nfc(path).split("/")
            agreed, split = len(shared_folders([written[-2::-1], parts[-2::-1]])), _split_of(parts[:-1])
            if agreed >= needed and (not stated or split in (stated, None)):  # val/1.jpg is not train/1.jpg
                rank = agreed, split is not None and split == self._split, parts[-1].startswith(written[-1])
                ranked.setdefault(rank, []).append(path)
        best = ranked[max(ranked)] if ranked else []
        if len(best) > 1:
            raise Misread(
                f"{where} lists {quoted(name)}, which could be any of {some(best, 3)}. "
                "Name the folder with --files_dir, or write the whole file name."
            )
        return best[0] if best else None


def _slashed(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def shared_folders(folders: Iterable[Iterable[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))]


def _split_of(folders: list[str]) -> str | None:
    return next(filter(None, map(split_named, reversed(folders))), None)


METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")


class ListsNoFiles(UsageError):
    pass


class Manifest:
    """The one reader of manifests. It streams. `split` is the one that its name or its folder says it holds."""

    def __init__(
        self, tree: Folder, path: str, reading: Reading, split: str | None = None, table: Table | None = None
    ) -> None:
        self._reading, self._name = reading, posixpath.basename(path)
        self.locator = Locator(tree, posixpath.dirname(path), reading, split or split_of_shard(self._name))
        if not isinstance(tree, Archive) and table is None:
            watch(tree.where(path))
        usual = [column_key(reading.file_column)] if reading.file_column else FILE_NAMES[reading.kind]
        if table is None and path.lower().endswith(".parquet"):
            table = parquet_table(tree.where(path), lambda: tree.open(path))
        elif table is None:
            file = reading.text_file(tree.where(path), lambda: tree.open(path))
            table = read_table(file, usual, self.locator.could_be_file)
        self.table = table
        self._mask = mask_column(table, usual, reading)
        self._file = find_column(usual, table.header) or self._column_of_files()
        self._roles = Roles(table, self._file, reading, split if table.unit == "row" else None, mask=self._mask)
        self.locator.survey((_file_name(row.get(self._file)) for row in self._roles.surveyed_rows()), table.name)
        self._mask_files = None
        if self._mask:
            self._mask_locator = Locator(tree, posixpath.dirname(path), reading, split or split_of_shard(self._name))
            self._mask_locator.survey((_file_name(row.get(self._mask)) for _, row in table.rows()), table.name)
        elif reading.masks:
            self._mask_files = MaskFiles(Folder(reading.files_dir) if reading.files_dir else tree, reading)

    def _column_of_files(self) -> str:
        """Under an unusual name, it is the one whose cells name files."""
        if self._reading.file_column:
            raise missing_column(self.table, quoted(self._reading.file_column), "file")
        rows = [row for _, row in islice(self.table.rows(), 20)]
        is_file = self.locator.is_file if self.table.headed else self.locator.could_be_file
        cells = {name: [_file_name(row.get(name)) for row in rows] for name in self.table.header}
        cells.pop(self._mask or "", None)
        found = [name for name, each in cells.items() if rows and 2 * sum(map(is_file, each)) >= len(rows)]
        # Labels and row numbers can happen to be the names of files too.
        found = [name for name in found if self._reading.wants(cells[name][0])] or found
        most = max((len(set(cells[name])) for name in found), default=0)
        found = [name for name in found if len(set(cells[name])) == most]
        if len(found) > 1:
            raise UsageError(f"each of {some(found)} in {self.table.name} names files. Choose with --file_column.")
        if not found:
            problem = str(missing_column(self.table, "of files (such as file_name)", "file"))
            raise ListsNoFiles(f"{problem} If the files are not below it, add --files_dir.")
        return found[0]

    def _describe(self) -> None:
        self._reading.tell(f"layout: a table, {self.table.name}, {self.table.form}", topic=self.table.form)
        self._roles.describe()

    def rows(self, lazily: bool = False) -> Iterator[tuple[Sample, str]]:
        """Each row's sample and path. `lazily` leaves the files unseen, and their sizes 0."""
        self._describe()
        for number, row in self.table.rows():
            name = _file_name(row.get(self._file)) or f"{self._name} ({self.table.unit} {number} names no file)"
            sample, path = self.locator.find(name, self.table.name, lazily)
            if self._mask and (mask := _file_name(row.get(self._mask))):
                sample.mask = self._mask_locator.find(mask, self.table.name, lazily)[0]
            elif self._mask_files:
                sample.mask = self._mask_files.of(path)
            yield self._roles.fill(sample, number, row), path

    def on_its_own(self, lazily: bool) -> Iterator[Sample]:
        """Without a column of splits, the folders in the paths may name them, unless the manifest's name does."""
        self._describe()
        depth, splits = None, dict[str, str]()
        if "split" not in self._reading.roles and not split_named(posixpath.splitext(self._name)[0]):
            folders = self.locator.folders
            if self.locator.searching:
                folders = Counter(tuple(path.split("/")[:-1]) for _, path in self.rows(lazily))
            depth, splits = find_splits(folders, self._reading)
        for sample, path in self.rows(lazily):
            if depth is not None:
                sample.split = split_at(path, depth, splits)
            yield sample


def _file_name(cell: object) -> str:
    if isinstance(cell, dict):  # as `datasets` writes a column of media
        cell = cell.get("path")
    return cell.strip() if isinstance(cell, str) else as_text(cell)
