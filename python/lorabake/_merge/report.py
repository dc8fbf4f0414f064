"""The report of a merge, with the warnings that its measurements call for."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lorabake import _core
from lorabake._base.dtypes import bits, is_quantized
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._base.reports import AdapterReport, Report, TensorReport
from lorabake._base.text import first_of
from lorabake._merge.bind import Bound, BoundAdapter
from lorabake._merge.denoiser_noise import denoiser_noise_warnings
from lorabake._merge.options import Options
from lorabake._merge.plan import Measured, Plan
from lorabake._merge.tensors import PlannedTensor
from lorabake._merge.verdict import affected_tensors, verdict

_LAYER_CODES = ("I8", "U8")  # of ComfyUI's quantized layers, which may hold two in a byte
# Each language model that was measured above this lost a third or more of the adapter's effect: see docs/rounding.md.
_DROWNING_NOISE = 0.055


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
    findings = [*measured.total.warnings, *_loss_warnings(plan, measured, reports)] if measured else []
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
                verdict=verdict(share),
                trainer=opened.trainer,
            )
        )
    return reports


def _tensor_report(file: str, tensor: PlannedTensor, measured: Measured | None) -> TensorReport:
    result = measured.tensors.get(tensor.key) if measured and tensor.is_touched else None
    kept, noise = (result.share.kept, result.noise) if result else (None, None)
    return TensorReport(file, tensor.name, None if tensor.is_new else tensor.source.type, tensor.type, kept, noise)


def _loss_warnings(plan: Plan, measured: Measured, tensors: Sequence[TensorReport]) -> list[Message]:
    bound = plan.bound
    narrowest = min((bits(tensor.type_out) for tensor in tensors if tensor.kept is not None), default=0)
    remedies = [] if plan.options.rounding == "auto" else [Remedy("auto_rounding")]
    remedies.append(Remedy("merged_type", "f32" if narrowest >= 16 else "f16"))
    names = [name for _, name in measured.tensors]
    warnings: list[Message] = []
    for index, (adapter, share) in enumerate(zip(bound.adapters, measured.total.adapters, strict=True)):
        name = adapter.opened.name
        if verdict(share) == "lost":
            problem = f"{name} was largely lost in rounding: {share.kept:.0%} of its change is there"
            warnings.append(advise(problem, *remedies))
        elif share.kept is None and _has_only_products(bound, index):
            warnings += _zero_change_warnings(adapter)
        elif lost := affected_tensors(names, [own.adapters[index] for own in measured.tensors.values()], "lost"):
            warnings.append(advise(f"{name} was largely lost in rounding in {first_of(lost)}", *remedies))
    if warnings or plan.options.calibrate is not None:  # which measures the effect itself
        return warnings
    if bound.layout.has_denoiser:
        return denoiser_noise_warnings(measured.changes, measured.tensors)
    return _noise_warnings(tensors, can_calibrate=bool(plan.models[0].view.llama_cpp_architecture))


def _zero_change_warnings(adapter: BoundAdapter) -> list[str]:
    """Names the cause, unless that is a config's scale, of which the adapter has its own warning."""
    name, data = adapter.opened.name, adapter.resolved.data
    if any(module.scale for module in _core.describe(data)):
        return [f"{name} changes nothing, since its factors multiply to zero. It may be untrained."]
    return [] if data.scales else [f"{name} changes nothing, since its scale tensors are 0."]


def _noise_warnings(tensors: Sequence[TensorReport], can_calibrate: bool) -> list[Message]:
    """A warning if the median tensor got much noise: a large change all but quantizes the weights a second time,
    which `kept` does not show."""
    noises = sorted(tensor.noise if _stays_coarse(tensor) else 0 for tensor in tensors if tensor.kept and tensor.noise)
    if not noises or (median := noises[len(noises) // 2]) <= _DROWNING_NOISE:
        return []
    problem = (
        f"The change is large for so coarse a type, and rounding it in added noise of {median:.1%} of the weights. "
        "That much can drown an adapter's effect, even where all of its change is kept"
    )
    at_this_size = [Remedy("calibrate_auto")] if can_calibrate else []
    wider = "bf16" if any(tensor.type_out in _LAYER_CODES for tensor in tensors) else "q8_0"
    return [advise(problem, Remedy("merged_type", wider), *at_this_size, "start from a finer base")]


def _stays_coarse(tensor: TensorReport) -> bool:
    """Whether it was quantized, and stays below 8 bits without being narrowed. Narrowing asks for its noise."""
    before = tensor.type_in or tensor.type_out
    is_narrow = is_quantized(before) and bits(before) <= bits(tensor.type_out) < bits("Q8_0")
    return is_narrow or tensor.type_out in _LAYER_CODES


def _has_only_products(bound: Bound, index: int) -> bool:
    """Whether the adapter is applied, and made of products alone, which change every row. Other patches, such as a
    few trained tokens, may well change none of the rows that are measured."""
    is_applied = any(index in touched.adapters for touched in bound.touched.values())
    return is_applied and set(bound.adapters[index].binding.algorithms) <= {"LoRA", "LoHa", "LoKr"}
