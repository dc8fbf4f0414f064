"""A lock file that tells a living run from a dead one: the system releases it, however its holder ends."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lorabake._base.stamps import status


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._is_acquired = False

    def acquire(self) -> bool:
        """Without waiting. Where the file system has no locks, the file belongs to whoever made it."""
        self.close()
        try:
            self._file, is_made = self._path.open("xb"), True
        except FileExistsError:
            self._file, is_made = self._path.open("r+b"), False
        try:
            _lock(self._file.fileno())
            self._is_acquired = True
        except (BlockingIOError, PermissionError):
            pass
        except OSError:
            self._is_acquired = is_made
        return self.is_held()

    def is_held(self) -> bool:
        """A lock on a file that has lost its name excludes nobody."""
        if not (self._is_acquired and self._file):
            return False
        named = status(self._path)
        return named is not None and os.path.samestat(named, os.fstat(self._file.fileno()))

    def remove(self) -> None:
        if sys.platform == "win32":
            self.close()  # an open file cannot be removed there, which protects the next holder's too
        self._path.unlink()
        self.close()

    def close(self) -> None:
        self._is_acquired = False
        if self._file:
            with suppress(OSError):  # nothing was written
                self._file.close()


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
