"""What a failed download leaves in place of a file. The core knows the same signs in models and adapters."""

import os
from pathlib import Path

from lorabake._base.errors import LorabakeError

# What browsers and download managers add to a name until the file is whole.
_UNFINISHED_ENDINGS = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".downloadInProgress")
_IMPOSTORS = {
    "version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder",
    "<": "is a web page, not the file itself. Download the raw file again",
    "\0" * 32: "starts with zeros, as an unfinished download does. Download it again",
}


def impostor(start: str) -> str | None:
    """What is wrong with a file that starts so, to follow its name in a message."""
    return next((problem for opening, problem in _IMPOSTORS.items() if start.lstrip().startswith(opening)), None)


def check_finished(path: Path) -> None:
    """aria2 gives a file its full size at once, so only its control file shows that some of the weights are zeros."""
    if os.path.lexists(control := f"{path}.aria2"):
        message = f"{path} is an unfinished download, as {control} shows. Finish it. If it is whole, remove that file."
        raise LorabakeError("truncated", message)


def check_not_begun(path: Path) -> None:
    """For a file that is missing, or a folder that lacks one: raises if a download of it was begun."""
    beside = [f"{path}{ending}" for ending in _UNFINISHED_ENDINGS]
    inside = [str(entry) for ending in _UNFINISHED_ENDINGS for entry in sorted(path.glob(f"*{ending}"))]
    if begun := next(filter(os.path.lexists, [*beside, *inside]), None):
        raise LorabakeError("truncated", f"{begun} is an unfinished download. Finish it, or download the file again.")
