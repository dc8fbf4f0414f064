"""Carrying a plan out in files: weights with their headers, and what lies beside them."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lorabake import _core
from lorabake._base.files import allow_open_files, pieces
from lorabake._base.remedies import Message
from lorabake._base.reports import Report
from lorabake._base.stamps import Stamps
from lorabake._base.text import first_of
from lorabake._merge.plan import Measured, Plan
from lorabake._merge.report import Summary, build_report
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.files import OpenedModel
from lorabake._models.pipeline import other_files
from lorabake._models.view import TensorKey
from lorabake._output import earlier, provenance
from lorabake._output.destination import Destination, check_inputs_open_alike
from lorabake._output.headers import OutputHeader, Part, output_header
from lorabake._output.staging import SafeOutput, created


class WeightsFile(NamedTuple):
    name: str
    header: OutputHeader
    tensors: Sequence[PlannedTensor]


class FileOutput:
    """The files that a plan comes to. Only `write` writes; in a dry run, making one raises its refusals.

    Args:
        stamps: Of the adapters' files, taken before they were opened.
        calibration: What the provenance is to say of it, if there is one.
    """

    def __init__(
        self,
        plan: Plan,
        models: Mapping[str, OpenedModel],
        destination: Destination,
        stamps: Stamps,
        calibration: Mapping[str, Any] | None = None,
    ) -> None:
        self._plan, self._models, self._destination, self._stamps = plan, models, destination, stamps
        self._provenance = provenance.Provenance(plan.bound, plan.options, calibration)
        self._warnings: list[Message] = []
        self._weights: list[WeightsFile] = []
        self._base_files: dict[str, Path] = {}  # the side files that the bases have, by their names in the output
        self._side_files: dict[str, Path | bytes] = {}  # each one's source or contents, by its name in the output
        for model in plan.models:
            self._warnings += self._provenance.repeats(model.view)
            weights = self._weights_files(model)
            self._weights += weights
            if (prefix := destination.places[model.role].folder) is not None:
                self._add_side_files(model, weights, prefix)
        if pipeline := next(iter(models.values())).pipeline:
            rest = other_files(pipeline, [model.path for model in models.values()])
            self._side_files |= {name: pipeline / name for name in rest}
        sides = self._side_files.values()
        self._side_size = sum(len(side) if isinstance(side, bytes) else side.stat().st_size for side in sides)
        self._size = sum(file.header.size for file in self._weights) + self._side_size
        stamps.take(self._opened_again())
        names = [*(file.name for file in self._weights), *self._side_files]
        adapters = {adapter.opened.files: adapter.request.source for adapter in plan.bound.adapters}
        check_inputs_open_alike(destination, names, models.values(), adapters)
        origins = partial(earlier.origins, weights={file.name for file in self._weights}, contents=self._contents())
        self._output = SafeOutput(destination, names, self._size, self._inputs(), plan.options.overwrite, origins)
        if plan.options.dry_run:  # `write` makes the same checks, after it has cleared what killed runs left
            self._output.check()

    def write(self, around: Callable[[Path], AbstractContextManager[object]] = nullcontext) -> Measured:
        """`around` takes the staging folder. Its block begins once the place is checked, and ends before the commit."""
        with self._output.staged() as root, around(root):
            self._plan.raise_scales()
            measured = self._write_weights(root)
            self._write_side_files(root)
            earlier.mark_side_files(root / self._weights[0].name, (root / name for name in self._side_files))
            self._stamps.check(self._opened_again())
        return measured

    def report(self, measured: Measured | None, started: float) -> Report:
        models = list(self._models.values())
        bytes_in = sum(model.size for model in models)
        summary = Summary(self._destination.path, models[0].title, bytes_in, self._size, self._warnings)
        tensors = ((file.name, tensor) for file in self._weights for tensor in file.tensors)
        return build_report(self._plan, measured, summary, tensors, started)

    def _weights_files(self, model: ModelPlan) -> list[WeightsFile]:
        """With the provenance as it stands, whose length is final before its hashes are."""
        shards, names = self._models[model.role].shards, self._destination.places[model.role].weights
        is_joined = len(names) < len(shards)
        groups: list[list[PlannedTensor]] = [[] for _ in names]
        for tensor in model.tensors.values():
            groups[0 if is_joined else tensor.shard].append(tensor)
        edits = {**model.metadata, provenance.KEY: self._provenance.text(model.view, model.provenance)}
        files = []
        for number, (name, tensors) in enumerate(zip(names, groups, strict=True)):
            original = shards[number].header
            if model.format == "gguf":
                part = Part(original, number == 0, len(model.tensors) if len(names) > 1 else 0, is_joined)
                header = output_header("gguf", tensors, edits, part)
            else:
                header = output_header("safetensors", tensors, edits, Part(original))
            files.append(WeightsFile(name, header, tensors))
        return files

    def _add_side_files(self, model: ModelPlan, weights: Sequence[WeightsFile], prefix: str) -> None:
        base = self._models[model.role]
        carried, left = base.side_files()
        if left:
            self._warnings.append(
                f"Left out of the output, as other copies of the weights or no part of the model: {first_of(left)}."
            )
        self._base_files |= {prefix + name: base.path / name for name in carried}
        sides: dict[str, Path | bytes | dict[str, Any] | None] = {name: base.path / name for name in carried}
        if model.config != model.view.config:
            sides["config.json"] = model.config
        if base.index:
            weight_map = {tensor.name: file.name.removeprefix(prefix) for file in weights for tensor in file.tensors}
            sides[base.index.path.name] = _index(base.index.document, weight_map, model)
        for name, side in (sides | model.side_files).items():
            if isinstance(side, dict):
                self._side_files[prefix + name] = f"{json.dumps(side, indent=2)}\n".encode()
            elif side is not None:
                self._side_files[prefix + name] = side

    def _contents(self) -> dict[str, list[Path | bytes]]:
        """By name, what a side file of an earlier output may hold and be no loss."""
        known = (self._side_files, self._base_files)
        return {name: [each[name] for each in known if name in each] for name in {*self._side_files, *self._base_files}}

    def _inputs(self) -> list[Path]:
        """All that the output must not replace."""
        models, options = self._models.values(), self._plan.options
        given = (options.imatrix, options.name_map, options.tokenizer_from, options.calibration_file)
        return [
            *(Path(option) for option in given if isinstance(option, str | os.PathLike)),
            *(path for model in models for path in (model.path, model.pipeline) if path),
            *(shard.path for model in models for shard in model.shards),
            *(model.path / "config.json" for model in models),
            *(model.index.path for model in models if model.index),
            *(adapter.opened.path for adapter in self._plan.bound.adapters),
            *self._opened_again(),
        ]

    def _opened_again(self) -> list[Path]:
        """The inputs that `write` reads by name, to hash or to copy them."""
        return [
            *(path for adapter in self._plan.bound.adapters for path in adapter.opened.files),
            *(side for side in self._side_files.values() if isinstance(side, Path)),
        ]

    def _write_weights(self, root: Path) -> Measured:
        allow_open_files(len(self._weights))
        with ExitStack() as stack:
            opened = {file.name: stack.enter_context(created(root / file.name)) for file in self._weights}
            tasks: dict[TensorKey, _core.Task] = {}
            for file in self._weights:
                tasks |= _prepare(opened[file.name], file, str(self._destination.root / file.name))
            with self._provenance.hashing():
                measured = self._plan.run(tasks, self._plan.options.progress_of("merging"))
            # Headers come last: they hold the hashes, and without one a leftover cannot pass for a model.
            for model in self._plan.models:
                for file in self._weights_files(model):
                    opened[file.name].seek(0)
                    opened[file.name].write(file.header.content)
        return measured

    def _write_side_files(self, root: Path) -> None:
        done, progress = 0, self._plan.options.progress_of("copying")
        for name, side in self._side_files.items():
            with created(root / name) as file:
                for piece in [side] if isinstance(side, bytes) else pieces(side):
                    done += file.write(piece)
                    if progress:
                        progress(name, done, self._side_size)


def _prepare(file: BinaryIO, weights: WeightsFile, label: str) -> dict[TensorKey, _core.Task]:
    """Sizes the file, writes the tensors that are given outright, and returns the core's tasks for the others."""
    _core.size_file(file.fileno(), weights.header.size, label)
    sink, tasks = _core.Sink.file(file.fileno(), label), {}
    for tensor in weights.tensors:
        offset = weights.header.offsets[tensor.name]
        if tensor.content is None:
            tasks[tensor.key] = tensor.task(sink, offset)
        else:
            file.seek(offset)
            file.write(tensor.content)
    file.flush()
    return tasks


def _index(original: Mapping[str, Any], weight_map: Mapping[str, str], plan: ModelPlan) -> dict[str, Any]:
    metadata = dict(original["metadata"]) if isinstance(original.get("metadata"), dict) else {}
    metadata["total_size"] = sum(tensor.nbytes for tensor in plan.tensors.values())
    if isinstance(metadata.get("total_parameters"), int):
        before = sum(math.prod(tensor.shape) for tensor in plan.view.tensors.values())
        metadata["total_parameters"] += sum(math.prod(tensor.shape) for tensor in plan.tensors.values()) - before
    return {**original, "metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
