"""Writing single files, so that they are on the disk before they get their final name."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from lorabake._errors import ErrorCode, LorabakeError
from lorabake.files._destination import Destination, check_destination
from lorabake.files._staging import staged

_PIECE_BYTES = 2**20

_Event = TypeVar("_Event")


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


@contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file, flushed to the disk at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def pieces(path: Path) -> Iterator[bytes]:
    """A file's contents, a little at a time."""
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


@contextmanager
def write_safely(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path] = (), size: int = 0
) -> Iterator[BinaryIO]:
    """One file that appears under `path` whole or not at all, and never in place of an input."""
    with os_errors(f"write {path}"):
        check_destination(Destination(path, False, {}), [path.name], inputs, overwrite, lambda _: False)
        with staged(path, is_folder=False, size=size, overwrite=overwrite) as root, created(root / path.name) as file:
            yield file
