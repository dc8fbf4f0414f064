"""`lorabake convert`."""

from argparse import Namespace
from dataclasses import asdict

from lorabake._convert.adapter import convert_adapter
from lorabake._wording import counted
from lorabake.cli import _inputs
from lorabake.cli._console import Console
from lorabake.cli._report_tables import show_unmatched, show_written
from lorabake.cli._terminal import size


def run(options: Namespace, console: Console) -> int:
    result = convert_adapter(
        _inputs.adapters(options),
        _inputs.optional_models(options),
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
