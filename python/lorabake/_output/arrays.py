"""Carrying a plan out in a caller's arrays."""

from collections.abc import Mapping, Sequence

from lorabake import _core
from lorabake._base.reports import Report
from lorabake._merge.in_place import check_writable
from lorabake._merge.plan import Measured, Plan
from lorabake._merge.report import Summary, build_report
from lorabake._models.resident import Resident
from lorabake._models.view import TensorKey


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
        return self._plan.run(tasks, self._plan.options.progress_of("checking"))

    def write(self, *, reports_progress: bool) -> Measured:
        arrays, options = self._resident.arrays, self._plan.options
        tasks = {tensor.key: tensor.task(arrays[tensor.key].sink()) for tensor in self._merged}
        measured = self._plan.run(tasks, options.progress_of("merging") if reports_progress else None)
        copy_into(self._resident, self._scales, options.thread_count)
        return measured

    def report(self, measured: Measured, started: float) -> Report:
        tensors = [(tensor.role, tensor) for tensor in self._merged]
        return build_report(self._plan, measured, summary_of(self._resident), tensors, started)


def summary_of(resident: Resident) -> Summary:
    return Summary(None, resident.title, resident.size, resident.size)


def copy_into(resident: Resident, contents: Mapping[TensorKey, _core.Tensor], threads: int) -> None:
    """Copies each tensor into the array of its key, on all threads, as the core does for a model without adapters."""
    by_role: dict[str, list[_core.Tensor]] = {}
    for (role, _), tensor in contents.items():
        by_role.setdefault(role, []).append(tensor)
    tasks = [_core.Task(*key, sink=resident.arrays[key].sink()) for key in contents]
    _core.LoraModel(by_role, None).run(tasks, threads=threads)
