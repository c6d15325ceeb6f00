"""A folder, a tar and a zip file, each seen as a list of paths that can be opened."""

import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, BinaryIO, NamedTuple

from common import owned
from common.errors import UsageError, first_line
from common.files import TextFile
from readers.layout import nfc, stem_key
from readers.reading import Notes, watch
from readers.samples import Absent, Files, Sample, Tar, Zip

_JUNK = re.compile(r"/(\.|__MACOSX/|@eaDir/)")  # what is hidden, and what macOS and Synology leave behind
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")  # of a disk, and closed to its users
ReadSmall = Callable[[str, int], bytes | None]  # a path's content, or None if it has more than so many bytes


class Folder:
    """`paths` limits it to some of its files."""

    def __init__(self, root: str, paths: list[str] | None = None) -> None:
        self.root, self.files, self._chosen = root, Files(root), paths
        self.whole = paths is None
        self.notes = Notes()  # of damage, once it has been listed
        self.known: dict[str, Any] = {}  # what has been worked out from its paths, for all its tables to share
        self._elsewhere: dict[str, Folder] = {}

    @cached_property
    def paths(self) -> list[str]:
        return list(_walk(self.root or ".", self.notes)) if self._chosen is None else self._chosen

    def top(self) -> "Folder":
        """Only what lies directly in it, which takes no walk."""
        watch(self.root)
        try:
            names = sorted(os.listdir(self.root or "."))
        except OSError as error:
            raise UsageError(f"cannot list {self.root}: {error.strerror}. Make it readable.") from None
        ours = owned.outputs_among(names, owned.within(self.root))
        return Folder(self.root, [name for name in names if not _is_junk(name) and name not in ours])

    def elsewhere(self, root: str) -> "Folder":
        """Another folder that this one's tables point to. They share it, so that it is walked and held only once."""
        return self._elsewhere.setdefault(root, Folder(root))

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

    def text(self, path: str, encoding: str | None) -> TextFile:
        self.watch(path)
        return TextFile(self.where(path), lambda: self.open(path), encoding)

    def watch(self, path: str) -> None:
        watch(self.where(path))

    @contextmanager
    def small_files(self) -> Iterator[ReadSmall]:
        """A function for reading many in a row."""

        def read(path: str, limit: int) -> bytes | None:
            (sample,) = self.samples([path])
            if sample.size > limit:
                return None
            with sample.open() as file:
                return file.read()

        yield read

    def where(self, path: str) -> str:
        return os.path.join(self.root, path)


