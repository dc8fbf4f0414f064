"""Carrying a plan out in a caller's arrays, or in copies of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from lorabake import _core
from lorabake._base.adapter import Adapter
from lorabake._base.reports import Report
from lorabake._merge.bases import open_arrays
from lorabake._merge.imatrix import read_imatrix
from lorabake._merge.in_place import bind_arrays, check_writable, plans_in_place
from lorabake._merge.options import Options
from lorabake._merge.plan import Measured, Plan
from lorabake._merge.report import Summary, build_report
from lorabake._models.arrays import Array, describe, empty_like
from lorabake._models.resident import Resident, Weights
from lorabake._models.view import MAIN_ROLE, TensorKey


class ArrayOutput:
    """One merge into arrays. Making one raises its refusals; only `write` changes a weight."""

    def __init__(self, resident: Resident, plan: Plan) -> None:
        self._resident, self._plan = resident, plan
        self._merged = list(plan.tensors())
        self._scales: dict[TensorKey, _core.Tensor] = {}
        for scale in plan.raise_scales():
            check_writable(resident, scale.key)
            source = _core.Source.memory(scale.content or b"")
            self._scales[scale.key] = _core.Tensor(scale.name, scale.type, scale.shape, source)

    @property
    def written(self) -> Sequence[TensorKey]:
        return [*(tensor.key for tensor in self._merged), *self._scales]

    def dry_run(self) -> Measured:
        """Computes all that `write` would, and so meets every NaN and every overflow."""
        tasks = {tensor.key: tensor.task() for tensor in self._merged}
        measured = self._plan.run(tasks, self._plan.options.progress_of("checking"))
        self._resident.check_unmoved()
        return measured

    def write(self, *, reports_progress: bool) -> Measured:
        return self._write(self._resident.arrays, reports_progress)

    def write_copies(self) -> tuple[dict[str, Any], Measured]:
        """The weights as they were given, with a new array under each name of each that is written."""
        resident = self._resident
        copies = {(role, name): empty_like(resident.given[role][name]) for role, name in self.written}
        measured = self._write({key: describe(key[1], copy) for key, copy in copies.items()}, reports_progress=True)
        merged = {role: dict(values) for role, values in resident.given.items()}
        for key, copy in copies.items():
            for role, name in resident.overlaps.aliases(key):
                merged[role][name] = copy
        return merged if resident.is_by_role else merged[MAIN_ROLE], measured

    def _write(self, arrays: Mapping[TensorKey, Array], reports_progress: bool) -> Measured:
        options = self._plan.options
        tasks = {tensor.key: tensor.task(arrays[tensor.key].sink()) for tensor in self._merged}
        measured = self._plan.run(tasks, options.progress_of("merging") if reports_progress else None)
        copy_into(arrays, self._scales, options.thread_count)
        return measured

    def report(self, measured: Measured, started: float) -> Report:
        tensors = [(tensor.role, tensor) for tensor in self._merged]
        return build_report(self._plan, measured, summary_of(self._resident), tensors, started)


def plan_arrays(
    weights: Weights, adapters: Sequence[Adapter], metadata: Any, config: Any, options: Options, *, is_copied: bool
) -> ArrayOutput:
    """Opens, binds and plans for a single merge."""
    matrix = read_imatrix(options.imatrix)
    resident = open_arrays(weights, metadata, config, {})
    resident.is_copied = is_copied
    bound = bind_arrays(resident, adapters, options)
    return ArrayOutput(resident, Plan(plans_in_place(resident, bound), bound, options, matrix))


def summary_of(resident: Resident) -> Summary:
    return Summary(None, resident.title, resident.size, resident.size)


def copy_into(arrays: Mapping[TensorKey, Array], contents: Mapping[TensorKey, _core.Tensor], threads: int) -> None:
    """Copies each tensor into the array of its key, on all threads, as the core does for a model without adapters."""
    by_role: dict[str, list[_core.Tensor]] = {}
    for (role, _), tensor in contents.items():
        by_role.setdefault(role, []).append(tensor)
    tasks = [_core.Task(*key, sink=arrays[key].sink()) for key in contents]
    _core.LoraModel(by_role, None).run(tasks, threads=threads)
