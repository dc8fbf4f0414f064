"""`Switcher`: the handle on which an app sets the adapters that its resident weights hold."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.reports import Report
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import BindCache, BoundAdapter, NameMap
from lorabake._merge.plan import Rounding
from lorabake._merge.report import ProgressCallback
from lorabake._models.files import Models
from lorabake._models.resident import Resident, Weights, open_resident
from lorabake._output.arrays import MemoryMerge, Settings, bind_resident, empty_report
from lorabake._output.base_weights import Pristine


class Switcher:
    """Switches the adapters in weights that stay in memory. Each result is computed from the base, so nothing drifts.

    Until it is closed, nothing else may change or move the arrays. The arguments are `apply_in_place`'s, and:

    Args:
        base: The file or folder that the weights were loaded from, or a dict from role to these. The base is then
            read from there, and it supplies `metadata` and `config`. Otherwise each touched tensor is copied once.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        base: Models | None = None,
        metadata: Mapping[str, Any] | None = None,
        config: Any = None,
        imatrix: PathLike | None = None,
        rounding: Rounding = "auto",
        backend: str = "auto",
        threads: int | None = None,
        name_map: NameMap = None,
        skip_unmatched: bool = False,
    ) -> None:
        settings = Settings.parse(rounding, imatrix, backend, threads, name_map, skip_unmatched)
        stored = {} if base is None else open_bases(base, ())
        resident = open_resident(weights, metadata, config, stored)
        self._state: _State | None = _State(resident, Pristine(resident, stored, settings.threads), settings)
        self._lock = threading.Lock()

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """Those that the weights hold now, each with its whole strength."""
        return tuple(adapter.request for adapter in self._state.current) if self._state else ()

    def set(self, adapters: Adapters, *, strength: float = 1.0, progress: ProgressCallback | None = None) -> Report:
        """Makes the weights the base plus exactly these adapters. An empty list restores the base, bit for bit.

        A refusal leaves the weights as they were. An error or a cancellation while they are being written restores
        the base. Either way, `adapters` says what they hold.
        """
        requests = adapter_list(adapters, strength)
        with self._alone():
            if self._state is None:
                raise LorabakeError("invalid_argument", "This Switcher is closed. Make a new one.")
            return self._state.switch(requests, progress)

    def close(self) -> None:
        """Restores the base, and frees the copies and the files. Leaving a `with` block does this."""
        with self._alone():
            if self._state and self._state.pristine.has_changes:
                self._state.switch([], None)
            self._state = None

    def __enter__(self) -> "Switcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise LorabakeError("invalid_argument", "This Switcher is in the middle of a switch. Wait for its end.")
        try:
            yield
        finally:
            self._lock.release()


class _State:
    """All that an open handle holds."""

    def __init__(self, resident: Resident, pristine: Pristine, settings: Settings) -> None:
        self._resident, self.pristine, self._settings = resident, pristine, settings
        self._cache = BindCache()
        self.current: Sequence[BoundAdapter] = ()
        self._report: Report | None = None

    def switch(self, requests: Sequence[Adapter], progress: ProgressCallback | None) -> Report:
        started = time.perf_counter()
        self._resident.check_unmoved()
        self._resident.follow_current_streams()
        self.pristine.check_files()
        if not requests:
            self.current = ()
            self.pristine.change_only([])
            return empty_report(self._resident, self._settings, started)
        bound = bind_resident(self._resident, requests, self._settings, self._cache)
        if self._report and self._holds(bound.adapters):
            return replace(self._report, seconds=time.perf_counter() - started)
        merge = MemoryMerge(self._resident, bound, self._settings, progress)
        self.pristine.keep(merge.written)
        try:
            self.current = ()
            self.pristine.change_only(merge.written)
            self._report = merge.report(merge.write(progress), started)
            self.current = bound.adapters
        except BaseException:
            self.pristine.change_only([])
            raise
        return self._report

    def _holds(self, adapters: Sequence[BoundAdapter]) -> bool:
        """An adapter whose file has changed is another object."""
        held = [(adapter.request, id(adapter.opened)) for adapter in self.current]
        return held == [(adapter.request, id(adapter.opened)) for adapter in adapters]
