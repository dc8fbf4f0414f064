"""`Switcher`: the handle on which an app sets the adapters that its resident weights hold."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.errors import LorabakeError, errors_worded_for
from lorabake._base.files import PathLike
from lorabake._base.reports import ProgressCallback, Report
from lorabake._merge.bases import open_arrays, open_bases
from lorabake._merge.bind import BindCache, BoundAdapter, NameMap
from lorabake._merge.imatrix import ImportanceMatrix, read_imatrix
from lorabake._merge.in_place import bind_arrays, plans_in_place
from lorabake._merge.options import Options, Rounding
from lorabake._merge.plan import Plan
from lorabake._merge.report import empty_report
from lorabake._models.files import Models
from lorabake._models.resident import Resident, Weights
from lorabake._output.arrays import ArrayOutput, summary_of
from lorabake._output.base_weights import BaseWeights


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
        with errors_worded_for("arrays"):
            options = Options(
                front_end="arrays",
                imatrix=imatrix,
                rounding=rounding,
                backend=backend,
                threads=threads,
                name_map=name_map,
                skip_unmatched=skip_unmatched,
            )
            matrix = read_imatrix(imatrix)
            stored = {} if base is None else open_bases(base)
            resident = open_arrays(weights, metadata, config, stored)
            bases = BaseWeights(resident, stored, options.thread_count)
        self._state: _State | None = _State(resident, bases, options, matrix)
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
            if self._state and self._state.bases.has_changes:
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
            with errors_worded_for("arrays"):
                yield
        finally:
            self._lock.release()


class _State:
    """All that an open handle holds."""

    def __init__(
        self, resident: Resident, bases: BaseWeights, options: Options, matrix: ImportanceMatrix | None
    ) -> None:
        self._resident, self.bases, self._options, self._matrix = resident, bases, options, matrix
        self._cache = BindCache()
        self.current: Sequence[BoundAdapter] = ()
        self._report: Report | None = None

    def switch(self, requests: Sequence[Adapter], progress: ProgressCallback | None) -> Report:
        started = time.perf_counter()
        self._resident.check_unmoved()
        self._resident.follow_current_streams()
        self.bases.check_files()
        if not requests:
            self.current = ()
            self.bases.change_only([])
            return empty_report(self._options, summary_of(self._resident), started)
        bound = bind_arrays(self._resident, requests, self._options, self._cache)
        if self._report and self._holds(bound.adapters):
            return replace(self._report, seconds=time.perf_counter() - started)
        options = replace(self._options, progress=progress)
        arrays = ArrayOutput(self._resident, Plan(plans_in_place(self._resident, bound), bound, options, self._matrix))
        self.bases.keep(arrays.written)
        try:
            self.current = ()
            self.bases.change_only(arrays.written)
            self._report = arrays.report(arrays.write(reports_progress=True), started)
            self.current = bound.adapters
        except BaseException:
            self.bases.change_only([])
            raise
        return self._report

    def _holds(self, adapters: Sequence[BoundAdapter]) -> bool:
        """Whether the weights hold just these. An adapter whose file has changed is another object."""
        held = [(adapter.request, id(adapter.opened)) for adapter in self.current]
        return held == [(adapter.request, id(adapter.opened)) for adapter in adapters]
