"""A folder, a tar and a zip file, each seen as a list of paths that can be opened."""

import os
import posixpath
import re
import sys
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import BinaryIO, NamedTuple

import numpy as np

from common.errors import UsageError, first_line
from readers.columns import nfc
from readers.reading import Reading, tell, watch
from readers.samples import Absent, Files, Sample, Tar, Zip

# Listing a tar of ordinary files, ten times as fast as Python's reader. Anything unusual is left to that.


_BLOCK = tarfile.BLOCKSIZE
LONGEST_ENDING = tarfile.RECORDSIZE + 2 * _BLOCK  # of zeros
_HARMLESS_FIELDS = {b"mtime", b"atime", b"ctime", b"uid", b"gid", b"uname", b"gname"}
_FILE, _FOLDER, _EXTENDED, _LONG_NAME = b"05xL"
_CHECKED_AT_ONCE = 4096


class Member(NamedTuple):
    name: str  # as stored
    key: int  # where to find its bytes
    size: int


def plain_members(file: BinaryIO) -> list[Member] | None:
    try:
        return _members(file)
    except (ValueError, IndexError):
        return None


def _members(file: BinaryIO) -> list[Member]:
    members, headers, position, long_name = [], [], 0, b""
    end, encoding = file.seek(0, os.SEEK_END), sys.getfilesystemencoding()
    while True:
        file.seek(position)
        header = file.read(_BLOCK)
        if not header[0]:
            break
        headers.append(header)
        position += _BLOCK
        kind, size = header[156], int(header[124:136].rstrip(b"\0"), 8)
        if not 0 <= size <= end - position or (kind != _FILE and size > 1 << 16):
            raise ValueError
        if kind == _FILE:
            name = long_name or header[:100].partition(b"\0")[0]
            if header[345] and not long_name:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            members.append(Member(name.decode(encoding, "surrogateescape"), position, size))
            long_name = b""
        elif kind == _EXTENDED:
            long_name = _extended_name(file.read(size), encoding) or long_name
        elif kind == _LONG_NAME:
            long_name = file.read(size).partition(b"\0")[0]
        elif kind == _FOLDER and not size:
            long_name = b""
        else:
            raise ValueError
        position += -(-size // _BLOCK) * _BLOCK
        if len(headers) == _CHECKED_AT_ONCE:
            _check_sums(headers)
            headers = []
    _check_sums(headers)
    if not _BLOCK <= end - position <= LONGEST_ENDING or (header + file.read()).strip(b"\0"):
        raise ValueError
    return members


def _extended_name(fields: bytes, encoding: str) -> bytes:
    """Each line is "LENGTH key=value"."""
    name = b""
    for line in fields.splitlines():
        length, _, field = line.partition(b" ")
        key, _, value = field.partition(b"=")
        if int(length) != len(line) + 1 or (key != b"path" and key not in _HARMLESS_FIELDS):
            raise ValueError
        if key == b"path":
            name = value.decode().rstrip("/").encode(encoding)
    return name


def _check_sums(headers: list[bytes]) -> None:
    blocks = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, _BLOCK)
    stated = (blocks[:, 148:154].astype(np.int64) - ord("0")) @ 8 ** np.arange(5, -1, -1)
    counted = blocks.sum(axis=1, dtype=np.uint32) - blocks[:, 148:156].sum(axis=1, dtype=np.uint32) + 8 * ord(" ")
    if (stated != counted).any():
        raise ValueError


# The members of a tar. Python's own reader takes any damage for the end of the file, and says nothing.


_BLOCK_TAR = tarfile.BLOCKSIZE
_MAGIC_AT = 257
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def list_tar(copy: str, path: str, reading: Reading) -> list[Member]:
    """`path` is what the user calls it."""
    try:
        with open(copy, "rb") as file:
            if members := plain_members(file):
                return members
            file.seek(0)
            if file.read(6).startswith(_COMPRESSED):
                raise UsageError(f"cannot read {path}: tars must be uncompressed. Unpack it, or gunzip a .tar.gz.")
            entries, problems = _scan(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not entries:
        raise UsageError(f"cannot read {path}: it is empty, zeroed or not a tar. Copy it again.")
    if entries[-1].offset_data + entries[-1].size > os.path.getsize(copy):
        raise UsageError(f"{path} is cut short, within its member number {len(entries)}. Copy it again.")
    if problems:
        more = f", and {len(problems) - 1} more such places" if len(problems) > 1 else ""
        reading.tell(f"warning: {path} {problems[0]}{more}. Samples may be missing: copy it again")
    files = {posixpath.normpath(entry.name): entry for entry in entries if entry.isfile()}
    members = []
    for entry in entries:
        link = posixpath.join(posixpath.dirname(entry.name), entry.linkname) if entry.issym() else entry.linkname
        if target := entry if entry.isfile() else files.get(posixpath.normpath(link)):  # tar stores a copy as a link
            members.append(Member(entry.name, target.offset_data, target.size))
    return members


def _scan(file: BinaryIO) -> tuple[list[tarfile.TarInfo], list[str]]:
    """All that can be read, going on after each damaged stretch."""
    entries: list[tarfile.TarInfo] = []
    problems, size = [], file.seek(0, os.SEEK_END)
    start: int | None = 0
    while start is not None:
        end = start
        file.seek(start)
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                while (entry := tar.next()) and tar.offset > end:
                    entries.append(entry)
                    end = tar.offset
        except (tarfile.TarError, ValueError, RecursionError):
            pass  # told apart from the true end below
        start, zeros = _next_header(file, end)
        if not zeros and not (start is None and size - end < _BLOCK_TAR):
            problems.append(f"is damaged at byte {end}")
        elif size - end < _BLOCK_TAR:
            problems.append(f"ends without tar's end mark, after {len(entries)} members, as if cut short")
        elif start is not None or size - end > LONGEST_ENDING:
            problems.append(f"has {(start or size) - end} bytes of zeros from byte {end}")
    return entries, list(dict.fromkeys(problems))


def _next_header(file: BinaryIO, position: int) -> tuple[int | None, bool]:
    """Where the first header after the block at `position` is, and whether there are only zeros before it."""
    file.seek(position)
    zeros = not file.read(_BLOCK_TAR).strip(b"\0")
    while block := file.read(_BLOCK_TAR):
        if block.startswith(b"ustar", _MAGIC_AT):
            return file.tell() - len(block), zeros
        zeros = zeros and not block.strip(b"\0")
    return None, zeros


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
