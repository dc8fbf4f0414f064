"""`Switcher`: the handle on which an app sets the adapters that its resident weights hold."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lorabake import _core
from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.errors import LorabakeError, errors_worded_for, unworded
from lorabake._base.files import PathLike
from lorabake._base.open_inputs import closing_inputs
from lorabake._base.progress_bar import as_callback
from lorabake._base.remedies import Message, prefixed
from lorabake._base.reports import ProgressCallback, Report
from lorabake._merge.bases import open_arrays, open_bases
from lorabake._merge.bind import BindCache, BoundAdapter
from lorabake._merge.imatrix import read_imatrix
from lorabake._merge.in_place import bind_arrays, plans_in_place
from lorabake._merge.layouts import NameMap
from lorabake._merge.options import Options, Rounding
from lorabake._merge.plan import Plan
from lorabake._merge.report import empty_report
from lorabake._models.files import Models
from lorabake._models.resident import Resident, Weights
from lorabake._output.arrays import ArrayOutput, summary_of
from lorabake._output.base_weights import BaseWeights

_Result = TypeVar("_Result")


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
        self._base_files, self._adapter_files = _core.SourceGroup(), _core.SourceGroup()
        with errors_worded_for("arrays"), closing_inputs(self._base_files, only_on_error=True):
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
        # The call that is at work. Unlike a lock, it shows whose it is, wherever a signal has cut that call short.
        self._turn: dict[str, object] = {}

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """Those that the weights hold now, each with its whole strength. Raises if the base could not be restored."""
        state = self._state
        if state and state.damage:
            raise LorabakeError("invalid_file", state.damage)
        return tuple(adapter.request for adapter in state.current) if state else ()

    def set(
        self, adapters: Adapters, *, strength: float = 1.0, progress: ProgressCallback | bool | None = None
    ) -> Report:
        """Makes the weights the base plus exactly these adapters. An empty list restores the base, bit for bit.

        A refusal leaves the weights as they were. An error or a cancellation while they are being written restores
        the base. A signal may also come just after the switch. In every case, `adapters` says what they hold.
        """
        requests, callback = adapter_list(adapters, strength), as_callback(progress)

        def switch() -> Report:
            if self._state is None:
                raise LorabakeError("invalid_argument", "This Switcher is closed. Make a new one.")
            with closing_inputs(self._adapter_files):
                return self._state.switch(requests, callback)

        return self._alone(switch)

    def close(self) -> None:
        """Restores the base, and frees the copies and the files. Leaving a `with` block does this."""

        def restore() -> None:
            if self._state and self._state.bases.has_changes:
                self._state.switch([], None)
            self._state = None
            self._base_files.close()

        self._alone(restore)

    def __enter__(self) -> "Switcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _alone(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` if no other call is at work. However it ends, the weights are settled, which no signal stops."""

        def enter() -> _Result:
            if self._turn.setdefault("of", work) is not work:
                raise LorabakeError("invalid_argument", "This Switcher is in the middle of a switch. Wait for its end.")
            return work()

        def leave() -> None:
            if self._turn.get("of") is work:
                try:
                    if self._state:
                        self._state.settle()
                finally:
                    self._turn.clear()

        with errors_worded_for("arrays"):
            return _core.call_finally(enter, leave)


class _State:
    """All that an open handle holds."""

    def __init__(
        self, resident: Resident, bases: BaseWeights, options: Options, matrix: _core.ImportanceMatrix | None
    ) -> None:
        self._resident, self.bases, self._options, self._matrix = resident, bases, options, matrix
        self._cache = BindCache()
        self.current: Sequence[BoundAdapter] = ()
        self.damage: Message | None = None  # why the weights hold neither the base nor any set of adapters
        self._report: Report | None = None

    def switch(self, requests: Sequence[Adapter], progress: ProgressCallback | None) -> Report:
        """May be cut short anywhere. `current` is empty while weights are being written, and `settle` must follow."""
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
        self.current = ()
        self.bases.change_only(arrays.written)
        self._report = arrays.report(arrays.write(reports_progress=True), started)
        self.current = bound.adapters
        return self._report

    def settle(self) -> None:
        """Restores the base, if a switch has ended while it was writing."""
        if not self.current and self.bases.has_changes:
            preface = "The weights are partly switched, and the base could not be restored. The cause: "
            self.damage = f"{preface}there is not enough memory."
            try:
                self.bases.check_files()
                self.bases.change_only([])
            except LorabakeError as error:
                self.damage = prefixed(preface, unworded(error))
                raise LorabakeError(error.code, self.damage) from None
        self.damage = None

    def _holds(self, adapters: Sequence[BoundAdapter]) -> bool:
        """Whether the weights hold just these. A dict, or an adapter whose file has changed, is another object."""
        held = [(id(adapter.opened), adapter.request) for adapter in self.current]
        return held == [(id(adapter.opened), adapter.request) for adapter in adapters]
