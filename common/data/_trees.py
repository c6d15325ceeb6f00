"""A folder, a tar and a zip file, each seen as a list of paths that can be opened."""

import os
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import BinaryIO

from ..errors import UsageError, first_line
from ._cells import nfc
from ._plain_tar import Member
from ._reading import Reading
from ._record import tell, watch
from ._stores import Absent, Files, Tar, Zip
from ._tar import list_tar
from .samples import Sample

_JUNK = re.compile(r"/(\.|__MACOSX/|@eaDir/)")


class Folder:
    """`paths` limits it to some of its files."""

    def __init__(self, root: str, paths: list[str] | None = None) -> None:
        self.root, self.files, self._chosen = root, Files(root), paths
        self.whole = paths is None

    @cached_property
    def paths(self) -> list[str]:
        return list(_walk(self.root or ".")) if self._chosen is None else self._chosen

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.paths:
            found[stem_key(path)].append(path)
        return dict(found)

    def samples(self, paths: list[str]) -> list[Sample]:
        return [self.files.sample(path) for path in paths]

    def locate(self, name: str, prefix: str = "") -> Sample:
        """For a name as a manifest has it. The size of a file that is not there is 0."""
        return self.files.locate(name, prefix)

    def open(self, path: str) -> BinaryIO:
        return self.samples([path])[0].open()

    @contextmanager
    def small_files(self) -> Iterator[Callable[[str, int], bytes | None]]:
        """A function for reading many in a row. It gives None for one that has more than so many bytes."""

        def read(path: str, limit: int) -> bytes | None:
            (sample,) = self.samples([path])
            if sample.size > limit:
                return None
            with sample.open() as file:
                return file.read()

        yield read

    def where(self, path: str) -> str:
        return os.path.join(self.root, path)


class Archive(Folder):
    """Members are indexed once, and then read in any order without unpacking."""

    def __init__(self, root: str, name: str, reading: Reading, copy: str | None = None) -> None:
        """`copy` is where it has been downloaded to."""
        path = os.path.join(root, name)
        self.name, self.is_zip = name, name.lower().endswith(".zip")
        members = _list_zip(path) if self.is_zip else list_tar(copy or path, path, reading)
        named = [(_path(member), member) for member in members]
        visible = [pair for pair in named if not _JUNK.search(f"/{pair[0]}/")]
        # Unless all of it lies under a hidden folder.
        named = visible or [pair for pair in named if not _is_junk(posixpath.basename(pair[1].name))]
        self._members: dict[str, list[Member]] = defaultdict(list)  # a tar may hold a name twice
        for member_path, member in named:
            self._members[member_path].append(member)
        super().__init__(path, [member_path for member_path, _ in named])
        self._store = Zip(root, path) if self.is_zip else Tar(root, copy or path)
        self._as_folder = False

    def as_folder(self) -> None:
        """Name and order the members as if the archive had been unpacked."""
        self._store, self._as_folder = replace(self._store, root=self.root), True
        self.paths.sort(key=lambda path: nfc(path).split("/"))

    def samples(self, paths: list[str]) -> list[Sample]:
        samples, seen = [], defaultdict[str, int](int)
        for path in paths:
            member = self._members[path][seen[path]]
            seen[path] += 1
            name = path if self._as_folder else f"{self.name}/{member.name}"
            samples.append(Sample(name, self._store, size=member.size, _key=member.key))
        return samples

    @contextmanager
    def small_files(self) -> Iterator[Callable[[str, int], bytes | None]]:
        def read(path: str, limit: int) -> bytes | None:
            member = self._members[path][0]
            tar.seek(member.key)
            return tar.read(member.size) if member.size <= limit else None

        with super().small_files() as read_each, open(self._store.path, "rb") as tar:
            yield read_each if self.is_zip else read

    def locate(self, name: str, prefix: str = "") -> Sample:
        path = posixpath.normpath(posixpath.join(prefix, name.replace("\\", "/")))
        found = [each for each in self.by_stem.get(stem_key(path), []) if nfc(each) == nfc(path)]
        return self.samples(found[:1])[0] if found else Sample(path, Absent(self.root))


def stem_key(path: str) -> str:
    return nfc(posixpath.splitext(path.rpartition("/")[2])[0]).lower()


def _is_junk(name: str) -> bool:
    return bool(_JUNK.match(f"/{name}/"))


def _path(member: Member) -> str:
    if "/" not in member.name and "\\" not in member.name and member.name.strip("."):
        return member.name
    return "/".join(part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _list_zip(path: str) -> list[Member]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise UsageError(f"cannot read {path}: {first_line(error)}. If it was cut short, copy it again.") from None
    if any(entry.flag_bits & 1 for entry in entries):
        raise UsageError(f"{path} is encrypted. Unpack it first.")
    return [Member(_zip_name(entry), key, entry.file_size) for key, entry in enumerate(entries) if not entry.is_dir()]


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and many Linux tools write UTF-8 names without saying so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Visible files, in an order that is the same on every system. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    watch(folder)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: nfc(entry.name))
    except OSError as error:
        tell(f"warning: cannot list {folder}: {error.strerror}; leaving it out")
        return
    for entry in entries:
        if _is_junk(entry.name):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