def _walk(folder: str, notes: Notes, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Visible files, in an order that is the same on every system. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    watch(folder)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: nfc(entry.name))
    except OSError as error:
        if os.path.basename(folder) not in _SYSTEM_FOLDERS:
            notes.lose(f"cannot list {folder}: {error.strerror}", "Its files are left out: make it readable")
        return
    ours = _outputs(folder, [entry.name for entry in entries], owned.within(folder), notes)
    for entry in entries:
        if _is_junk(entry.name) or entry.name in ours:
            continue
        if _is_folder(entry):
            yield from _walk(entry.path, notes, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _outputs(folder: str, names: Collection[str], opener: owned.Opener, notes: Notes) -> set[str]:
    """Predictions that were read back as labels would score themselves."""
    ours = owned.outputs_among(names, opener)
    if "predictions.csv" in ours and "predictions.csv" in names:
        notes.add(f"not read, since plainloop wrote them: the predictions in {folder}", "outputs")
    return ours


def without_outputs(files: list[str]) -> list[str]:
    """Of those that a pattern matches."""

    @cache
    def ours_in(folder: str) -> set[str]:
        with suppress(OSError):
            return owned.outputs_among(os.listdir(folder or "."), owned.within(folder))
        return set()

    def is_ours(path: str) -> bool:
        folder, name = os.path.split(path)
        return path != top and bool(name) and (name in ours_in(folder) or is_ours(folder))

    top = os.path.commonpath([os.path.dirname(file) for file in files]) if files else ""
    return [file for file in files if not is_ours(file)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere, as to a disk that is not mounted, stood for one unless it has a file's ending."""
    if not entry.is_symlink():
        return entry.is_dir()
    return os.path.isdir(entry) or ("." not in entry.name and not os.path.exists(entry))


def _is_junk(name: str) -> bool:
    return bool(_JUNK.match(f"/{name}/"))


# Archives


class Member(NamedTuple):
    name: str  # as stored
    key: int  # where to find its bytes
    size: int
    link: str | None = None  # for a tar's member that is no file: the name that it stands for, or nothing


class Archive(Folder):
    """Members are listed once, and then read in any order without unpacking."""

    def __init__(self, root: str, name: str, copy: str | None = None) -> None:
        """`copy` is where it has been downloaded to."""
        path = os.path.join(root, name)
        self.name, self.is_zip = name, name.lower().endswith(".zip")
        members, notes = (_list_zip(path), Notes()) if self.is_zip else _list_tar(copy or path, path)
        paths = [_path(member) for member in members]
        named = list(zip(paths, members, strict=True))
        self._store = Zip(root, path) if self.is_zip else Tar(root, copy or path)
        for folder in {posixpath.dirname(each) for each in paths if each.endswith(owned.MARKS)}:
            named = self._without_outputs(named, posixpath.join(folder, ""), notes)
        if _JUNK.search(f"/{'/'.join(paths)}/"):  # one look spares most archives a look at each name
            visible = [(path, member) for path, member in named if not _JUNK.search(f"/{path}/")]
            # Unless all of it lies under a hidden folder.
            named = visible or [pair for pair in named if not _is_junk(posixpath.basename(pair[1].name))]
        self._members: dict[str, list[Member]] = defaultdict(list)  # a tar may hold a name twice
        for member_path, member in named:
            self._members[member_path].append(member)
        super().__init__(path, [member_path for member_path, _ in named])
        self.notes = notes
        self._as_folder = False

    def _without_outputs(self, named: list[tuple[str, Member]], folder: str, notes: Notes) -> list[tuple[str, Member]]:
        below = {path.removeprefix(folder): member for path, member in named if path.startswith(folder)}

        def opener(name: str) -> BinaryIO:
            if name not in below:
                raise FileNotFoundError(name)
            return Sample(name, self._store, size=below[name].size, key=below[name].key).open()

        ours = _outputs(f"{self.name}/{folder}", {name.partition("/")[0] for name in below}, opener, notes)
        gone = {folder + name for name in below if name.partition("/")[0] in ours}
        return [pair for pair in named if pair[0] not in gone]

    def as_folder(self) -> None:
        """Name and order the members as if the archive had been unpacked."""
        self._store = replace(self._store, root=self.root)
        self._as_folder = True
        self.paths.sort(key=lambda path: nfc(path).split("/"))

    def samples(self, paths: list[str]) -> list[Sample]:
        samples, seen = [], defaultdict[str, int](int)
        for path in paths:
            member = self._members[path][seen[path]]
            seen[path] += 1
            name = path if self._as_folder else f"{self.name}/{member.name}"
            samples.append(Sample(name, self._store, size=member.size, key=member.key))
        return samples

    def watch(self, path: str) -> None:
        """The archive is watched as a whole."""

    @contextmanager
    def small_files(self) -> Iterator[ReadSmall]:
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


# Tars. Python's reader takes any damage for the end of the file and says nothing, so it gets one member at a time.

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_ENDING = tarfile.RECORDSIZE + 2 * _BLOCK  # of zeros
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_FILE, _EXTENDED, _LONG_NAME = b"0xL"
_HARMLESS_FIELDS = {b"path", b"mtime", b"atime", b"ctime", b"uid", b"gid", b"uname", b"gname"}


def _list_tar(copy: str, path: str) -> tuple[list[Member], Notes]:
    """`path` is what the user calls it."""
    try:
        with open(copy, "rb") as file:
            if file.read(6).startswith(_COMPRESSED) and not _next_member(file, 0):
                raise UsageError(f"cannot read {path}: tars must be uncompressed. Unpack it, or gunzip a .tar.gz.")
            members, problems = scan_tar(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not members:
        raise UsageError(f"cannot read {path}: it is empty, zeroed or not a tar. Copy it again.")
    if members[-1].key + members[-1].size > os.path.getsize(copy):
        raise UsageError(f"{path} is cut short, within its member number {len(members)}. Copy it again.")
    notes = Notes()
    if problems:
        more = f", and {len(problems) - 1} more such places" if len(problems) > 1 else ""
        notes.lose(f"{path} {problems[0]}{more}", "Samples may be missing: copy it again")
    if any(member.link for member in members):  # tar stores a copy as a link
        files = {posixpath.normpath(member.name): member for member in members if member.link is None}
        members = [files[each.link]._replace(name=each.name) if each.link in files else each for each in members]
    return [member for member in members if member.link is None], notes


def scan_tar(file: BinaryIO) -> tuple[list[Member], list[str]]:
    """All that can be read, going on after each damaged stretch, and what is wrong."""
    members: list[Member] = []
    problems = []
    size = file.seek(0, os.SEEK_END)
    start: int | None = 0
    while start is not None:
        end = start
        while end < size and (found := _next_member(file, end)):
            member, end = found
            members.append(member)
        start, zeros = _next_header(file, min(end, size))
        if size - end < _BLOCK:
            problems.append(f"ends without tar's end mark, after {len(members)} members, as if cut short")
        elif not zeros:
            problems.append(f"is damaged at byte {end}")
        elif start is not None or size - end > _LONGEST_ENDING:
            problems.append(f"has {(start or size) - end} bytes of zeros from byte {end}")
    return members, problems


def _next_member(file: BinaryIO, position: int) -> tuple[Member, int] | None:
    """The member at `position`, and where the one after it starts."""
    try:
        return _ordinary_file(file, position)
    except (ValueError, IndexError):
        file.seek(position)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            entry, end = tar.next(), tar.offset
    except (tarfile.TarError, ValueError, RecursionError):
        return None
    if not entry or end <= position:
        return None
    link = posixpath.join(posixpath.dirname(entry.name), entry.linkname) if entry.issym() else entry.linkname
    stands_for = None if entry.isfile() else link and posixpath.normpath(link)
    return Member(entry.name, entry.offset_data, entry.size, stands_for), end


def _ordinary_file(file: BinaryIO, position: int, name: bytes | None = None) -> tuple[Member, int]:
    """Several times as fast as Python's reader, to which a ValueError leaves anything unusual.

    `name` is what the header before this one has said, if that was an extended one.
    """
    file.seek(position)
    header = file.read(_BLOCK)
    kind, size = header[156], int(header[124:136].rstrip(b"\0"), 8)
    # A checksum is the sum of the bytes, with spaces in its own place. Adler's has that sum in its lower half.
    stated = header[148:156]
    counted = (zlib.adler32(header, 0) & 0xFFFF) - sum(stated) + 8 * ord(" ")
    if counted != int(stated[:6], 8) or size < 0 or len(header) < _BLOCK:
        raise ValueError
    end = position + _BLOCK + -(-size // _BLOCK) * _BLOCK
    if kind == _FILE:
        if not name:
            name = header[:100].partition(b"\0")[0]
            if header[345]:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
        return Member(name.decode(tarfile.ENCODING, "surrogateescape"), position + _BLOCK, size), end
    if kind not in (_EXTENDED, _LONG_NAME) or size > 1 << 16 or name is not None:
        raise ValueError
    content = file.read(size)
    return _ordinary_file(file, end, _extended_name(content) if kind == _EXTENDED else content.partition(b"\0")[0])


def _extended_name(fields: bytes) -> bytes:
    """Each line is "LENGTH key=value"."""
    name = b""
    for line in fields.splitlines():
        length, _, field = line.partition(b" ")
        key, _, value = field.partition(b"=")
        if int(length) != len(line) + 1 or key not in _HARMLESS_FIELDS:
            raise ValueError
        if key == b"path":
            name = value.decode().rstrip("/").encode(tarfile.ENCODING)
    return name


def _next_header(file: BinaryIO, position: int) -> tuple[int | None, bool]:
    """Where the first header after the block at `position` is, and whether there are only zeros before it."""
    file.seek(position)
    zeros = not file.read(_BLOCK).strip(b"\0")
    while block := file.read(_BLOCK):
        if block.startswith(b"ustar", 257):
            return file.tell() - len(block), zeros
        zeros = zeros and not block.strip(b"\0")
    return None, zeros
