"""Links in a stranger's folder, through which a private file could be copied into an output that is then shared."""

import os
from pathlib import Path

from lorabake._errors import LorabakeError


def check_inside(path: Path, *homes: Path) -> None:
    """Refuses a path that leads out of all of `homes`, unless to the hub's cache, whose snapshots are all links."""
    target = real_path(path)
    if "blobs" not in target.parts[-3:-1] and not any(target.is_relative_to(real_path(home)) for home in homes):
        raise LorabakeError(
            "invalid_file",
            f"{path} leads through a link to {target}, outside {homes[0]}, and lorabake takes nothing from there "
            "into an output. Remove the link, or put a copy in its place.",
        )


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
