"""The `lorabake` command, for programs that call it in their own process."""

import sys

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: "Sequence[str] | None" = None) -> int:
    """Runs the command and returns its exit status."""
    # Every import waits until here, where a Ctrl-C during it leaves no traceback.
    try:
        from lorabake._cli.signals import StopSignals

        with StopSignals() as signals:
            from lorabake._cli.main import run_command

            return run_command(arguments, signals)
    except (KeyboardInterrupt, RuntimeError) as error:  # before 3.12, the second wraps one in a class's creation
        if not isinstance(error.__cause__ or error, KeyboardInterrupt):
            raise
        print("error: Interrupted.", file=sys.stderr)
        return 130
    except MemoryError:
        print("error: Out of memory.", file=sys.stderr)
        return 1
