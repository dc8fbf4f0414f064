"""Users' paths, and the operating system's refusals as our errors."""

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

from lorabake._base.errors import ErrorCode, LorabakeError

PathLike: TypeAlias = str | os.PathLike[str]

_PIECE_BYTES = 2**20
_ON_DISK = Path("/var/tmp")  # where /tmp is often in memory
_SPARE_DESCRIPTORS = 32  # for adapters, configs and whatever the caller opens meanwhile

_Event = TypeVar("_Event")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and "\0" not in os.fspath(value)


def user_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on an unknown user)


def check_inside(path: Path, *homes: Path) -> None:
    """Refuses a path that leads out of all of `homes`, unless to the hub's cache, whose snapshots are all links.

    Through a link in a stranger's folder, a private file could be copied into an output that is then shared.
    """
    target = real_path(path)
    if "blobs" not in target.parts[-3:-1] and not any(target.is_relative_to(real_path(home)) for home in homes):
        raise LorabakeError(
            "invalid_file",
            f"{path} leads through a link to {target}, outside {homes[0]}, and lorabake takes nothing from there "
            "into an output. Remove the link, or put a copy in its place.",
        )


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


class _CallerError(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


def shielded(callback: Callable[[_Event], object]) -> Callable[[_Event], object]:
    """A callback whose own `OSError` passes through `os_errors` as it is."""

    def call(event: _Event) -> object:
        try:
            return callback(event)
        except OSError as error:
            raise _CallerError(error) from None

    return call


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turns the operating system's refusals into ours: "Cannot ACTION: reason"."""
    try:
        yield
    except _CallerError as carrier:
        raise carrier.error from None
    except OSError as error:
        code: ErrorCode = "not_found" if error.errno == errno.ENOENT else "io_error"
        culprit = f" ({error.filename})" if error.filename and ".lorabake-" not in str(error.filename) else ""
        raise LorabakeError(code, f"Cannot {action}: {error.strerror or error}{culprit}.") from error


def pieces(path: Path) -> Iterator[bytes]:
    """A file's contents, a little at a time."""
    with os_errors(f"read {path}"), path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that is removed at the end of the block, however it ends."""
    if parent is None and "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK):
        parent = _ON_DISK
    with tempfile.TemporaryDirectory(prefix="lorabake-", dir=parent) as folder:
        yield Path(folder)


def allow_open_files(count: int) -> None:
    """Raises the process's soft limit, if `count` more files would pass it. Where that fails, so will the opening.

    Every shard of a model and of its output stays open during a merge, and macOS allows 256 files by default.
    """
    if sys.platform != "win32" and count > 1:
        import resource

        with suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            needed = len(os.listdir("/dev/fd")) + count + _SPARE_DESCRIPTORS  # noqa: PTH208 (only counted)
            if soft != resource.RLIM_INFINITY and soft < needed:
                allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
