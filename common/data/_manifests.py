"""Manifests: tables whose rows name files."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from .._messages import quoted, some
from ..errors import UsageError
from ._arrow import parquet_table
from ._cells import as_text
from ._columns import FILE_NAMES, column_key, find_column
from ._layout import find_splits, split_at
from ._locate import Locator
from ._masks import MaskFiles, mask_column
from ._reading import Reading
from ._record import watch
from ._roles import Roles, missing_column
from ._split_names import split_named, split_of_shard
from ._tables import Table, read_table
from ._trees import Archive, Folder
from .samples import Sample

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
