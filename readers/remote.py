"""Shards at an fsspec address, such as s3://bucket/shards/{000..999}.tar. Only --data and its like can name one."""

import errno
import glob
import itertools
import math
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from common.data import Unreachable
from common.errors import UsageError, clipped, first_line, raise_if_out_of_memory

# Patterns: wildcards, and braces such as {000..127} or {train,val}.


_MAX_NAMES = 1_000_000


def matching_files(pattern: str) -> list[str]:
    """What braces spell out must exist."""
    if (matches := sorted(glob.glob(pattern, recursive=True))) or (names := spelled_out(pattern)) == [pattern]:
        return matches
    for name in names:
        found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not found:
            raise UsageError(f"{clipped(name, 200)} does not exist, although the pattern names it. Check the range.")
        matches += found
    return matches


def spelled_out(pattern: str) -> list[str]:
    pieces = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}", pattern)
    choices = [_choices(piece) if number % 2 else [piece] for number, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MAX_NAMES:
        raise UsageError(f"{clipped(pattern, 200)} spells out more than the limit of {_MAX_NAMES:,} names.")
    return ["".join(parts) for parts in itertools.product(*choices)]


def _choices(braces: str) -> list[str]:
    if "," in braces:
        return braces.split(",")
    first, last = braces.split("..")
    numbers = range(int(first), int(last) + 1)[: _MAX_NAMES + 1]
    return [str(number).zfill(len(first)) for number in numbers]


PATIENCE_S = 120.0  # for a server that has answered before
_FIRST_PATIENCE_S = 10.0  # for one that has not, whose address may be wrong
_GAP = 1 << 20  # bytes; a request costs about as much as fetching these
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "Last-Modified")
_T = TypeVar("_T")


class Remote(NamedTuple):
    address: str
    size: int
    version: str  # whatever the server has that changes with the content

    def download(self, file: Path) -> None:
        system, path = self._checked()
        system.get_file(path, str(file))
        if file.stat().st_size != self.size:
            raise OSError("the download was cut short")

    def open(self, whole: bool) -> Any:
        system, path = self._checked()
        return system.open(path, cache_type="all" if whole or self.size < 4 * _GAP else "none")

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Each is a start and a length, and they rise. Near ones share a request."""
        groups: list[list[tuple[int, int]]] = []
        for start, length in ranges:
            if not groups or start - sum(groups[-1][-1]) > _GAP:
                groups.append([])
            groups[-1].append((start, length))
        starts, ends = [group[0][0] for group in groups], [max(1, *map(sum, group)) for group in groups]
        system, path = self._checked()
        found = []
        for group, first, end, data in zip(
            groups, starts, ends, system.cat_ranges([path] * len(groups), starts, ends), strict=True
        ):
            if isinstance(data, Exception):
                raise data
            if len(data) == self.size:  # a plain web server may ignore the range
                first = 0
            elif first < end and len(data) != end - first:
                raise OSError("the answer was cut short")
            found += [data[start - first : start - first + length] for start, length in group]
        return found

    def _checked(self) -> tuple[Any, str]:
        system, path = _file_system(self.address)
        if _described(self.address, system.info(path)) != self:
            raise OSError("it has changed since it was indexed")
        return system, path


def is_address(source: str) -> bool:
    return bool(re.match(r"(?i)[a-z][a-z0-9+.-]+://", source))


def list_shards(source: str) -> list[Remote]:
    """For one shard, a folder of them, or a pattern."""
    _file_system(source)
    names, pool = spelled_out(source), ThreadPoolExecutor(16)
    try:
        shards = [shard for found in pool.map(_list, names) for shard in found]
    finally:
        pool.shutdown(cancel_futures=True)
    if not shards:
        raise UsageError(f"found no .tar or .parquet files at {clipped(source, 200)}. An address must name shards.")
    return shards


def _list(name: str) -> list[Remote]:
    system, path = _file_system(name)

    def look() -> dict[str, Any]:
        try:
            if glob.has_magic(path):
                return system.glob(path, detail=True)
            return {path: system.info(path)} if _is_shard(path) else system.find(path, detail=True)
        except (FileNotFoundError, PermissionError) as error:
            if isinstance(error.__cause__, OSError) or getattr(error.__cause__, "status", 0) >= 429:
                raise OSError(first_line(error.__cause__ or error)) from None  # fsspec's HTTP takes all for "not found"
            if isinstance(error, PermissionError):
                raise UsageError(f"cannot read {name}: {first_line(error)}. Check your credentials.") from None
            raise UsageError(f"{clipped(name, 200)} does not exist. Check the address, and any range.") from None

    found = retrying(name, look, min(PATIENCE_S, _FIRST_PATIENCE_S))
    addresses = {name if each == path else system.unstrip_protocol(each): info for each, info in found.items()}
    shards = []
    for address in sorted(filter(_is_shard, addresses)):
        info = addresses[address]
        if info.get("size") is None:  # a web server's listing states none
            info = retrying(address, lambda: system.info(address))  # noqa: B023
        shards.append(_described(address, info))
    return shards


def _is_shard(path: str) -> bool:
    return path.lower().endswith((".tar", ".parquet")) and not posixpath.basename(path).startswith(".")


def _described(address: str, info: dict[str, Any]) -> Remote:
    return Remote(address, info["size"], next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), ""))


def _file_system(address: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(address, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot open {clipped(address, 200)}: {first_line(error).rstrip('.')}.") from None


def pauses() -> Iterator[float]:
    """Between attempts."""
    for doublings in range(7):
        yield 0.25 * 2**doublings
    while True:
        yield 20.0


def retrying(address: str, attempt: Callable[[], _T], patience: float | None = None) -> _T:
    deadline, waits = time.monotonic() + (patience or PATIENCE_S), pauses()
    while True:
        try:
            return attempt()
        except UsageError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise_if_out_of_memory(error)
            if time.monotonic() >= deadline:
                raise Unreachable(failure(address, error)) from None
        time.sleep(min(next(waits), max(0, deadline - time.monotonic())))


def failure(address: str, error: Exception) -> str:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"no room for {address} in {tempfile.gettempdir()}. Lower --cache_gb, or set TMPDIR to a larger disk."
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    return f"cannot read {address}: {first_line(cause).rstrip('.')}. Once it can be read, run the same command again."
