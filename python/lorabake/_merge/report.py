"""The report of a merge."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lorabake import _core
from lorabake._base.remedies import Message
from lorabake._base.reports import AdapterReport, Report, TensorReport
from lorabake._merge.bind import Bound
from lorabake._merge.options import Options
from lorabake._merge.plan import Measured, Plan
from lorabake._merge.tensors import PlannedTensor


class Summary(NamedTuple):
    """What a report says of the model and its output as a whole."""

    output: Path | None
    model_name: str
    bytes_in: int
    bytes_out: int
    warnings: Sequence[Message] = ()


def build_report(
    plan: Plan,
    measured: Measured | None,
    summary: Summary,
    tensors: Iterable[tuple[str, PlannedTensor]],
    started: float,
) -> Report:
    """`tensors` pairs each planned tensor with its file. `measured` is None where nothing was computed."""
    changed = ((file, tensor) for file, tensor in tensors if tensor.is_touched or tensor.is_retyped or tensor.is_new)
    reports = [_tensor_report(file, tensor, measured) for file, tensor in changed]
    findings = measured.warnings if measured else []
    return replace(
        empty_report(plan.options, summary, started),
        family=plan.bound.layout.family,
        backend=measured.total.backend if measured else plan.backend.name,
        adapters=adapter_reports(plan.bound, measured.total if measured else None),
        tensors=reports,
        unmatched=plan.bound.unmatched,
        warnings=plan.options.worded([*plan.warnings, *summary.warnings, *findings]),
    )


def empty_report(options: Options, summary: Summary, started: float) -> Report:
    """The report of a model without adapters. `started` is a time of `time.perf_counter`."""
    return Report(
        output=summary.output,
        model_name=summary.model_name,
        family="",
        rounding=options.rounding,
        backend="cpu",
        dry_run=options.dry_run,
        bytes_in=summary.bytes_in,
        bytes_out=summary.bytes_out,
        adapters=[],
        tensors=[],
        unmatched=[],
        warnings=[],
        seconds=time.perf_counter() - started,
    )


def adapter_reports(bound: Bound, result: _core.RunResult | None) -> list[AdapterReport]:
    reports = []
    for index, adapter in enumerate(bound.adapters):
        request, opened, binding = adapter.request, adapter.opened, adapter.binding
        share = result.adapters[index] if result else None
        reports.append(
            AdapterReport(
                name=opened.name,
                path=str(opened.path),
                strength=request.strength,
                scale_source=", ".join(binding.scale_sources),
                algorithms=list(binding.algorithms),
                declared_base=opened.declared_base,
                tensors=len(bound.touched_by[index]),
                kept=share.kept if share else None,
                verdict=share.verdict if share else None,
                trainer=opened.trainer,
            )
        )
    return reports


def _tensor_report(file: str, tensor: PlannedTensor, measured: Measured | None) -> TensorReport:
    result = measured.tensors.get(tensor.key) if measured and tensor.is_touched else None
    kept, noise = (result.share.kept, result.noise) if result else (None, None)
    return TensorReport(file, tensor.name, None if tensor.is_new else tensor.source.type, tensor.type, kept, noise)
