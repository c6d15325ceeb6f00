"""Manifests: tables whose rows name files, and where those files really are."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from common.errors import Misread, UsageError, clipped, quoted, some
from readers.columns import Columns, as_file_name, file_columns, mask_column, missing_column, text_and_label_columns
from readers.layout import (
    FolderPath,
    SplitFolders,
    find_splits,
    folder_of,
    nfc,
    shared_folders,
    split_named,
    split_of_shard,
    stem_key,
    stem_of,
)
from readers.masks import mask_files, masks_in
from readers.reading import Notes, Reading
from readers.samples import Files, Rows, Sample
from readers.tables import TOTAL, ArrowTable, Table, find_column, open_parquet, parquet_table, read_table
from readers.trees import Archive, Folder


class ListsNoFiles(UsageError):
    """The table is no manifest."""


class Manifest:
    """Opening one surveys it and completes its `notes`. Its rows are then streamed, since there may be millions.

    `split` is the one that its name or its folder says it holds. `table` is its content, if that has been read.
    One that is `of_tree` may list files anywhere in that, and not only below itself.
    """

    def __init__(
        self,
        tree: Folder,
        path: str,
        reading: Reading,
        split: str | None = None,
        table: Table | None = None,
        of_tree: bool = False,
    ) -> None:
        self._reading, self._name = reading, posixpath.basename(path)
        likely_split = split or split_of_shard(self._name)
        self._files = Locator(tree, path, reading, likely_split, of_tree)
        self._table = table = table or self._read(tree, path)
        self._mask = mask_column(table, reading)
        self._file = find_column(file_columns(reading), table.header) or self._column_of_files()
        named_split = split if isinstance(table, ArrowTable) else None  # as for any other shard
        self._columns = Columns(table, reading, self._file, self._mask, named_split)
        self.notes = self._files.survey(as_file_name(row.get(self._file)) for row in self._columns.survey())
        self.notes.add(f"layout: a table, {table.name}, {table.form}", topic=table.form)
        self.notes.include(self._columns.notes)

        self._masks_by_name = None
        if self._mask:
            self._masks = Locator(tree, path, reading, likely_split, of_tree, finds_masks=True)
            self.notes.include(self._masks.survey(as_file_name(row.get(self._mask)) for _, row in table.rows()))
        elif reading.masks:
            self._masks_by_name = mask_files(tree.elsewhere(reading.files_dir) if reading.files_dir else tree, reading)
            self.notes.include(self._masks_by_name.describe(path for _, path in self.rows()))

    def _read(self, tree: Folder, path: str) -> Table:
        if not path.lower().endswith(".parquet"):
            file = tree.text(path, self._reading.encoding)
            return read_table(
                file, file_columns(self._reading), self._files.could_be_file, bool(self._reading.text_columns)
            )
        tree.watch(path)
        with open_parquet(tree.where(path), lambda: tree.open(path)) as parquet:
            return parquet_table(tree.where(path), parquet, text_and_label_columns(self._reading), self._reading.kind)

    def _column_of_files(self) -> str:
        """Under an unusual name, it is the one whose cells name files."""
        if self._reading.file_column:
            raise missing_column(self._table, quoted(self._reading.file_column), "file")
        rows = [row for _, row in islice(self._table.rows(), 20)]
        is_file = self._files.is_file if self._table.headed else self._files.could_be_file
        cells = {name: [as_file_name(row.get(name)) for row in rows] for name in self._table.header}
        cells.pop(self._mask or "", None)
        found = [name for name, each in cells.items() if rows and 2 * sum(map(is_file, each)) >= len(rows)]
        # Labels and row numbers can happen to be the names of files too.
        found = [name for name in found if self._reading.wants(cells[name][0])] or found
        most = max((len(set(cells[name])) for name in found), default=0)
        found = [name for name in found if len(set(cells[name])) == most]
        if len(found) > 1:
            raise UsageError(f"each of {some(found)} in {self._table.name} names files. Choose with --file_column.")
        if not found:
            problem = str(missing_column(self._table, "of files (such as file_name)", "file"))
            raise ListsNoFiles(f"{problem} If the files are not below it, add --files_dir.")
        return found[0]

    @property
    def header(self) -> Sequence[str]:
        """Its other columns than that of the files, if it names them."""
        return [name for name in self._table.header if name and name != self._file] if self._table.headed else []

    @property
    def finds_files(self) -> bool:
        return self._files.found_any

    @property
    def finds_by_chance(self) -> bool:
        """Where files are called 0.jpg, 1.jpg and so on, a list of epochs or of classes seems to name them."""
        if not all(as_file_name(row.get(self._file)).isdecimal() for _, row in islice(self._table.rows(), 20)):
            return False
        is_named = not self._table.headed or re.search("id$|file|image|img|photo|pic|video|clip|name", self._file)
        return not is_named or bool(re.search(r"(?i)class(es|_?names|_?dict|_?ind)|label_?map", self._name))

    def rows(self, lazily: bool = False) -> Iterator[tuple[Sample, str]]:
        """Each row's sample and path. `lazily` leaves the files unseen, and their sizes 0."""
        table = self._table
        for number, row in table.rows():
            name = as_file_name(row.get(self._file)) or f"{self._name} ({table.unit} {number} names no file)"
            if (TOTAL.fullmatch(name) or name == "```") and not self._files.is_file(name):
                continue
            sample, path = self._files.find(name, lazily)
            if self._mask and (mask := as_file_name(row.get(self._mask))):
                sample.mask = self._masks.find(mask, lazily)[0]
                if sample.size and sample.mask.file == sample.file:
                    raise Misread(f"{table.name} has {sample.file} as its own mask. Check --file_column and --masks.")
            elif self._masks_by_name:
                sample.mask = self._masks_by_name.of(path)
            yield self._columns.fill(sample, number, row), path

    def as_split(self, split: str | None, lazily: bool) -> Rows:
        """For one of several. Its rows belong to `split`, unless a column says otherwise."""

        def samples() -> Iterator[Sample]:
            for sample, _ in self.rows(lazily):
                sample.split = sample.split or split
                yield sample

        return Rows(samples(), self.notes)

    def as_source(self, lazily: bool) -> Rows:
        """For one that is all of its source."""
        split_folders = self._split_folders(lazily)
        if split_folders:
            self.notes.add(split_folders.describe(), topic="splits")

        def samples() -> Iterator[Sample]:
            for sample, path in self.rows(lazily):
                if split_folders:
                    sample.split = split_folders.split_of(folder_of(path))
                yield sample

        return Rows(samples(), self.notes)

    def _split_folders(self, lazily: bool) -> SplitFolders | None:
        """The folders in the paths may name the splits, unless a column or the manifest's own name does."""
        if "split" in self.notes.roles or split_named(stem_of(self._name)):
            return None
        folders = self._files.folders
        if self._files.searching:
            folders = Counter(folder_of(path) for _, path in self.rows(lazily))
        found = find_splits(folders, self._reading.splits)
        if found and found.question:
            self._reading.doubt(found.question)
        return found


