"""`lorabake layout`."""

from argparse import Namespace
from dataclasses import asdict

from lorabake._convert.layout import write_layout
from lorabake._wording import counted
from lorabake.cli import _inputs
from lorabake.cli._console import Console
from lorabake.cli._report_tables import show_written
from lorabake.cli._terminal import size


def run(options: Namespace, console: Console) -> int:
    result = write_layout(_inputs.models(options), options.output, options.name_map, options.force)
    console.result(asdict(result))
    if console.wants_summary:
        details = f"({size(result.bytes_out)}): {counted(result.parameters, 'parameter')} of {result.family}"
        show_written(result.output, details, console.out)
    return 0
