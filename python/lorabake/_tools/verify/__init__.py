"""`verify`: how much of each adapter is in a merged file, whichever tool made it."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lorabake import _core
from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.open_inputs import closing_inputs
from lorabake._base.progress_bar import as_callback
from lorabake._base.reports import AdapterReport, ProgressCallback, TensorReport, Verification
from lorabake._base.text import first_of
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import Bound, bind
from lorabake._merge.layers import stored
from lorabake._merge.layouts import NameMap
from lorabake._merge.options import Options
from lorabake._merge.report import adapter_reports
from lorabake._models.files import Models
from lorabake._models.hub import reporting_downloads
from lorabake._output import provenance
from lorabake._output.destination import open_counterparts
from lorabake._tools.verify.judge import (
    Finding,
    Limits,
    Measurement,
    Origin,
    allowing_for_calibration,
    is_requantized,
    judge,
    may_be_from_bf16,
    may_start_from_original,
    pooled,
)
from lorabake._tools.verify.pairs import Comparison, Pair, compare, find_new_modules
from lorabake._tools.verify.tokenizer import check_tokenizer

_Judged = Sequence[tuple[Pair, Finding]]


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
    with reporting_downloads(options.progress):
        return verify_files(model, adapter_list(adapter, strength), merged, options)


@closing_inputs()
def verify_files(model: Models, adapters: Sequence[Adapter], merged: Models, options: Options) -> Verification:
    """`verify` behind its arguments, which the command calls too."""
    started = time.perf_counter()
    models = open_bases(model)
    with os_errors("read the files to compare"):
        results = open_counterparts(models, merged)
        views = [opened.view for opened in models.values()]
        bound = bind(views, adapters, options.name_map, options.skip_unmatched, files=models)
        tokenizer = check_tokenizer(models, bound, results)
    effect = None
    if options.text is not None:
        from lorabake._calibrate.effect import effect_on_text  # which few calls need

        effect = effect_on_text(options.text, models, bound, results, options)
    found = Comparison()
    for role, base in models.items():
        compare(found, bound, base, results[role], options.progress)
    find_new_modules(found, bound, next(iter(results.values())))
    pairs = found.touched + found.retyped + found.requantized
    tasks = [pair.task() for pair in pairs]
    result = bound.model.run(tasks, threads=options.thread_count, progress=options.progress_of("verifying"))
    measured = [
        Measurement(pair, tensor, _reference(bound, pair, options.thread_count))
        for pair, tensor in zip(pairs, result.tensors, strict=True)
    ]
    limits = Limits.of(measured, len(adapters))
    findings = _judge_tensors(measured, found, limits)
    if is_calibrated := any(provenance.is_calibrated(opened.view) for opened in results.values()):
        findings = list(map(allowing_for_calibration, measured, findings))
    judged = list(zip(pairs, findings, strict=True))
    altered = found.altered + [pair.name for pair, finding in judged if finding.is_altered]
    undecided = [pair.name for pair, finding in judged if finding.is_undecided]

    reports, problems, doubts = [], [], []
    for index, (unjudged, share) in enumerate(zip(adapter_reports(bound, result), result.adapters, strict=True)):
        report, own_problems = _judge_adapter(index, unjudged, share, judged, limits)
        reports.append(report)
        problems += own_problems
        if report.verdict == "inconclusive":
            doubts.append(f"{report.name}'s change is too small beside the file's rounding noise to be measured.")
        elif not any(index in finding.strengths for _, finding in judged) and not _adds_modules(bound, index):
            doubts.append(f"{report.name} changes nothing, so the file cannot show it.")
    problems += tokenizer.problems
    if altered:
        problems.append(f"No adapter explains the difference in {first_of(altered)}.")
    if found.missing:
        problems.append(f"The merged file lacks {first_of(found.missing)}.")
    if undecided and not doubts and not problems:
        doubts.append(f"Rounding could hide or mimic a fault in {first_of(undecided)}.")
        if is_calibrated:
            doubts[-1] += " The merge was calibrated, so its effect on a text says more than its weights do."
        elif any(pair.base.bits < min(16, pair.merged.bits) for pair in found.touched):
            doubts[-1] += " If the merge started from a finer model than this base, verify against that one."
    return Verification(
        ok=not problems,
        problems=problems,
        adapters=reports,
        tensors=[_tensor_report(tensor) for tensor in measured if tensor.pair.is_touched],
        intact=found.intact.total(),
        converted=[pair.name for pair, finding in judged if not pair.is_touched and not finding.is_altered],
        altered=altered,
        missing=found.missing,
        unmatched=bound.unmatched,
        warnings=options.worded([*bound.warnings, *tokenizer.warnings, *doubts]),
        seconds=time.perf_counter() - started,
        effect=effect,
        conclusive=bool(problems) or not doubts,
        misapplied=[pair.name for pair, finding in judged if finding.faults],
        undecided=undecided,
    )


def _reference(bound: Bound, pair: Pair, threads: int) -> _core.TensorResult | None:
    """The figures of a plain rounding of a replaced tensor's new values."""
    if not pair.is_replaced:
        return None
    try:
        return bound.model.run([pair.merging_task()], rounding="nearest", mode="sample", threads=threads).tensors[0]
    except LorabakeError:  # the type cannot be written, or needs an importance matrix
        return None


