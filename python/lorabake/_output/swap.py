"""Moving a finished output from its staging folder into place, so that the move can be undone after any interruption.

One file or one new folder takes a single rename. Anything else takes several:

1. `journal` lists the entries of `new/`, with the sizes and times by which they are known once they have left it.
2. `old/` is made, and whatever has those names moves into it.
3. The entries of `new/` move into place. The last of these renames is the commit.

So a swap is unfinished exactly while `old/` exists and an entry is still in `new/`, and files of two outputs never lie
side by side. The largest entry leaves first and comes last, so what lies there meanwhile cannot pass for a model.
"""

import errno
import json
import os
import stat
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from lorabake._base.stamps import is_there, status

NEW, OLD, JOURNAL = "new", "old", "journal"


def swap(work: Path, entries_of_new: Collection[str]) -> None:
    """The names are given, since a system may put files of its own beside them."""
    home, new, old = work.parent, work / NEW, work / OLD
    names = sorted(entries_of_new)
    if len(names) == 1 and ((new / names[0]).is_file() or not is_there(home / names[0])):
        (new / names[0]).replace(home / names[0])
        return
    entries = {name: _files_of(new / name) for name in names}
    names.sort(key=lambda name: sum(size for size, _ in entries[name].values()), reverse=True)
    with (work / JOURNAL).open("xb") as journal:
        journal.write(json.dumps({name: entries[name] for name in names}).encode())
        journal.flush()
        os.fsync(journal.fileno())
    old.mkdir()
    flush_folder(work)
    for name in names:
        if is_there(home / name):
            (home / name).rename(old / name)
    for name in reversed(names):
        (new / name).rename(home / name)


def undo_unfinished_swap(work: Path, is_needed: Callable[[Path], bool]) -> None:
    """Raises OSError, and moves nothing, if that would cost a file that `is_needed` or that is not the swap's own."""
    home, new, old = work.parent, work / NEW, work / OLD
    entries = _read_journal(work / JOURNAL) if is_there(old) else {}
    waiting, earlier = _names_in(new) & entries.keys(), _names_in(old)
    if not waiting:
        return
    taken = [name for name in entries if is_there(home / name)]
    placed = [name for name in taken if name not in waiting and _files_of(home / name) == entries[name]]
    for name in taken:
        if is_needed(home / name) if name in placed else name in earlier:
            raise OSError(errno.EEXIST, f"{home / name} is in the way of what was there before")
    for name in placed:
        (home / name).rename(new / name)
    for name in reversed(entries):
        if name in earlier:
            (old / name).rename(home / name)
    with suppress(OSError):  # a full disk may refuse this until `new/` is gone
        flush_folder(home)


def flush_folder(folder: Path) -> None:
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


def _read_journal(path: Path) -> dict[str, object]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict) or any(name in ("", "..") or Path(name).name != name for name in entries):
        raise OSError(errno.EINVAL, "its journal is damaged")
    return entries


def _names_in(folder: Path) -> set[str]:
    """None, unless it is a real folder: a link would lead the swap to files that are not its own."""
    found = status(folder)
    return {entry.name for entry in folder.iterdir()} if found and stat.S_ISDIR(found.st_mode) else set()


def _files_of(entry: Path) -> dict[str, list[int]]:
    """The size and time of the file, or of each one below the folder. Unlike inodes, these outlast a remount."""
    found = entry.lstat()
    if not stat.S_ISDIR(found.st_mode):
        return {entry.name: [found.st_size, found.st_mtime_ns]}
    return {f"{entry.name}/{name}": facts for inner in entry.iterdir() for name, facts in _files_of(inner).items()}
