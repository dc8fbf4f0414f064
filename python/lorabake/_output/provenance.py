"""The record of what was merged into a file: one string of JSON under one metadata key.

A string, because stable-diffusion.cpp's reader for files with 5-D tensors fails on arrays. No paths and no times, so
that the same inputs give the same bytes anywhere.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorabake import _core
from lorabake._adapters import OpenedAdapter
from lorabake._base.errors import LorabakeError
from lorabake._base.files import pieces
from lorabake._base.json_files import parse_json
from lorabake._merge.bind import Bound, BoundAdapter
from lorabake._merge.options import Options
from lorabake._models.files import read_shard
from lorabake._models.view import ModelView

KEY = "lorabake.merged"
FORMAT_VERSION = 1

_NO_HASH = "0" * 64


def recorded(view: ModelView) -> list[dict[str, Any]]:
    """The adapters that a model says it holds, oldest first. A damaged record counts as none."""
    try:
        record = parse_json(str(view.metadata.get(KEY, "{}")), KEY)
    except LorabakeError:
        return []
    version, entries = record.get("version"), record.get("adapters")
    if isinstance(version, int) and version > FORMAT_VERSION:  # a merge would overwrite what it cannot continue
        problem = f"{view.label} was merged by a later lorabake, which records its adapters in version {version}"
        raise LorabakeError("unsupported", f"{problem} of {KEY}. Upgrade lorabake.")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def is_output(path: Path) -> bool:
    """Whether this is a model's file with a record of a merge."""
    try:
        return path.is_file() and KEY in read_shard(path).header.metadata
    except LorabakeError:
        return False


def is_calibrated(view: ModelView) -> bool:
    """Whether the model's last merge was calibrated. A record that this version cannot read counts as no."""
    try:
        return any("calibration" in entry for entry in recorded(view)[-1:])
    except LorabakeError:
        return False


class Provenance:
    """The records of one merge. Until the adapters are hashed, zeros stand in, so that the length is final."""

    def __init__(self, bound: Bound, options: Options, calibration: Mapping[str, Any] | None) -> None:
        self._bound, self._options, self._calibration = bound, options, calibration
        self._hashes: dict[Path, str] = {}
        self._is_cancelled = False

    def text(self, view: ModelView, more: Mapping[Path, Mapping[str, Any]]) -> str:
        """The model's earlier record, continued with the adapters that change it. `more` adds fields, by path."""
        own = ({**self._entry(one, view), **more.get(one.opened.path, {})} for one in self._adapters_for(view))
        entries = [*recorded(view), *own]
        return json.dumps({"version": FORMAT_VERSION, "adapters": entries}, separators=(",", ":"))

    def repeats(self, view: ModelView) -> list[str]:
        """A warning for each adapter that the model already holds."""
        held: dict[str, list[dict[str, Any]]] = {}
        for earlier in recorded(view):
            held.setdefault(str(earlier.get("sha256")), []).append(earlier)
        return [
            f"{view.label} already holds {opened.name}, at strength {earlier['strength']}. This merge adds it again."
            for request, opened in ((each.request, each.opened) for each in self._adapters_for(view))
            if held and request.strength
            for earlier in held.get(self._hash(opened.files[0]) if opened.files else _hash_of_tensors(opened), ())
            if earlier.get("strength")
        ]

    @contextmanager
    def hashing(self) -> Iterator[None]:
        """Hashes the adapters on a thread during the block, since a large one takes a second."""
        with ThreadPoolExecutor(1) as pool:
            try:
                try:
                    finish: Callable[[], None] = pool.submit(self._hash_all).result
                except RuntimeError:  # under a limit on memory or processes, no thread starts
                    finish = self._hash_all
                yield
                finish()
            except BaseException:
                self._is_cancelled = True
                raise

    def _adapters_for(self, view: ModelView) -> Iterator[BoundAdapter]:
        for adapter, keys in zip(self._bound.adapters, self._bound.touched_by, strict=True):
            roles = {role for role, _ in keys}
            if view.role in roles or not roles:
                yield adapter

    def _entry(self, adapter: BoundAdapter, view: ModelView) -> dict[str, Any]:
        request, opened, mix = adapter.request, adapter.opened, self._options.types.mix_of(view)
        hashes = [self._hashes.get(path, _NO_HASH) for path in opened.files] or [_hash_of_tensors(opened)]
        sides = {file.path.name: self._hashes.get(file.path, _NO_HASH) for file in opened.side_files}
        return {
            "name": opened.name,
            **dict(zip(("sha256", "config_sha256"), hashes, strict=False)),
            **({"side_files_sha256": sides} if sides else {}),
            "strength": request.strength,
            **({"rules": request.rules} if request.rules else {}),
            "rounding": self._options.rounding,
            **({"mix": mix.name} if mix else {}),
            **({"calibration": self._calibration} if self._calibration else {}),
            "lorabake": _core.__version__,
        }

    def _hash_all(self) -> None:
        for adapter in self._bound.adapters:
            for path in adapter.opened.files:
                self._hash(path)

    def _hash(self, path: Path) -> str:
        if path not in self._hashes:
            digest = hashlib.sha256()
            for piece in pieces(path):
                if self._is_cancelled:
                    raise LorabakeError("cancelled", "The merge was cancelled.")
                digest.update(piece)
            self._hashes[path] = digest.hexdigest()
        return self._hashes[path]


def _hash_of_tensors(adapter: OpenedAdapter) -> str:
    """For an adapter that has no file: of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256()
    for tensor in adapter.tensors:
        digest.update(json.dumps([tensor.name, tensor.type, tensor.shape]).encode())
        digest.update(tensor.read())
    return digest.hexdigest()
