"""Where the files that a table lists really are."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

from .._messages import Misread, clipped, quoted, some
from ..errors import UsageError
from ._cells import nfc
from ._reading import Reading
from ._split_names import split_named
from ._stores import Files
from ._trees import Archive, Folder, stem_key
from .samples import Sample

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
