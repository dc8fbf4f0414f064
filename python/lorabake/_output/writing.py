"""Safe writing: an output appears under its name whole and flushed, or not at all, and never in place of an input."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors
from lorabake._output.destination import Destination, check_destination
from lorabake._output.staging import clear_leftovers, staged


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


@contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file, flushed to the disk at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        _core.drain(file.fileno(), file.seek(0, os.SEEK_END), path.name)
        os.fsync(file.fileno())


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
