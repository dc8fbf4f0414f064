"""What Python adds to the core's record of what was merged into a file: its own options, and faster hashes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.files import pieces
from lorabake._base.remedies import Message
from lorabake._merge.bind import Bound, BoundAdapter
from lorabake._merge.options import Options
from lorabake._models.files import read_shard
from lorabake._models.view import ModelView

KEY = _core.PROVENANCE_KEY

_NO_HASH = "0" * 64


def recorded(view: ModelView) -> list[dict[str, Any]]:
    """The adapters that a model says it holds, oldest first. A damaged record counts as none."""
    return _core.recorded_adapters({KEY: view.metadata.get(KEY)}, view.label)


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
        fields = [{**self._fields(one, view), **more.get(one.opened.path, {})} for one in self._bound.adapters]
        rounding, hashes = self._options.rounding, self._hashes
        return self._bound.core.provenance(view.role, rounding, lambda path: hashes.get(path, _NO_HASH), fields)

    def repeats(self, view: ModelView) -> list[Message]:
        """A warning for each adapter that the model already holds."""
        return self._bound.core.repeat_warnings(view.role, self._hash)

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

    def _fields(self, adapter: BoundAdapter, view: ModelView) -> dict[str, Any]:
        mix = self._options.types.mix_of(view)
        fields = {"rules": adapter.request.rules, "mix": mix and mix.name, "calibration": self._calibration}
        return {key: value for key, value in fields.items() if value}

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
