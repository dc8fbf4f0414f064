"""Safe writing: an output appears under its name whole and flushed, or not at all, and never in place of an input."""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from lorabake import _core
from lorabake._errors import ErrorCode, LorabakeError
from lorabake.files._destination import Destination, check_destination
from lorabake.files._staging import clear_leftovers, staged

_PIECE_BYTES = 2**20

_Event = TypeVar("_Event")


@dataclass(frozen=True)
class SafeOutput:
    destination: Destination
    names: Collection[str]  # of all its files, relative to the destination's root
    size: int
    inputs: Collection[Path]
    overwrite: bool
    is_output: Callable[[Path], bool] = lambda _: False  # knows our own files, in a folder that is to be replaced

    def check(self) -> None:
        """Raises what can be foreseen. What dead runs left is cleared first, since it changes the answers."""
        clear_leftovers(self.destination.path, self.destination.is_folder, self.inputs)
        self._check_place()
        self._check_space()

    def staged(self) -> AbstractContextManager[Path]:
        """Yields a stand-in for the destination's root, whose files move into place at the end of the block."""
        target = self.destination
        return staged(target.path, target.is_folder, self.names, self.inputs, self._check_place_again)

    def _check_place(self) -> None:
        check_destination(self.destination, self.names, self.inputs, self.overwrite, self.is_output)

    def _check_place_again(self) -> None:
        try:
            self._check_place()
        except LorabakeError as error:
            preface = "The output appeared or changed during this run, and was left as it is."
            raise LorabakeError(error.code, f"{preface} {error.message}") from None

    def _check_space(self) -> None:
        home = self.destination.home()
        with suppress(OSError):  # some network file systems report no size, or none at all
            usage = shutil.disk_usage(home)
            if usage.total and usage.free < self.size:
                free = f"{home.absolute()} has {usage.free / 1e6:,.1f} MB free"
                remedy = "Make room, or choose an output on another disk"
                raise LorabakeError("io_error", f"The output needs {self.size / 1e6:,.1f} MB, and {free}. {remedy}.")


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
        _core.drain(file.fileno(), file.seek(0, os.SEEK_END), path.name)
        os.fsync(file.fileno())


def pieces(path: Path) -> Iterator[bytes]:
    """A file's contents, a little at a time."""
    with os_errors(f"read {path}"), path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


@contextmanager
def write_safely(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path] = (), size: int = 0
) -> Iterator[BinaryIO]:
    """An output of one file."""
    output = SafeOutput(Destination(path, False, {}), [path.name], size, list(inputs), overwrite)
    with os_errors(f"write {path}"):
        output.check()
        with output.staged() as root, created(root / path.name) as file:
            yield file
