"""Folders of links to chosen files of the client's cache.

The client keeps a commit's files in `models--ORG--NAME/snapshots/COMMIT`, with all that any program has fetched. Each
choice from them gets `models--ORG--NAME/lorabake/DIGEST`, which takes no space and is deleted with the repository.
"""

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

_CHOICES = "lorabake"


def folder_of(snapshot: Path, names: Sequence[str]) -> Path:
    """A folder that holds these files of the snapshot, and no others."""
    digest = hashlib.sha256("\0".join([snapshot.name, *names]).encode()).hexdigest()[:16]
    repository = snapshot.parents[1]
    with contextlib.suppress(OSError):  # the cache may be read-only, or on a disk that has no links
        return _linked(snapshot, names, repository / _CHOICES / digest)
    if sum(path.is_file() for path in snapshot.rglob("*")) == len(names):
        return snapshot
    temporary = tempfile.mkdtemp(prefix="lorabake-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return _linked(snapshot, names, Path(temporary, repository.name, _CHOICES, digest))


def _linked(snapshot: Path, names: Sequence[str], folder: Path) -> Path:
    for name in names:
        file, link = snapshot / name, folder / name
        if os.path.lexists(link):
            continue
        link.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # another process is making the same folder
            if file.is_symlink():
                link.symlink_to(os.path.relpath(file, link.parent.resolve()))
            else:  # where the client cannot make symbolic links, as on Windows by default
                link.hardlink_to(file)
    return folder
