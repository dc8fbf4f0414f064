"""The steps of planning, in their order, and the run that carries a plan out."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

from lorabake import _core
from lorabake._base.files import PathLike, allow_open_files, pieces
from lorabake._base.reports import Progress
from lorabake._base.stamps import Stamps
from lorabake._merge import imatrix, scales, tensor_types
from lorabake._merge.bind import Bound, NameMap
from lorabake._merge.coarse_types import check_coarse_types
from lorabake._merge.report import ProgressCallback, stage_callback
from lorabake._merge.tensors import ModelPlan, PlannedTensor, list_tensors
from lorabake._merge.tokenizer import plan_tokenizer
from lorabake._models.files import OpenedModel
from lorabake._models.pipeline import other_files
from lorabake._models.view import MAIN_ROLE
from lorabake._output import provenance
from lorabake._output.destination import Destination
from lorabake._output.files import Outputs, WeightsFile, add_outputs, weights_files
from lorabake._output.writing import SafeOutput, created

Rounding: TypeAlias = Literal["auto", "nearest", "stochastic"]
# By role and tensor name, and as a whole.
Measurements: TypeAlias = tuple[dict[tuple[str, str], _core.TensorResult], _core.RunResult]


@dataclass(frozen=True)
class Settings:
    types: tensor_types.TypeRequest
    imatrix: PathLike | None
    name_map: NameMap
    tokenizer_from: PathLike | None
    rounding: Rounding
    threads: int
    backend: str
    overwrite: bool
    progress: ProgressCallback | None


class Merge:
    """Making one plans it and raises its refusals; `run` writes it."""

    def __init__(
        self,
        models: Mapping[str, OpenedModel],
        bound: Bound,
        destination: Destination,
        settings: Settings,
        stamps: Stamps,
    ) -> None:
        self._bound, self._destination, self._settings, self._stamps = bound, destination, settings, stamps
        self._plans = [
            ModelPlan(model, destination.places[role], copy.deepcopy(dict(model.view.config)))
            for role, model in models.items()
        ]
        self._provenance = provenance.Provenance(bound, settings.rounding)
        self._scaled: list[tuple[ModelPlan, PlannedTensor, scales.Scale]] = []
        matrix = None if settings.imatrix is None else imatrix.ImportanceMatrix(settings.imatrix)
        for plan in self._plans:
            self._plan_tensors(plan)
        self._plans[0].warnings += tensor_types.idle_rule_warnings(self._plans, settings.types)
        imatrix.attach_importance(self._plans, matrix)
        tensors = [tensor for plan in self._plans for tensor in plan.tensors.values()]
        check_coarse_types(tensors, bound, settings.rounding, lambda some: self._measure(some, "sample"))
        for plan in self._plans:
            imatrix.require_importance(plan)
            tensor_types.label_file_type(plan)
        if self._plans[0].role == MAIN_ROLE or settings.tokenizer_from is not None:
            plan_tokenizer(self._plans[0], bound, settings.tokenizer_from)
        self.outputs = self._list_outputs()
        stamps.take(self._opened_again())
        self._output = SafeOutput(
            destination,
            self.outputs.names,
            self.outputs.size,
            self._inputs(),
            settings.overwrite,
            provenance.is_output,
        )
        self._output.check()

    @property
    def warnings(self) -> list[str]:
        return [warning for plan in self._plans for warning in plan.warnings]

    def run(self, backend: _core.Backend) -> Measurements:
        with self._output.staged() as root:
            if self._scaled:
                peaks = self._measure([tensor for _, tensor, _ in self._scaled], "peaks").tensors
                for (plan, tensor, scale), result in zip(self._scaled, peaks, strict=True):
                    if math.isfinite(sum(result.peaks)):  # otherwise no scale helps, and the encoder refuses it
                        scales.make_room(plan, tensor, scale, result.peaks)
            measurements = self._write_weights(root, backend)
            self._write_side_files(root)
            self._stamps.check(self._opened_again())
        return measurements

    def _plan_tensors(self, plan: ModelPlan) -> None:
        request, known = self._settings.types, scales.Scales(plan.model.view)
        list_tensors(plan, self._bound)
        unscales = scales.set_companions_aside(plan, known, request)
        tensor_types.choose_types(plan, request)
        at_risk = scales.attach_scales(plan, known, request, unscales)
        self._scaled += [(plan, plan.tensors[name], scale) for name, scale in at_risk.items()]

    def _measure(self, tensors: Sequence[PlannedTensor], mode: Literal["sample", "peaks"]) -> _core.RunResult:
        settings, tasks = self._settings, [tensor.task() for tensor in tensors]
        progress = stage_callback(settings.progress, "checking")
        return self._bound.model.run(tasks, mode=mode, threads=settings.threads, progress=progress)

    def _list_outputs(self) -> Outputs:
        outputs = Outputs()
        for plan in self._plans:
            plan.warnings += self._provenance.repeats(plan.model.view)
            add_outputs(outputs, plan, self._provenance.text(plan.model.view))
        if pipeline := self._plans[0].model.pipeline:
            rest = other_files(pipeline, [plan.model.path for plan in self._plans])
            outputs.side_files |= {name: pipeline / name for name in rest}
        return outputs

    def _inputs(self) -> list[Path]:
        models = [plan.model for plan in self._plans]
        options = (self._settings.imatrix, self._settings.name_map, self._settings.tokenizer_from)
        return [
            *(Path(option) for option in options if isinstance(option, str | os.PathLike)),
            *(path for model in models for path in (model.path, model.pipeline) if path),
            *(part.path for model in models for part in model.parts),
            *(model.path / "config.json" for model in models),
            *(model.index.path for model in models if model.index),
            *(adapter.opened.path for adapter in self._bound.adapters),
            *self._opened_again(),
        ]

    def _opened_again(self) -> list[Path]:
        """The inputs that the run reads by name, to hash or to copy them."""
        return [
            *(path for adapter in self._bound.adapters for path in adapter.opened.files),
            *(side for side in self.outputs.side_files.values() if isinstance(side, Path)),
        ]

    def _write_weights(self, root: Path, backend: _core.Backend) -> Measurements:
        settings = self._settings
        progress = stage_callback(settings.progress, "merging")
        allow_open_files(len(self.outputs.weights))
        with ExitStack() as stack:
            opened = {name: stack.enter_context(created(root / name)) for name, _, _ in self.outputs.weights}
            tasks: dict[tuple[str, str], _core.Task] = {}
            for weights in self.outputs.weights:
                tasks |= _prepare(opened[weights.name], weights, str(self._destination.root / weights.name))
            with self._provenance.hashing():
                result = self._bound.model.run(
                    list(tasks.values()),
                    rounding=settings.rounding,
                    threads=settings.threads,
                    backend=backend,
                    progress=progress,
                )
            # Headers come last: they hold the hashes, and without one a leftover cannot pass for a model.
            for plan in self._plans:
                for name, framing, _ in weights_files(plan, self._provenance.text(plan.model.view)):
                    opened[name].seek(0)
                    opened[name].write(framing.header)
        return dict(zip(tasks, result.tensors, strict=True)), result

    def _write_side_files(self, root: Path) -> None:
        done, total = 0, self.outputs.side_size
        for name, side in self.outputs.side_files.items():
            with created(root / name) as file:
                for piece in [side] if isinstance(side, bytes) else pieces(side):
                    done += file.write(piece)
                    if self._settings.progress:
                        self._settings.progress(Progress("copying", name, done, total))


def _prepare(file: BinaryIO, weights: WeightsFile, label: str) -> dict[tuple[str, str], _core.Task]:
    """Sizes the file, writes the tensors that are given outright, and returns the core's tasks for the others."""
    file.truncate(weights.framing.size)
    sink, tasks = _core.Sink.file(file.fileno(), label), {}
    for tensor in weights.tensors:
        offset = weights.framing.offsets[tensor.name]
        if tensor.content is None:
            tasks[tensor.role, tensor.name] = tensor.task(sink, offset)
        else:
            file.seek(offset)
            file.write(tensor.content)
    file.flush()
    return tasks
