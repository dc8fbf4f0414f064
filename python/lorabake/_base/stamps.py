"""Asking about files. `Path.exists` and its like answer "no" when the disk fails, and no is then taken for a fact."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lorabake._base.errors import LorabakeError

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def status(path: Path, *, follow_links: bool = False) -> os.stat_result | None:
    """None only if nothing is there."""
    try:
        return path.stat(follow_symlinks=follow_links)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def is_there(path: Path) -> bool:
    return status(path) is not None


class Stamp(NamedTuple):
    """Enough of a file's status to tell that it has changed."""

    identity: tuple[int, int]
    version: tuple[int, int]


def stamp(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would cost more than the call)
    except (OSError, ValueError):
        return None
    return Stamp((status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns))


class Stamps:
    """For inputs that are opened by name more than once, to tell that they have stayed the same. The core watches
    those that it holds open."""

    def __init__(self) -> None:
        self._first: dict[Path, tuple[int, int] | None] = {}

    def take(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._first:
                self._first[path] = _stamp(path)

    def take_ahead(self, source: Path) -> None:
        """Of a file or a folder's files, before it is known which will be read. Their reader reports any trouble."""
        with suppress(OSError, ValueError):
            self.take(source.iterdir() if source.is_dir() else [source])

    def check(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if _stamp(path) != self._first[path]:
                raise LorabakeError("io_error", f"{path} changed during the merge. Try again when nothing writes it.")


def _stamp(path: Path) -> tuple[int, int] | None:
    found = status(path, follow_links=True)
    return (found.st_size, found.st_mtime_ns) if found else None
