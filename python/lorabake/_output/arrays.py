"""One merge into a caller's arrays: the plan that files have, less all that would change a type or a size."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from lorabake import _core
from lorabake._base.adapter import Adapter
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.reports import Report, TensorReport
from lorabake._merge import fp8, imatrix, scales
from lorabake._merge.bases import backend_name, check_choice, thread_count
from lorabake._merge.bind import BindCache, Bound, NameMap, bind
from lorabake._merge.bind_cache import read_importance
from lorabake._merge.coarse_types import check_coarse_types
from lorabake._merge.in_place import Key
from lorabake._merge.plan import Rounding
from lorabake._merge.report import ProgressCallback, adapter_reports, loss_warnings, stage_callback
from lorabake._merge.tensor_types import TypeRequest
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.files import OpenedModel
from lorabake._models.resident import Resident
from lorabake._models.view import ModelView
from lorabake._output.destination import Place

_OWN_TYPES = TypeRequest(None, None, ())
_INTO_A_FILE = "Arrays in memory cannot be resized or added. Merge into a file with apply_lora, and load that"
_NO_METADATA = "These weights have llama.cpp's names: to reach them by Hugging Face's, give the GGUF's `metadata`."


@dataclass(frozen=True)
class Settings:
    rounding: Rounding
    imatrix: imatrix.ImportanceMatrix | None
    backend: str
    threads: int
    name_map: NameMap
    skip_unmatched: bool

    @classmethod
    def parse(
        cls,
        rounding: Rounding,
        imatrix: PathLike | None,
        backend: str,
        threads: int | None,
        name_map: NameMap,
        skip_unmatched: bool,
    ) -> "Settings":
        check_choice(rounding, get_args(Rounding), "rounding")
        matrix = read_importance(imatrix)
        return cls(rounding, matrix, backend_name(backend), thread_count(threads), name_map, skip_unmatched)


def bind_resident(
    resident: Resident, adapters: Sequence[Adapter], settings: Settings, cache: BindCache | None = None
) -> Bound:
    try:
        with os_errors("read the adapters"):
            return bind(resident.views, adapters, settings.name_map, settings.skip_unmatched, cache=cache)
    except LorabakeError as error:
        is_blind = any(view.format != "gguf" and view.kind == "llama.cpp" for view in resident.views)
        if is_blind and error.code in ("wrong_model", "unmatched_keys"):
            raise LorabakeError(error.code, f"{error.message} {_NO_METADATA}") from None
        raise


class MemoryMerge:
    """Making one plans it and raises its refusals. Only `write` changes anything."""

    def __init__(self, resident: Resident, bound: Bound, settings: Settings, progress: ProgressCallback | None) -> None:
        self._resident, self._bound, self._settings, self._progress = resident, bound, settings, progress
        self._plans = {view.role: _empty_plan(view) for view in resident.views}
        self._backend = _core.choose_backend(settings.backend, bound.model, settings.threads)
        self._check_fits_in_place()
        self._merged = {key: self._add(key, is_touched=True) for key in resident.sharing.written_once(bound)}
        scaled = [entry for plan in self._plans.values() for entry in self._attach_scales(plan)]
        imatrix.attach_importance(list(self._plans.values()), settings.imatrix)
        check_coarse_types(list(self._merged.values()), bound, settings.rounding, self._measure)
        for plan in self._plans.values():
            imatrix.require_importance(plan)
        self._raised_scales = self._make_room(scaled)

    @property
    def written(self) -> list[Key]:
        return [*self._merged, *self._raised_scales]

    def rehearse(self) -> _core.RunResult:
        """Computes all that `write` would, and so meets every NaN and every overflow."""
        return self._measure(list(self._merged.values()), "merge")

    def write(self, progress: ProgressCallback | None) -> _core.RunResult:
        arrays, settings = self._resident.arrays, self._settings
        tasks = [tensor.task(arrays[key].sink()) for key, tensor in self._merged.items()]
        result = self._bound.model.run(
            tasks,
            rounding=settings.rounding,
            threads=settings.threads,
            backend=self._backend,
            progress=stage_callback(progress, "merging"),
        )
        copy_into(self._resident, self._raised_scales, settings.threads)
        return result

    def report(self, result: _core.RunResult, started: float, dry_run: bool = False) -> Report:
        bound, rounding = self._bound, self._settings.rounding
        measured = dict(zip(self._merged, result.tensors, strict=True))
        tensors = [
            TensorReport(*key, tensor.type, tensor.type, measured[key].share.kept, measured[key].noise)
            for key, tensor in self._merged.items()
        ]
        planning = [warning for plan in self._plans.values() for warning in plan.warnings]
        losses = loss_warnings(bound, measured, result, tensors, rounding)
        return replace(
            empty_report(self._resident, self._settings, started),
            family=bound.layout.family,
            backend=result.backend,
            dry_run=dry_run,
            adapters=adapter_reports(bound, result),
            tensors=tensors,
            unmatched=bound.unmatched,
            warnings=list(dict.fromkeys([*map(str, bound.warnings), *planning, *result.warnings, *losses])),
        )

    def _check_fits_in_place(self) -> None:
        for adapter in self._bound.adapters:
            if adapter.request.strength and (new_tensors := adapter.resolved.new_tensors):
                problem = f"{adapter.opened.name} brings {new_tensors[0].name}, a module that the model lacks"
                raise LorabakeError("unsupported", f"{problem}. {_INTO_A_FILE}.")
        for key, touched in self._bound.touched.items():
            array = self._resident.arrays.get(key)  # a tied head may not be there
            if array and touched.shape != array.shape:
                problem = f"{touched.name} would grow from {list(array.shape)} to {list(touched.shape)}"
                raise LorabakeError("unsupported", f"{problem}. {_INTO_A_FILE}.")
            if array:
                self._check_usable(key, is_written=True)

    def _check_usable(self, key: Key, is_written: bool) -> None:
        array = self._resident.arrays[key]
        is_locked = is_written and array.is_read_only
        if problem := array.problem or ("is read-only. Give the model a writable copy of it" if is_locked else None):
            raise LorabakeError("invalid_argument", f"An adapter needs {key[1]}, which {problem}.")

    def _add(self, key: Key, is_touched: bool) -> PlannedTensor:
        role, name = key
        base = self._resident.bases[role][name]
        tensor = PlannedTensor(role, name, base.type, base.shape, base, 0, is_touched)
        return self._plans[role].tensors.setdefault(name, tensor)

    def _attach_scales(self, plan: ModelPlan) -> list[tuple[PlannedTensor, scales.Scale]]:
        known = scales.Scales(plan.model.view)
        for tensor in plan.tensors.values():
            if (plan.role, tensor.name) in self._resident.vetted:
                continue
            if scale := known.tensor_for(tensor.source):
                self._check_usable((plan.role, scale.name), is_written=False)
            else:
                fp8.check_is_unscaled(tensor.source)
            self._resident.vetted.add((plan.role, tensor.name))
        at_risk = scales.attach_scales(plan, known, _OWN_TYPES, unscales=False)
        return [(plan.tensors[name], scale) for name, scale in at_risk.items()]

    def _make_room(self, scaled: Sequence[tuple[PlannedTensor, scales.Scale]]) -> dict[Key, _core.Tensor]:
        """The new values of the scales that fp8 weights outgrow."""
        raised = {}
        results = self._measure([tensor for tensor, _ in scaled], "peaks").tensors if scaled else []
        for (tensor, scale), result in zip(scaled, results, strict=True):
            key = (tensor.role, scale.tensor.name)
            planned = self._add(key, is_touched=False)
            scales.make_room(self._plans[tensor.role], tensor, scale, result.peaks)
            if planned.content is not None:
                self._check_usable(key, is_written=True)
                self._resident.sharing.check_confined(key)
                source = _core.Source.memory(planned.content)
                raised[key] = _core.Tensor(planned.name, planned.type, planned.shape, source)
        return raised

    def _measure(
        self, tensors: Sequence[PlannedTensor], mode: Literal["merge", "sample", "peaks"] = "sample"
    ) -> _core.RunResult:
        settings, tasks = self._settings, [tensor.task() for tensor in tensors]
        progress = stage_callback(self._progress, "checking")
        backend = self._backend if mode == "merge" else None
        return self._bound.model.run(
            tasks, mode=mode, rounding=settings.rounding, threads=settings.threads, backend=backend, progress=progress
        )


def copy_into(resident: Resident, contents: Mapping[Key, _core.Tensor], threads: int) -> None:
    """A model without adapters copies its tensors, on all threads."""
    by_role: dict[str, list[_core.Tensor]] = {}
    for (role, _), tensor in contents.items():
        by_role.setdefault(role, []).append(tensor)
    tasks = [_core.Task(*key, sink=resident.arrays[key].sink()) for key in contents]
    _core.LoraModel(by_role, None).run(tasks, threads=threads)


def empty_report(resident: Resident, settings: Settings, started: float) -> Report:
    view = resident.views[0]
    titles = (view.metadata.get("general.name"), view.config.get("_name_or_path"))
    return Report(
        output=None,
        model_name=next((title for title in titles if title and isinstance(title, str)), view.label),
        family="",
        rounding=settings.rounding,
        backend="cpu",
        dry_run=False,
        bytes_in=resident.size,
        bytes_out=resident.size,
        adapters=[],
        tensors=[],
        unmatched=[],
        warnings=[],
        seconds=time.perf_counter() - started,
    )


def _empty_plan(view: ModelView) -> ModelPlan:
    """Of a model that has no files, and whose tensors keep their types."""
    place = Place("gguf" if view.format == "gguf" else "safetensors", [])
    return ModelPlan(OpenedModel(Path(), view, ()), place, {})
