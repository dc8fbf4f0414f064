"""`verify`: how much of each adapter is in a merged file, whichever tool made it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lorabake import _core
from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.dtypes import fits_rows, is_decodable, most_noise
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.names import DENOISER_PREFIX
from lorabake._base.progress_bar import as_callback
from lorabake._base.reports import Progress, ProgressCallback, TensorReport, Verification
from lorabake._base.text import first_of
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import Bound, NameMap, bind
from lorabake._merge.options import Options
from lorabake._merge.report import adapter_reports
from lorabake._merge.scales import Scales
from lorabake._merge.verdict import affected_tensors, verdict
from lorabake._models.files import Models, OpenedModel
from lorabake._output.destination import open_counterparts


class Side(NamedTuple):
    """A tensor of the base or of the merged model, with that model's scales."""

    tensor: _core.Tensor
    scales: Scales

    @property
    def scale(self) -> _core.Tensor | None:
        return self.scales.tensor_for(self.tensor)

    def read_scale(self) -> _core.ValueScale | None:
        scale = self.scales.read(self.tensor)
        return scale.for_core() if scale else None


class Pair(NamedTuple):
    role: str
    base: Side
    merged: Side
    shape: tuple[int, ...]  # that the adapters give it

    @property
    def name(self) -> str:
        return self.base.tensor.name

    def task(self) -> _core.Task:
        result, scale_in = _shaped(self.merged.tensor, self.shape), self.base.read_scale()
        return _core.Task(self.role, self.name, compare=result, scale_in=scale_in, scale_out=self.merged.read_scale())


@dataclass
class Comparison:
    """The base's tensors, sorted by what became of them."""

    touched: list[Pair] = field(default_factory=list)
    retyped: list[Pair] = field(default_factory=list)
    intact: int = 0
    altered: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def add(self, role: str, touched: _core.Touched | None, base: Side, merged: Side) -> None:
        name, shape = base.tensor.name, touched.shape if touched else base.tensor.shape
        if math.prod(merged.tensor.shape) != math.prod(shape):  # GGUF writers reshape, and keep the elements in order
            self.altered.append(name)
            return
        is_stored_alike = not touched and merged.tensor.type == base.tensor.type and _same(base.scale, merged.scale)
        if is_stored_alike and _core.same_bytes(base.tensor, _shaped(merged.tensor, shape)):
            self.intact += 1
        elif is_stored_alike or not all(is_decodable(side.tensor.type) for side in (base, merged)):
            self.altered.append(name)
        else:
            (self.touched if touched else self.retyped).append(Pair(role, base, merged, shape))


def verify(
    model: Models,
    adapter: Adapters,
    merged: Models,
    *,
    strength: float = 1.0,
    threads: int | None = None,
    name_map: NameMap = None,
    skip_unmatched: bool = False,
    text: PathLike | None = None,
    progress: ProgressCallback | bool | None = None,
) -> Verification:
    """Measures `merged` against `model` plus `adapter`, which are given as for `apply_lora`.

    A lost or doubled adapter, or a tensor that is missing or should not have changed, is a problem in the result,
    not an exception. With `text`, a file, llama.cpp runs the models on it, and the result has an `effect`.
    """
    options = Options(
        front_end="files",
        threads=threads,
        name_map=name_map,
        skip_unmatched=skip_unmatched,
        text=text,
        progress=as_callback(progress),
    )
    return verify_files(model, adapter_list(adapter, strength), merged, options)


def verify_files(model: Models, adapters: Sequence[Adapter], merged: Models, options: Options) -> Verification:
    """`verify` behind its arguments, which the command calls too."""
    started = time.perf_counter()
    models = open_bases(model)
    with os_errors("read the files to compare"):
        results = open_counterparts(models, merged)
        bound = bind([opened.view for opened in models.values()], adapters, options.name_map, options.skip_unmatched)
    effect = None
    if options.text is not None:
        from lorabake._calibrate.effect import effect_on_text  # which imports NumPy

        effect = effect_on_text(options.text, models, bound, results, options)
    found = Comparison()
    for role, base in models.items():
        _compare(found, bound, base, results[role], options.progress)
    _find_new_modules(found, bound, next(iter(results.values())))
    tasks = [pair.task() for pair in found.touched + found.retyped]
    result = bound.model.run(tasks, threads=options.thread_count, progress=options.progress_of("verifying"))
    measured = result.tensors[: len(found.touched)]
    converted: list[str] = []
    for pair, tensor in zip(found.retyped, result.tensors[len(found.touched) :], strict=True):
        (converted if _is_converted(pair, tensor) else found.altered).append(pair.name)
    for pair, tensor in zip(found.touched, measured, strict=True):
        if _is_damaged(bound, pair, tensor, options.thread_count):
            found.altered.append(pair.name)
    problems, doubts = _judge(bound, found, result)
    return Verification(
        ok=not problems,
        problems=problems,
        adapters=adapter_reports(bound, result),
        tensors=list(map(_tensor_report, found.touched, measured)),
        intact=found.intact,
        converted=converted,
        altered=found.altered,
        missing=found.missing,
        unmatched=bound.unmatched,
        warnings=options.worded([*bound.warnings, *doubts]),
        seconds=time.perf_counter() - started,
        effect=effect,
    )


