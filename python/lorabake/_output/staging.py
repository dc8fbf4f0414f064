"""Safe writing: an output appears under its name whole and flushed, or not at all, and never in place of an input.

The checks, the lock and the journal are the core's (csrc/output/), which the C library shares.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

from lorabake import _core
from lorabake._base.files import os_errors
from lorabake._output.destination import Destination

# Of a file in an existing output folder: an earlier merge's weights, a side file that may go, or the user's.
Origin: TypeAlias = Literal["weights", "copy", "user"]


class SafeOutput:
    """An output of `size` bytes in the files `names`, which are relative to the destination's root.

    No file of `inputs` is ever replaced. A folder is replaced only if `origins` finds its files to be ours.
    """

    def __init__(
        self,
        destination: Destination,
        names: Collection[str],
        size: int,
        inputs: Iterable[Path],
        overwrite: bool,
        origins: Callable[[dict[Path, Path]], Sequence[Origin]] = lambda _: (),
    ) -> None:
        path, sources = os.fspath(destination.path), [os.fspath(source) for source in inputs]
        self._output = _core.Output(path, destination.is_folder, list(names), size, sources, bool(overwrite), origins)

    def check(self) -> None:
        """For a dry run: raises what `staged` would, and changes nothing.

        A real run calls `staged` alone, so that it restores what a killed run was replacing even if it is refused.
        """
        self._output.check()

    def staged(self) -> AbstractContextManager[Path]:
        """Yields a stand-in for the destination's root, whose files move into place at the end of the block.

        On entry it clears what killed runs left, checks the place and the free space, and takes the output's lock.
        """
        return self._output.staged()


@contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file, flushed to the disk at the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        _core.flush_file(file.fileno(), file.seek(0, os.SEEK_END), path.name)


@contextmanager
def write_safely(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path] = (), size: int = 0
) -> Iterator[BinaryIO]:
    """Yields the open file of a one-file output, which takes the name `path` at the end of the block."""
    output = SafeOutput(Destination(path, False, {}), [path.name], size, inputs, overwrite)
    with os_errors(f"write {path}"), output.staged() as root, created(root / path.name) as file:
        yield file
