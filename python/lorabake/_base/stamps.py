"""Telling whether a file that is opened by name more than once has stayed the same.

The core watches the files that it holds open by itself.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike


class Stamp(NamedTuple):
    identity: tuple[int, int]  # device and inode
    version: tuple[int, int]  # size and time of modification


def stamp(path: PathLike) -> Stamp | None:
    """The stamp of what `path` leads to, or None if it cannot be had."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would cost more than the call)
    except (OSError, ValueError):
        return None
    return Stamp((status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns))


class Stamps:
    """The first stamp that was taken of each input of one merge."""

    def __init__(self) -> None:
        self._first: dict[Path, Stamp | None] = {}

    def take(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._first:
                self._first[path] = stamp(path)

    def take_ahead(self, source: Path) -> None:
        """Stamps a file or a folder's files, before it is known which will be read. Their reader reports trouble."""
        with suppress(OSError, ValueError):
            self.take(source.iterdir() if source.is_dir() else [source])

    def check(self, paths: Iterable[Path]) -> None:
        """Raises unless each is known to have its first size and time. Not every file system keeps inodes."""
        for path in paths:
            first, now = self._first[path], stamp(path)
            if not (first and now and first.version == now.version):
                raise LorabakeError("io_error", f"{path} changed during the merge. Try again when nothing writes it.")
