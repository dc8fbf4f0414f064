"""The default command."""

from argparse import Namespace
from collections import Counter

from lorabake._api.apply_lora import merge_files
from lorabake._base.reports import Report
from lorabake._base.terminal import Styled, Terminal, Text, duration, size
from lorabake._base.text import counted
from lorabake._cli import inputs
from lorabake._cli.console import Console
from lorabake._cli.report_tables import (
    adapter_rows,
    effect_rows,
    show_tensors,
    show_unmatched,
    show_written,
    type_change,
)


def run(flags: Namespace, console: Console) -> int:
    models, adapters = inputs.models(flags), inputs.adapters(flags)
    report = merge_files(models, adapters, flags.output, inputs.options(flags, console.progress))
    console.result(report.to_dict())
    if console.wants_summary:
        _show(report, console.out, console.verbose)
    return 0


def _show(report: Report, out: Terminal, verbose: bool) -> None:
    if verbose:
        show_tensors(report.tensors, out)
    rows: list[list[Text]] = [[Styled("model", "dim"), f"{report.model_name} ({report.family})"]]
    for adapter in report.adapters:
        rows += adapter_rows(adapter)
    rows.append([Styled("changed", "dim"), _changes(report)])
    if report.backend != "cpu":
        rows.append([Styled("backend", "dim"), report.backend])
    out.table(rows + effect_rows(report.effect))
    show_unmatched(report.unmatched, out, verbose)
    sizes = size(report.bytes_out)
    if sizes != size(report.bytes_in):
        sizes += f", from {size(report.bytes_in)}"
    if report.dry_run:
        out.line(Styled("Dry run: ", "yellow"), "would write ", Styled(str(report.output), "bold"), f" ({sizes})")
    else:
        show_written(report.output, f"({sizes}) in {duration(report.seconds)}", out)


def _changes(report: Report) -> str:
    kinds = Counter((tensor.type_in, tensor.type_out) for tensor in report.tensors)
    words = [(f"{count:,} " if len(kinds) > 1 else "") + type_change(*kind) for kind, count in kinds.most_common()]
    if not words:
        return "no tensors"
    rounding = "calibrated" if report.effect else report.rounding
    return f"{counted(len(report.tensors), 'tensor')} ({', '.join(words)}), {rounding} rounding"
