"""From a command line to an exit status.

A command's module is imported once its arguments are known to be sound, so `--help` and `--version` load no core.
"""

import atexit
import contextlib
import gc
import importlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType

from lorabake._base.errors import LorabakeError, errors_worded_for
from lorabake._cli.console import EXIT_BY_SIGNAL, EXIT_FAILURE, EXIT_USAGE, Console
from lorabake._cli.parser import build_parser, split_command


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    if arguments is None:
        _spare_collections()
    command, rest = split_command(sys.argv[1:] if arguments is None else arguments)
    console = Console.for_arguments(rest)
    try:
        with _signals_interrupt(), errors_worded_for("command"):
            return _run(command, rest, console)
    except KeyboardInterrupt as interrupt:
        console.error(LorabakeError("cancelled", "Interrupted."))
        return EXIT_BY_SIGNAL + (interrupt.number if isinstance(interrupt, _Interrupt) else signal.SIGINT)
    except LorabakeError as error:
        console.error(error)
        return EXIT_USAGE if error.code == "invalid_argument" else EXIT_FAILURE
    except BrokenPipeError:
        console.abandon_output()
    except OSError as error:
        console.error(LorabakeError("io_error", str(error)))
    except ImportError as error:  # the core refuses to load on a processor that it was not built for
        console.error(LorabakeError("unsupported", str(error)))
    except MemoryError:
        console.error(LorabakeError("out_of_memory", "Out of memory. Try fewer --threads."))
    return EXIT_FAILURE


def _spare_collections() -> None:
    """For a process of our own: its tables live to the end, and searching them for cycles is a fifth of a dry run."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _run(command: str, arguments: Sequence[str], console: Console) -> int:
    try:
        flags = build_parser(command).parse_args(arguments)
    except SystemExit:  # --help or --version; the parser raises its errors as LorabakeError
        return 0
    console.quiet, console.verbose = flags.quiet, flags.verbose
    status: int = importlib.import_module(f"lorabake._cli.{command}").run(flags, console)
    return status


class _Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _is_unwinding() -> bool:
    """A flag would not do: Python drops an exception that is raised in a finaliser, and the run then goes on."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, _Interrupt):
        error = error.__context__
    return error is not None


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Makes every request to stop unwind as Ctrl-C does, so that the unfinished output is removed."""
    known = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    # A signal that our parent ignores (nohup) stays ignored, and only the main thread may set handlers.
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in known if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)]

    def interrupt(number: int, _frame: FrameType | None) -> None:
        if not _is_unwinding():  # an impatient second signal must not cut the clean-up short
            raise _Interrupt(number)

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
