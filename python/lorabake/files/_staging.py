"""Safe writing. Output is built in a hidden folder beside its target, flushed, and renamed into place when whole.

.lorabake-HASH.partial/lock   held while its run lives, so that a later run can tell a leftover from a rival
                      /new/   the output
                      /old/   what the output replaces, for the moment of the swap
"""

import errno
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lorabake._errors import LorabakeError

_PATTERN = ".lorabake-*.partial"


def is_staging(path: Path) -> bool:
    return path.match(_PATTERN)


@contextmanager
def staged(target: Path, *, is_folder: bool, size: int, overwrite: bool) -> Iterator[Path]:
    """Yields the folder to write into: it stands for `target` if that is a folder, otherwise for its parent."""
    # An existing folder is filled, not replaced: it may be a mount point, or someone's current folder.
    fills = is_folder and target.is_dir()
    home = target if fills else target.parent
    name = b"" if fills else os.fsencode(target.name)
    work = home / _PATTERN.replace("*", f"{zlib.crc32(name):08x}")
    _clear_leftovers(home)
    with _claimed(work, target):
        _check_space(home, size)
        root = work / "new" / target.name if is_folder and not fills else work / "new"
        root.mkdir(parents=True)
        yield root
        for folder in (root, *filter(Path.is_dir, root.rglob("*"))):
            _flush_folder(folder)
        # A folder that was not there at the start has not been checked.
        _commit(work, home, overwrite and (fills or not is_folder))
    _flush_folder(home)


@contextmanager
def _claimed(work: Path, target: Path) -> Iterator[None]:
    with suppress(OSError):
        work.rmdir()  # empty, if a run was killed before it took the lock
    try:
        work.mkdir()
    except FileExistsError:
        remedy = f"Wait for it; or, if none is running, take what you need from {work} and remove that folder"
        raise LorabakeError("output_exists", f"Another run is writing {target}. {remedy}.") from None
    try:
        with (work / "unlocked").open("wb") as lock:
            if sys.platform != "win32":
                # Others look for the lock under its final name only, so they never find it free while we live.
                _try_lock(lock.fileno())
                (work / "unlocked").rename(work / "lock")
            yield
    finally:
        if not _is_mid_swap(work):
            shutil.rmtree(work, ignore_errors=True)


def _is_mid_swap(work: Path) -> bool:
    """Then it holds the only copy of an earlier output, and must stay."""
    return any(work.glob("old/*")) and any(work.glob("new/*"))


def _clear_leftovers(home: Path) -> None:
    """Removes what killed runs left."""
    for work in home.glob(_PATTERN):
        with suppress(OSError):
            if _is_mid_swap(work):
                continue
            if sys.platform == "win32":
                (work / "unlocked").unlink()  # fails while its run holds it open
                shutil.rmtree(work)
                continue
            with (work / "lock").open("r+b") as lock:
                if _try_lock(lock.fileno()):
                    shutil.rmtree(work)


def _try_lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _check_space(home: Path, size: int) -> None:
    usage = shutil.disk_usage(home)
    if usage.total and usage.free < size:  # some network file systems report no size at all
        sizes = f"The output needs {size / 1e6:,.1f} MB, and {home.absolute()} has {usage.free / 1e6:,.1f} MB free"
        raise LorabakeError("io_error", f"{sizes}. Make room, or choose an output on another disk.")


def _commit(work: Path, home: Path, overwrite: bool) -> None:
    new = sorted((work / "new").iterdir())
    old = [home / entry.name for entry in new if os.path.lexists(home / entry.name)]
    if not overwrite and any(not entry.is_dir() or any(map(Path.is_file, entry.rglob("*"))) for entry in old):
        raise LorabakeError("output_exists", f"{old[0]} appeared during the merge, and was left as it is.")
    if len(new) == 1 and (new[0].is_file() or not old):
        new[0].replace(home / new[0].name)  # atomic
        return
    (work / "old").mkdir()
    _move_all([(entry, work / "old" / entry.name) for entry in old] + [(entry, home / entry.name) for entry in new])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        raise


def _flush_folder(folder: Path) -> None:
    """Makes the names in it durable, where the system has a way."""
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
