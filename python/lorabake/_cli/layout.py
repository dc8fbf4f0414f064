"""`lorabake layout`."""

from argparse import Namespace
from dataclasses import asdict

from lorabake._base.terminal import size
from lorabake._base.text import counted
from lorabake._cli import inputs
from lorabake._cli.console import Console
from lorabake._cli.report_tables import show_written
from lorabake._tools.convert.layout import write_layout


def run(flags: Namespace, console: Console) -> int:
    result = write_layout(inputs.models(flags), flags.output, flags.name_map, flags.overwrite)
    console.result(asdict(result))
    if console.wants_summary:
        details = f"({size(result.bytes_out)}): {counted(result.parameters, 'parameter')} of {result.family}"
        show_written(result.output, details, console.out)
    return 0
