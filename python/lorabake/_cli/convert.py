"""`lorabake convert`."""

from argparse import Namespace
from dataclasses import asdict

from lorabake._base.text import counted
from lorabake._cli import inputs
from lorabake._cli.console import Console
from lorabake._cli.report_tables import show_unmatched, show_written
from lorabake._cli.terminal import size
from lorabake._tools.convert.adapter import convert_adapter


def run(options: Namespace, console: Console) -> int:
    result = convert_adapter(
        inputs.adapters(options),
        inputs.optional_models(options),
        options.output,
        type=options.type,
        name_map=options.name_map,
        skip_unmatched=options.skip_unmatched,
        overwrite=options.force,
    )
    console.result(asdict(result))
    if console.wants_summary:
        show_unmatched(result.unmatched, console.out, console.verbose)
        details = f"({size(result.bytes_out)}): {counted(result.tensors, 'tensor')}, as {result.format}"
        show_written(result.output, details, console.out)
    return 0
