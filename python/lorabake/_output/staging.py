"""The hidden folder in which an output is built, beside its target, and the clearing of those that dead runs left.

.lorabake-HASH.partial/lock      whoever holds it owns the folder
                      /new/      the output
                      /old/      what the output replaces, and
                      /journal   how to put that back: see _swap.py
"""

import errno
import os
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from lorabake._base.errors import LorabakeError
from lorabake._base.stamps import is_there, status
from lorabake._output.lock import Lock
from lorabake._output.swap import JOURNAL, NEW, OLD, flush_folder, swap, undo_unfinished_swap

_PREFIX, _SUFFIX = ".lorabake-", ".partial"
# A run that is dying, or one that is clearing leftovers, holds a lock for a moment.
_TRIES = 10
_SECONDS_BETWEEN_TRIES = 0.01


def is_staging(path: Path) -> bool:
    return path.name.startswith(_PREFIX) and path.name.endswith(_SUFFIX)


def clear_leftovers(target: Path, is_folder: bool, inputs: Collection[Path]) -> None:
    """Puts back what dead runs were replacing, and removes what they wrote, wherever `target` might be built."""
    for own in dict.fromkeys(_work_folder(target, fills) for fills in (False, is_folder)):
        _Staging(own, inputs).clear_for(target)
        with suppress(OSError):
            for work in filter(is_staging, own.parent.iterdir()):
                with suppress(OSError):  # another output's trouble does not stop this one
                    _Staging(work, inputs).clear_if_abandoned()


def _work_folder(target: Path, fills: bool) -> Path:
    home, key = (target, b"") if fills else (target.parent, os.fsencode(target.name))
    return home / f"{_PREFIX}{zlib.crc32(key):08x}{_SUFFIX}"


@contextmanager
def staged(
    target: Path, is_folder: bool, names: Collection[str], inputs: Collection[Path], last_check: Callable[[], None]
) -> Iterator[Path]:
    """Yields the folder to write `names` into: it stands for `target` if that is a folder, otherwise for its parent."""
    # An existing folder is filled, not replaced: it may be a mount point, or someone's current folder.
    fills = is_folder and target.is_dir()
    work = _work_folder(target, fills)
    staging = _Staging(work, inputs)
    try:
        staging.claim(target)
        (work / NEW).mkdir()
        root = work / NEW / target.name if is_folder and not fills else work / NEW
        root.mkdir(exist_ok=True)
        yield root
        for folder, _, _ in os.walk(root):
            flush_folder(Path(folder))
        last_check()
        if not staging.is_ours():
            raise LorabakeError("io_error", f"{work} was removed while {target} was being built in it.")
        swap(work, {(root / name).relative_to(work / NEW).parts[0] for name in names})
        with suppress(OSError):  # the output is in place, and a failure must mean that it is not
            flush_folder(work.parent)
    finally:
        try:
            staging.release()
        except BaseException:  # Ctrl-C, in the clean-up itself
            staging.release()
            raise


def _remove_tree(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:
        if error.errno == errno.EBADF and error.__context__:  # Ctrl-C makes it close a folder twice
            raise error.__context__ from None
        raise


class _Staging:
    def __init__(self, work: Path, inputs: Collection[Path]) -> None:
        self._work, self._inputs = work, inputs
        self._lock = Lock(work / "lock")

    def clear_for(self, target: Path) -> None:
        if not is_there(self._work):
            return
        try:
            self.clear_if_abandoned()
        except OSError as error:
            problem = f"What an earlier run left of {target} cannot be cleared: {error.strerror or error}"
            raise LorabakeError("io_error", f"{problem}. Mend that, or {self._remedy()}.") from error

    def claim(self, target: Path) -> None:
        for _ in range(_TRIES):
            self.clear_for(target)
            with suppress(FileExistsError):
                self._work.mkdir()
                if self._acquire():
                    return
            time.sleep(_SECONDS_BETWEEN_TRIES)
        message = f"Another run is writing {target}. Wait for it; or, if none is, {self._remedy()}."
        raise LorabakeError("output_exists", message)

    def is_ours(self) -> bool:
        return self._lock.is_held()

    def release(self) -> None:
        """What cannot be undone or removed now is left to the next run."""
        with closing(self._lock), suppress(OSError):
            if self.is_ours():
                self._clear()
            else:
                self.clear_if_abandoned()

    def clear_if_abandoned(self) -> None:
        with closing(self._lock):
            if self._is_trusted() and not self._holds_input(self._work) and self._acquire():
                self._clear()

    def _remedy(self) -> str:
        return f"take what you need from {self._work} and remove that folder"

    def _acquire(self) -> bool:
        try:
            return self._lock.acquire()
        except FileNotFoundError:  # another run has just cleared the folder
            return False

    def _clear(self) -> None:
        undo_unfinished_swap(self._work, self._holds_input)
        for folder in (self._work / OLD, self._work / NEW):
            if is_there(folder):
                _remove_tree(folder)
        (self._work / JOURNAL).unlink(missing_ok=True)
        (self._work / ".DS_Store").unlink(missing_ok=True)  # if someone has looked in with the Finder
        with suppress(OSError):  # another run may be moving in
            self._lock.remove()
            self._work.rmdir()

    def _is_trusted(self) -> bool:
        """In a shared folder, another user's journal must not move our files."""
        found = status(self._work)
        if found is None or not stat.S_ISDIR(found.st_mode):
            return False
        return sys.platform == "win32" or found.st_uid in (os.geteuid(), self._work.parent.stat().st_uid)

    def _holds_input(self, path: Path) -> bool:
        real = os.path.realpath(path)
        return any(Path(os.path.realpath(source)).is_relative_to(real) for source in self._inputs)