def _judge_tensors(measured: Sequence[Measurement], found: Comparison, limits: Limits) -> list[Finding]:
    """In the order of `measured`: the touched tensors, the retyped ones, and the requantized."""
    first, second = len(found.touched), len(found.touched) + len(found.retyped)
    touched, retyped, requantized = measured[:first], measured[first:second], measured[second:]
    added_to = [tensor for tensor in touched if not tensor.pair.is_replaced]
    origin = Origin(may_start_from_original(added_to), may_be_from_bf16(added_to))
    findings = [judge(tensor, limits, origin) for tensor in touched]
    origin = Origin(origin.may_have_base_noise and may_start_from_original(retyped))
    findings += [judge(tensor, limits, origin) for tensor in retyped]
    # Other quants for the same values are the work of another quantizer, which leaves its mark on most tensors.
    counts, is_all_anew = Counter(pair.base.type for pair in found.requantized), is_requantized(touched)
    for tensor in requantized:
        type_name = tensor.pair.base.type
        is_anew = is_all_anew and counts[type_name] >= found.intact[type_name] and is_requantized([tensor])
        findings.append(judge(tensor, limits, Origin(True)) if is_anew else Finding(is_altered=True))
    return findings


def _judge_adapter(
    index: int, report: AdapterReport, share: _core.Share, judged: _Judged, limits: Limits
) -> tuple[AdapterReport, list[str]]:
    """Its report, which says "lost" or "doubled" only where that is a problem, and its problems."""
    strengths = [
        finding.strengths[index]
        for pair, finding in judged
        if index in finding.strengths and not (pair.is_replaced and pair.merged.bits < 16)
    ]  # the tensors that `share` is from
    problems = []
    if share.kept is not None and strengths:
        if fault := pooled(share.kept, share.standard_error or 0, strengths).fault(limits):
            word = "doubled" if report.verdict == "doubled" else fault
            problems.append(f"{report.name} is {word}: the file holds {share.kept:.2f} times its change.")
            report = replace(report, verdict="lost") if fault == "lost" else report
        elif report.verdict != "present":
            report = replace(report, verdict="inconclusive")
    places = defaultdict(list)
    for pair, finding in judged:
        if index in finding.faults:
            places[finding.faults[index]].append(pair.name)
    for fault, names in places.items():
        problems.append(f"{report.name} is {fault} {'of' if fault.endswith('rows') else 'in'} {first_of(names)}.")
    return report, problems


def _adds_modules(bound: Bound, index: int) -> bool:
    adapter = bound.adapters[index]
    return bool(adapter.request.strength and adapter.resolved.new_tensors)


def _tensor_report(tensor: Measurement) -> TensorReport:
    base, merged = stored(tensor.pair.base.tensor), stored(tensor.pair.merged.tensor)
    file = Path(merged.source.label).name
    return TensorReport(file, base.name, base.type, merged.type, tensor.result.share.kept, tensor.result.noise)