_MANY_NAMESAKES = 10
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Locator:
    """Finds a table's files as written or, if none is there, by their names among all files below the table.

    `table` is its path in `tree`. Of several namesakes, one in the table's own `split` is preferred.
    """

    def __init__(
        self,
        tree: Folder,
        table: str,
        reading: Reading,
        split: str | None = None,
        of_tree: bool = False,
        finds_masks: bool = False,
    ) -> None:
        self._reading, self._split, self._finds_masks = reading, split, finds_masks
        self._where = tree.where(table)
        self._places = [(tree, posixpath.dirname(table))]
        if of_tree and "/" in table:
            self._places.append((tree, ""))
        if reading.files_dir:
            if not os.path.isdir(reading.files_dir):
                raise UsageError(f"--files_dir {reading.files_dir} is not a folder. Check the path.")
            self._places.insert(0, (tree.elsewhere(reading.files_dir), ""))
        # What the survey finds:
        self._tree, self._prefix = self._places[0]  # where the files are
        self.found_any = False
        self.searching = False  # whether they are found by their names
        self.folders: Counter[FolderPath] = Counter()  # of the names as written
        self._shared: list[str] = []  # the folders that all names start with
        self._home: Files | None = None  # the same for absolute names, where they are to be left out
        self._moved_to = cache(Files)  # one store for all rows that have moved to one folder
        self._by_folder: dict[tuple[str, str, str, int], dict[FolderPath, list[str]]] = {}  # see `_nearest`

    def could_be_file(self, cell: str) -> bool:
        return self._reading.wants(cell.strip()) or self.is_file(cell)

    def is_file(self, cell: str) -> bool:
        name = _slashed(cell.strip())
        return any(self._as_written(name, *place) or self._namesakes(name, *place) for place in self._places if name)

    def survey(self, names: Iterable[str]) -> Notes:
        """Look at every name once, and at the disk for a few of them."""
        probes, folders = [], Counter[str]()
        for number, name in enumerate(filter(None, names)):
            if "://" not in name:
                path = _slashed(name)
                folders[path[: path.rfind("/") + 1]] += 1
                if number < 20 or number.bit_count() <= 2:  # ever more rarely
                    probes.append(name)
        self.folders.update({folder_of(folder): count for folder, count in folders.items()})
        self._shared = shared_folders(self.folders)
        absolute = [folder_of(folder) for folder in folders if _ABSOLUTE.match(folder)]
        if absolute and self._reading.portable:
            self._home = Files("/".join(shared_folders(absolute)) + "/")
        return self._choose_place(probes)

    def _choose_place(self, probes: list[str]) -> Notes:
        notes = Notes()
        files_dir = self._reading.files_dir
        for place in self._places:
            self._tree, self._prefix = place
            if any(self._as_written(name, *place) for name in probes):
                self.found_any = True
                break
            if found := [(name, path) for name in probes if (path := self._search(name))]:
                self.found_any = self.searching = True
                name, path = found[0]
                example = f"{quoted(name)} is {clipped(self._tree.where(path), 120)}"
                notes.add(f"files: found by their names, so {example} (--files_dir)", topic="files")
                break
        if files_dir and probes and not self.found_any:
            raise UsageError(f"--files_dir {files_dir} has no {quoted(probes[0])}, which {self._where} lists.")
        if files_dir and self._tree is not self._places[0][0]:
            notes.add(f"note: the files of {self._where} are not in --files_dir, but in {self._tree.root or '.'}")
        return notes

    def find(self, name: str, lazily: bool) -> tuple[Sample, str]:
        """The sample, and the path whose folders may name its split. `lazily` does not look at the disk."""
        written = _slashed(name)
        path = self._search(name) if self.searching else None
        absolute = bool(_ABSOLUTE.match(written))
        if absolute and self._home and not isinstance(self._tree, Archive):
            inner, home = written.removeprefix(self._home.root), self._home
            if path and f"/{path}".endswith(f"/{inner}"):  # the folder has moved
                return self._moved_to(self._tree.where(path.removesuffix(inner))).sample(inner), written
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
        """The files below `prefix` of this name, which may lack its extension. A picture's mask is none of them."""
        base = nfc(name.rpartition("/")[2]).lower()
        whole = self._reading.wants(base)
        paths = tree.by_stem.get(stem_key(base) if whole else base, [])
        below = [path for path in paths if path.startswith(posixpath.join(prefix, "")) and self._reading.wants(path)]
        if below and not self._finds_masks and (self._reading.masks or not whole):
            below = [path for path in below if path not in masks_in(tree, self._reading)]
        return [path for path in below if not whole or nfc(path).lower().endswith(base)]

    def _nearest(self, written: list[str], needed: int) -> list[str]:
        """Its `_namesakes` that have the last `needed` of its folders. Each of many folders may have a 0.jpg."""
        key = self._tree.root, self._prefix, written[-1], needed
        if not (by_folder := self._by_folder.get(key, {})):
            paths = self._namesakes(written[-1], self._tree, self._prefix)
            if len(paths) < _MANY_NAMESAKES:
                return paths
            for path in paths:
                by_folder.setdefault(tuple(nfc(path).split("/")[-1 - needed : -1]), []).append(path)
            self._by_folder[key] = by_folder
        return by_folder.get(tuple(written[-1 - needed : -1]), [])

    def _search(self, name: str) -> str | None:
        """The namesake with most of the name's folders; then one in the table's split; then one in the same case."""
        written = nfc(_slashed(name)).split("/")
        needed = len(written) - 1 - len(self._shared)  # the folders that tell the names apart must be there
        stated = _split_of(written[-2:-1])
        ranked: dict[tuple[int, bool, bool], list[str]] = {}
        for path in self._nearest(written, max(0, needed)):
            parts = nfc(path).split("/")
            agreed = len(shared_folders([written[-2::-1], parts[-2::-1]]))
            split = _split_of(parts[:-1])
            if agreed >= needed and (not stated or split in (stated, None)):  # val/1.jpg is not train/1.jpg
                rank = agreed, split is not None and split == self._split, parts[-1].startswith(written[-1])
                ranked.setdefault(rank, []).append(path)
        best = ranked[max(ranked)] if ranked else []
        if len(best) > 1:
            raise Misread(
                f"{self._where} lists {quoted(name)}, which could be any of {some(best, 3, 90)}. "
                "Name the folder with --files_dir, or write the whole file name."
            )
        return best[0] if best else None


def _slashed(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _split_of(folders: list[str]) -> str | None:
    for name in reversed(folders):
        if split := split_named(name):
            return split
    return None
