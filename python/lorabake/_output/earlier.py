"""Telling an earlier output folder's own files from those that the user has added or edited since.

Nothing is stored for this. A side file's time is set to just a minute before that of the weights, which no edit keeps.
Where the times are lost, as in a copy of the folder, a file is ours only if its bytes can be had again.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lorabake._base.files import pieces
from lorabake._models.shards import MODEL_SUFFIXES, ShardNames
from lorabake._output import provenance
from lorabake._output.staging import Origin

_LEAD_NANOSECONDS = 60 * 10**9  # even, in seconds, as FAT's times are


def mark_side_files(weights: Path, side_files: Iterable[Path]) -> None:
    """Dates files that are written and closed. A file system that refuses leaves them to be told by their bytes."""
    with suppress(OSError):
        marked = weights.stat().st_mtime_ns - _LEAD_NANOSECONDS
        for path in side_files:
            os.utime(path, ns=(marked, marked))


def origins(
    files: Mapping[Path, Path], weights: Collection[str], contents: Mapping[str, Sequence[Path | bytes]]
) -> list[Origin]:
    """Where each of a folder's files is from. `files` gives their locations by their names in it.

    Args:
        weights: The names of the weights files that are to be written.
        contents: By name, the side files that are to be written, and those of the base.
    """
    located = {name.as_posix(): path for name, path in files.items()}
    merged = {name for name, path in located.items() if name not in contents and _is_merged(path)}
    marks = {located[name].stat().st_mtime_ns - _LEAD_NANOSECONDS for name in merged}

    def origin(name: str, path: Path) -> Origin:
        series = ShardNames.parse(name)  # only the first part of a split GGUF has the record
        if name in merged or (name in weights and series and series.suffix == ".gguf" and series.name(1) in merged):
            return "weights"
        is_ours = path.lstat().st_mtime_ns in marks or any(_holds(path, each) for each in contents.get(name, ()))
        return "copy" if is_ours else "user"

    return [origin(name, path) if merged else "user" for name, path in located.items()]


def _is_merged(path: Path) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES and provenance.is_output(path)


def _holds(path: Path, content: Path | bytes) -> bool:
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    if not path.is_file() or path.stat().st_size != size:
        return False
    if isinstance(content, bytes):
        return path.read_bytes() == content
    return all(first == second for first, second in zip(pieces(path), pieces(content), strict=False))
