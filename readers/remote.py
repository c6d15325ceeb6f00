"""Shards at an fsspec address, such as s3://bucket/shards/{000..999}.tar: listing them, reading them, and retrying.

Only --data and its like can name an address. One that a table lists is never fetched. Each read first checks that the
shard has the size and the version with which it was indexed.
"""

import errno
import glob
import os
import posixpath
import re
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import bracex
from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception, wait_exponential

from common.data import Unreachable
from common.errors import UsageError, clipped, first_line, out_of_memory, raise_if_out_of_memory
from common.logins import with_login, without_login
from common.logs import say

PATIENCE_S = 120.0  # for a server that has answered before
_FIRST_PATIENCE_S = 10.0  # for one that has not, whose address may be wrong
SILENCE_S = 25.0  # after which a web server counts as stalled
PAUSES = wait_exponential(multiplier=0.25, max=20)  # seconds between attempts
_GAP = 1 << 20  # bytes; a request costs about as much as fetching these
_MAX_NAMES = 1_000_000  # that a pattern may spell out
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "Last-Modified")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_T = TypeVar("_T")


class Remote(NamedTuple):
    address: str
    size: int
    version: str  # whatever the server has that changes with the content

    def download(self, file: Path) -> None:
        """For as long as it takes. From a web server, one that breaks off goes on from there while that gains any."""
        system, path = self._checked()
        if not _is_web(self.address):
            system.get_file(path, str(file))
        else:
            with file.open("wb") as stream:
                self._stream(stream)
        if file.stat().st_size != self.size:
            raise OSError("the download was cut short")

    def _stream(self, file: BinaryIO) -> None:
        while (start := file.tell()) < self.size:
            system, path = self._checked() if start else _file_system(self.address)
            if start and len(answer := system.cat_file(path, 0, 1)) != 1:  # this server ignores ranges
                file.write(answer[start:])
                return
            try:
                system.get_file(path, file, headers={"Range": f"bytes={start}-"} if start else {})
                return
            except Exception as error:
                raise_if_out_of_memory(error)
                if file.tell() == start or getattr(error, "errno", None) in _NO_ROOM:
                    raise
                say(f"warning: {self.address} broke off at {file.tell() / self.size:.0%}, and goes on from there")

    def open(self, whole: bool) -> Any:
        system, path = self._checked()
        return system.open(path, cache_type="all" if whole or self.size < 4 * _GAP else "none")

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Each is a start and a length, and they rise. Near ones share a request."""
        from fsspec.utils import merge_offset_ranges

        system, path = self._checked()
        starts, ends = [start for start, _ in ranges], [max(1, start + length) for start, length in ranges]
        paths, firsts, lasts = merge_offset_ranges([path] * len(ranges), starts, ends, max_gap=_GAP)
        answers = []  # each one's position in the file, and its bytes
        for first, last, data in zip(firsts, lasts, system.cat_ranges(paths, firsts, lasts), strict=True):
            if isinstance(data, Exception):
                raise data
            is_whole = len(data) == self.size  # a plain web server may ignore the range
            if not is_whole and first < last and len(data) != last - first:
                raise OSError("the answer was cut short")
            answers.append((0 if is_whole else first, data))
        found = []
        for start, length in ranges:
            first, data = answers[bisect_right(firsts, start) - 1]
            found.append(data[start - first : start - first + length])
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
    _file_system(source)  # refuses an unknown scheme before any name is spelled out
    names = spelled_out(source)
    pool = ThreadPoolExecutor(16)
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
            if _is_shard(name) and not glob.has_magic(name):
                return {path: system.info(path)}
            found = system.glob(path, detail=True) if glob.has_magic(name) else system.find(path, detail=True)
            if not found and _is_web(name):  # listing passes over a refusal
                system.info(with_login(re.sub(r"[^/]*[*?[].*", "", name)))
            return found
        except Exception as error:
            raise_if_out_of_memory(error)
            cause = error.__cause__ or error  # fsspec's HTTP takes every failure for "not found"
            status = getattr(cause, "status", None) or 0
            broke_off = _is_web(name) and not status and not isinstance(cause, FileNotFoundError)
            if broke_off or isinstance(error.__cause__, OSError) or status >= 429:
                raise OSError(first_line(cause)) from None
            if isinstance(error, PermissionError) or status in (401, 403):
                advice = "Check your credentials. A run stores no password, so give its address with that each time."
                raise UsageError(f"cannot read {name}: {first_line(cause)}. {advice}") from None
            if isinstance(error, FileNotFoundError):
                raise UsageError(f"{clipped(name, 200)} does not exist. Check the address, and any range.") from None
            raise

    found = retrying(name, look, min(PATIENCE_S, _FIRST_PATIENCE_S))
    addresses = {}
    for each, info in found.items():
        addresses[name if each == path else without_login(system.unstrip_protocol(each))] = info
    shards = []
    for address in sorted(filter(_is_shard, addresses)):
        info = addresses[address]
        if info.get("size") is None:  # a web server's listing states none
            info = retrying(address, lambda: system.info(with_login(address)))  # noqa: B023
        shards.append(_described(address, info))
    return shards


def _is_shard(path: str) -> bool:
    return path.lower().endswith((".tar", ".parquet")) and not posixpath.basename(path).startswith(".")


def _described(address: str, info: dict[str, Any]) -> Remote:
    return Remote(address, info["size"], next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), ""))


def _file_system(address: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    whole = with_login(address)
    try:
        return url_to_fs(whole, use_listings_cache=False, **_options(whole))
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot open {clipped(address, 200)}: {first_line(error).rstrip('.')}.") from None


def _options(address: str) -> dict[str, Any]:
    if _is_web(address):
        from aiohttp import ClientTimeout

        # aiohttp's own limit is five minutes for the whole answer. Spelling a signature anew would break it.
        timeout = ClientTimeout(total=None, sock_connect=SILENCE_S, sock_read=SILENCE_S)
        return {"client_kwargs": {"timeout": timeout}, "encoded": "=" in address.partition("?")[2]}
    if address.lower().startswith("hf://"):
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise UsageError(f"{clipped(address, 200)} is read from the Hub as the run goes. Set HF_HUB_OFFLINE=0.")
    if address.lower().startswith(("s3://", "s3a://")) and _lacks_s3_credentials():
        return {"anon": True}  # which a public bucket accepts
    return {}


@cache
def _lacks_s3_credentials() -> bool:
    from fsspec import config, get_filesystem_class

    get_filesystem_class("s3")  # its error says what to install
    from botocore.session import get_session

    return not config.conf.get("s3", {}).keys() - {"endpoint_url"} and get_session().get_credentials() is None


def _is_web(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


# Patterns, also on a disk: wildcards, and braces as in a shell, such as {000..127} or {train,val}


def matching_files(pattern: str) -> list[str]:
    """What braces spell out must exist."""
    matches = sorted(glob.glob(pattern, recursive=True))
    if matches:
        return matches
    names = spelled_out(pattern)
    if names == [pattern]:
        return []
    for name in names:
        found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not found:
            raise UsageError(f"{clipped(name, 200)} does not exist, although the pattern names it. Check the range.")
        matches += found
    return matches


def spelled_out(pattern: str) -> list[str]:
    try:
        return bracex.expand(pattern.replace("\\", "\\\\"), limit=_MAX_NAMES)  # Windows's separator is no escape
    except bracex.ExpansionLimitException:
        raise UsageError(f"{clipped(pattern, 200)} spells out more than the limit of {_MAX_NAMES:,} names.") from None


# Servers that fail


def retrying(address: str, attempt: Callable[[], _T], patience: float | None = None) -> _T:
    """The last attempt is made when the `patience` runs out: so many seconds after the first has failed."""
    limit, deadline = patience or PATIENCE_S, 0.0

    def seconds_left(state: RetryCallState) -> float:
        nonlocal deadline
        if not deadline:
            deadline = time.monotonic() + limit
            say(f"warning: cannot fetch {address}; trying again for {limit:g} s")
        return max(0.0, deadline - time.monotonic())

    retry = Retrying(
        retry=retry_if_exception(_may_pass),
        stop=lambda state: not seconds_left(state),
        wait=lambda state: min(PAUSES(state), seconds_left(state)),
    )
    try:
        return retry(attempt)
    except RetryError as error:
        raise Unreachable(failure(address, error.last_attempt.exception() or error)) from None


def _may_pass(error: BaseException) -> bool:
    """Nearly any may, as each file system has errors of its own."""
    return isinstance(error, Exception) and not isinstance(error, UsageError) and not out_of_memory(error)


def failure(address: str, error: BaseException) -> str:
    if getattr(error, "errno", None) in _NO_ROOM:
        return f"no room for {address} in {tempfile.gettempdir()}. Lower --cache_gb, or set TMPDIR to a larger disk."
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    problem = "the server has stopped answering" if isinstance(cause, TimeoutError) else first_line(cause).rstrip(".")
    return f"cannot read {address}: {problem}. Once it can be read, run the same command again."
