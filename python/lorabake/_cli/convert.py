"""`lorabake convert`."""

from argparse import Namespace
from dataclasses import asdict

from lorabake._base.terminal import size
from lorabake._base.text import counted
from lorabake._cli import inputs
from lorabake._cli.console import Console
from lorabake._cli.report_tables import show_unmatched, show_written
from lorabake._tools.convert.adapter import convert_adapter


def run(flags: Namespace, console: Console) -> int:
    result = convert_adapter(
        inputs.adapters(flags),
        inputs.optional_models(flags),
        flags.output,
        type=flags.type,
        name_map=flags.name_map,
        skip_unmatched=flags.skip_unmatched,
        overwrite=flags.overwrite,
    )
    console.result(asdict(result))
    if console.wants_summary:
        show_unmatched(result.unmatched, console.out, console.verbose)
        details = f"({size(result.bytes_out)}): {counted(result.tensors, 'tensor')}, as {result.format}"
        show_written(result.output, details, console.out)
    return 0
