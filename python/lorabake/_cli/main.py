"""From a command line to an exit status.

A command's module is imported once its arguments are known to be sound, so `--help` and `--version` load no core.
"""

import atexit
import gc
import importlib
import signal
import sys
from collections.abc import Sequence

from lorabake._base.errors import LorabakeError, errors_worded_for
from lorabake._cli.console import EXIT_BY_SIGNAL, EXIT_FAILURE, EXIT_USAGE, Console
from lorabake._cli.parser import build_parser, split_command
from lorabake._cli.signals import StopSignals


def run_command(arguments: Sequence[str] | None, signals: StopSignals) -> int:
    """Runs the command and returns its exit status."""
    if arguments is None:
        _spare_collections()
    command, rest = split_command(sys.argv[1:] if arguments is None else arguments)
    console = Console.for_arguments(rest)
    try:
        try:
            with errors_worded_for("command"):
                return _run(command, rest, console, signals)
        finally:
            signals.is_armed = False
    except (KeyboardInterrupt, Exception) as error:
        if signals.received or isinstance(error, KeyboardInterrupt):  # a library may have made another error of it
            console.error(LorabakeError("cancelled", "Interrupted."))
            return EXIT_BY_SIGNAL + (signals.received or signal.SIGINT)
        if isinstance(error, BrokenPipeError):  # the reader of the events has gone, before the output was written
            return EXIT_FAILURE
        if not (failure := _as_failure(error)):
            raise
        console.error(failure)
        return EXIT_USAGE if failure.code == "invalid_argument" else EXIT_FAILURE


def _as_failure(error: Exception) -> LorabakeError | None:
    """None for what can only be a fault of the program's."""
    if isinstance(error, LorabakeError):
        return error
    if isinstance(error, OSError):
        return LorabakeError("io_error", str(error))
    if isinstance(error, ImportError):  # the core refuses to load on a processor that it was not built for
        return LorabakeError("unsupported", str(error))
    if isinstance(error, MemoryError):
        return LorabakeError("out_of_memory", "Out of memory. Try fewer --threads.")
    return None


def _spare_collections() -> None:
    """For a process of our own: its tables live to the end, and searching them for cycles is a fifth of a dry run."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _run(command: str, arguments: Sequence[str], console: Console, signals: StopSignals) -> int:
    try:
        flags = build_parser(command).parse_args(arguments)
    except (SystemExit, BrokenPipeError):  # --help or --version, read or not; the parser's errors are LorabakeError
        console.out.write("")  # flushes what the parser printed
        return 0
    console.quiet, console.verbose = flags.quiet, flags.verbose
    module = importlib.import_module(f"lorabake._cli.{command}")
    from lorabake._base.open_inputs import closing_inputs  # these load the core
    from lorabake._models.hub import reporting_downloads

    signals.arm()
    with closing_inputs(), reporting_downloads(console.progress):
        status: int = module.run(flags, console)
    return status
