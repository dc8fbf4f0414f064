"""The record of what was merged into a file: one string of JSON under one metadata key.

A string, because stable-diffusion.cpp's reader for files with 5-D tensors fails on arrays. No paths and no times, so
that the same inputs give the same bytes anywhere.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lorabake import _core, files
from lorabake._binding import Bound, BoundAdapter
from lorabake._config import parse_json
from lorabake._errors import LorabakeError
from lorabake._model import ModelView

KEY = "lorabake.merged"
FORMAT_VERSION = 1


class Record(NamedTuple):
    text: str
    warnings: list[str]


def recorded(metadata: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The adapters that a file says it holds, oldest first. A record that cannot be read counts as none."""
    try:
        entries = parse_json(str(metadata.get(KEY, "{}")), KEY).get("adapters")
    except LorabakeError:
        return []
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def record_merge(views: Sequence[ModelView], bound: Bound, rounding: str, dry_run: bool) -> list[Record]:
    """For each model, its earlier record continued with the adapters that change it."""
    histories = [recorded(view.metadata) for view in views]
    entries = [_describe(adapter, rounding, not dry_run or any(histories)) for adapter in bound.adapters]
    roles = [{t.role for t in bound.touched.values() if index in t.adapters} for index in range(len(entries))]
    records = []
    for view, history in zip(views, histories, strict=True):
        own = [entry for entry, changed in zip(entries, roles, strict=True) if view.role in changed or not changed]
        warnings = [
            f"{view.label} already holds {entry['name']}, at strength {earlier['strength']}. This merge adds it again."
            for entry in own
            for earlier in history
            if earlier.get("sha256") == entry["sha256"] and earlier.get("strength") and entry["strength"]
        ]
        text = json.dumps({"version": FORMAT_VERSION, "adapters": history + own}, separators=(",", ":"))
        records.append(Record(text, warnings))
    return records


def is_output(path: Path) -> bool:
    try:
        return path.is_file() and KEY in files.read_part(path).header.metadata
    except LorabakeError:
        return False


def _describe(adapter: BoundAdapter, rounding: str, with_hashes: bool) -> dict[str, Any]:
    """Without hashes it has the same length, which is all that a dry run needs."""
    request, opened, _ = adapter
    hashes = [_sha256(path) if with_hashes else "0" * 64 for path in opened.files[:2]]
    return {
        "name": opened.name,
        **dict(zip(("sha256", "config_sha256"), hashes, strict=False)),
        "strength": request.strength,
        **({"rules": request.rules} if request.rules else {}),
        "rounding": rounding,
        "lorabake": _core.__version__,
    }


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for piece in files.pieces(path):
        digest.update(piece)
    return digest.hexdigest()