def _compare(
    found: Comparison,
    bound: Bound,
    base: OpenedModel,
    merged: OpenedModel,
    progress: ProgressCallback | None,
) -> None:
    role, scales_in, scales_out = base.view.role, Scales(base.view), Scales(merged.view)
    tensors, others = _counterparts(bound, base, merged)
    for name in scales_in.companions() - {name for name in others if (role, name) in bound.touched}:
        tensors.pop(name, None)  # judged with their weights
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    for name, tensor in tensors.items():
        if name in others:
            touched = bound.touched.get((role, name))
            found.add(role, touched, Side(tensor, scales_in), Side(others[name], scales_out))
        else:
            found.missing.append(name)
        done += tensor.nbytes
        if progress:
            progress(Progress("checking", name, done, total))


def _find_new_modules(found: Comparison, bound: Bound, merged: OpenedModel) -> None:
    modules = (tensor for each in bound.adapters if each.request.strength for tensor in each.resolved.new_tensors)
    for module in modules:
        stored = merged.view.tensors.get(module.name)
        if stored is None:
            found.missing.append(module.name)
        elif stored.type == module.type and stored.read() != module.read():
            found.altered.append(module.name)


def _counterparts(
    bound: Bound, base: OpenedModel, merged: OpenedModel
) -> tuple[dict[str, _core.Tensor], dict[str, _core.Tensor]]:
    """The tensors to compare, and the merged file's under the same names. Converters add or strip one prefix."""
    role, stored = base.view.role, merged.view.tensors
    tensors = dict(bound.tensors[role])
    spellings = {name: (name, name.removeprefix(DENOISER_PREFIX), DENOISER_PREFIX + name) for name in tensors}
    others = {name: stored[known] for name in tensors for known in reversed(spellings[name]) if known in stored}
    if not others:
        problem = f"{merged.view.label} has none of the tensors of {base.view.label}"
        raise LorabakeError("wrong_model", f"{problem}. Give the file that the merge started from as the model.")
    broken = bound.broken_ties()
    for tie in (tie for tie in bound.layout.ties if tie.role == role):
        if tie not in broken:
            if tie.head not in others or (role, tie.embedding) in bound.touched:
                del tensors[tie.head]
        elif tie.embedding in others and (tie.head not in others or merged.view.config.get("tie_word_embeddings")):
            others[tie.head] = others[tie.embedding]  # still tied, so a loader takes the table for the head
    return tensors, others


def _shaped(tensor: _core.Tensor, shape: tuple[int, ...]) -> _core.Tensor:
    if shape == tensor.shape or not fits_rows(tensor.type, shape):
        return tensor
    return _core.Tensor(tensor.name, tensor.type, shape, tensor.source, tensor.offset)


def _same(first: _core.Tensor | None, second: _core.Tensor | None) -> bool:
    return _core.same_bytes(first, second) if first and second else first is second


def _is_converted(pair: Pair, measured: _core.TensorResult) -> bool:
    if measured.noise is None:  # the base is all zeros, or some value is not finite
        return pair.base.tensor.read_f32() == pair.merged.tensor.read_f32()
    return measured.noise <= most_noise(pair.merged.tensor.type)


def _is_damaged(bound: Bound, pair: Pair, measured: _core.TensorResult, threads: int) -> bool:
    """Whether a touched tensor is further from its target than rounding, or a lost or doubled change, can explain."""
    kept, noise = measured.share.kept, measured.noise
    if noise is None:
        return not _is_converted(pair, measured) if kept is None else not math.isfinite(kept)
    rounding = max(most_noise(side.tensor.type) for side in (pair.base, pair.merged))
    if noise <= rounding or pair.shape != pair.base.tensor.shape:
        return False
    # Taken for the result, the base lacks all of the change, so its noise is |D| / |W|.
    change = bound.model.run([pair._replace(merged=pair.base).task()], threads=threads).tensors[0].noise or 0
    wrong_amount = change * max(1, abs((kept or 0) - 1))
    return noise > rounding * (1 + change) + wrong_amount + math.sqrt(change)  # the last for unbiased rounding


def _tensor_report(pair: Pair, measured: _core.TensorResult) -> TensorReport:
    base, merged = pair.base.tensor, pair.merged.tensor
    file = Path(merged.source.label).name
    return TensorReport(file, pair.name, base.type, merged.type, measured.share.kept, measured.noise)


def _judge(bound: Bound, found: Comparison, result: _core.RunResult) -> tuple[list[str], list[str]]:
    """The problems, and the doubts."""
    names = [pair.name for pair in found.touched]
    problems, doubts = [], []
    for index, (adapter, share) in enumerate(zip(bound.adapters, result.adapters, strict=True)):
        name, finding = adapter.opened.name, verdict(share)
        shares = [tensor.adapters[index] for tensor in result.tensors[: len(names)]]
        if finding in ("lost", "doubled"):
            problems.append(f"{name} is {finding}: the file holds {share.kept:.2f} times its change.")
            continue
        if finding == "inconclusive":
            doubts.append(f"{name}'s change is too small beside the file's rounding noise to be measured.")
        for partial in ("lost", "doubled"):
            if affected := affected_tensors(names, shares, partial):
                problems.append(f"{name} is {partial} in {first_of(affected)}.")
    if found.altered:
        problems.append(f"No adapter explains the difference in {first_of(found.altered)}.")
    if found.missing:
        problems.append(f"The merged file lacks {first_of(found.missing)}.")
    return problems, doubts
