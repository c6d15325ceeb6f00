"""Keeping two live runs out of one folder, also where the file system has no flock, as on some Lustre mounts."""

import errno
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..errors import RunError, UsageError
from ..logs import say

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_WAIT_S = 10  # long enough for the ranks of a killed launcher to save and leave
_LEASE_S = 20  # without flock, a holder that has not touched the file for this long counts as dead


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ".plainloop.lock"
        self._lock: BaseFileLock | None = None

    @property
    def held(self) -> bool:
        return self._lock is not None and self._lock.is_locked and not self._lost()

    def acquire(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._has_flock():
                self._lock = FileLock(self._file, timeout=_WAIT_S, thread_local=False)
            else:
                if self._file.exists():
                    say(f"note: this file system has no flock, so an earlier run's lock expires after {_LEASE_S} s")
                # Not thread-local, because the thread that saves has to confirm it.
                self._lock = SoftFileLease(
                    self._file, lease_duration=_LEASE_S, timeout=_LEASE_S + _WAIT_S, thread_local=False
                )
            self._lock.acquire()
        except Timeout:
            by_hand = f" If none is, delete {self._file}." if isinstance(self._lock, SoftFileLease) else ""
            raise UsageError(
                f"another run is using {self._folder}. Wait for it, stop it, or choose another --output_dir.{by_hand}"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write to {self._folder}: {error.strerror}. Choose another --output_dir."
            ) from None

    def confirm(self) -> None:
        """Before writing. A run that was suspended for longer than its lease may have been replaced."""
        if self._lost():
            raise RunError(f"this run has lost {self._file}, perhaps to another run, so it stops without saving.")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _lost(self) -> bool:
        if not isinstance(self._lock, SoftFileLease) or not self._lock.is_locked:
            return False
        owner = self._lock.owner  # read now: the lease's own thread may not have noticed yet
        return owner is None or owner.token != self._lock.token

    def _has_flock(self) -> bool:
        """Tried on a file of its own, which leaves a lease in the real one alone."""
        with tempfile.TemporaryDirectory(prefix=".plainloop.probe", dir=self._folder) as probe:
            try:
                with FileLock(Path(probe, "lock"), fallback_to_soft=False):
                    return True
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                return False
