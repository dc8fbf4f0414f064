"""`lorabake verify`."""

from argparse import Namespace

from lorabake._base.reports import Verification
from lorabake._base.terminal import Styled, Terminal, percentage
from lorabake._base.text import counted
from lorabake._cli import inputs
from lorabake._cli.console import EXIT_FAILURE, Console
from lorabake._cli.report_tables import adapter_rows, effect_rows, show_list, show_tensors, show_unmatched
from lorabake._tools.verify import verify_files


def run(flags: Namespace, console: Console) -> int:
    models, adapters = inputs.models(flags), inputs.adapters(flags)
    result = verify_files(models, adapters, flags.merged, inputs.options(flags, console.progress))
    console.result(result.to_dict())
    if console.wants_summary:
        _show(result, flags.merged, console.out, console.verbose)
    for problem in result.problems:
        console.complain(problem)
    return 0 if result.ok else EXIT_FAILURE


def _show(result: Verification, merged: str, out: Terminal, verbose: bool) -> None:
    if verbose:
        show_tensors(result.tensors, out)
    rows = [row for adapter in result.adapters for row in adapter_rows(adapter)]
    noises = sorted(tensor.noise for tensor in result.tensors if tensor.noise is not None)
    if noises:
        median, largest = percentage(noises[len(noises) // 2], 2), percentage(noises[-1], 2)
        rows.append([Styled("noise", "dim"), f"{median} of the weights in the median tensor, {largest} at most"])
    converted = f", {len(result.converted):,} converted" if result.converted else ""
    rows.append(
        [Styled("the rest", "dim"), f"{counted(result.intact, 'tensor')} byte for byte as in the base{converted}"]
    )
    out.table(rows + effect_rows(result.effect))
    show_list("tensor", "changed, though not by these adapters", result.altered, out, verbose)
    show_list("tensor", "with too little or too much of a change", result.misapplied, out, verbose)
    show_list("tensor", "in which rounding could hide or mimic a fault", result.undecided, out, verbose)
    show_list("tensor", "missing", result.missing, out, verbose)
    show_unmatched(result.unmatched, out, verbose)
    if not result.ok:
        return
    if result.conclusive:
        out.line(
            Styled("Verified ", "green"), Styled(merged, "bold"), ": its weights hold the adapters, to within rounding"
        )
    else:
        out.line(Styled("Inconclusive: ", "yellow"), "no fault in ", Styled(merged, "bold"), ", but no proof either")
