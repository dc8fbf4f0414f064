"""Makes every request to stop unwind as Ctrl-C does, so that the unfinished output is removed."""

import signal
import sys
from types import FrameType


class _Interrupt(KeyboardInterrupt):
    pass


class StopSignals:
    """Notes a signal that comes during its block, and raises it only while it `is_armed`.

    Imports run unarmed: they turn an exception into another, or print and drop it.
    """

    def __init__(self) -> None:
        self.received: int | None = None  # the first
        self.is_armed = False
        names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
        self._previous = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}

    def __enter__(self) -> "StopSignals":
        try:
            for number, handler in self._previous.items():
                if handler not in (signal.SIG_IGN, None):  # one that our parent ignores (nohup) stays ignored
                    signal.signal(number, self._handle)
        except ValueError:  # only the main thread may set handlers
            self._previous = {}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            if handler is not None:
                signal.signal(number, handler)

    def arm(self) -> None:
        """Raises a signal that has come already, too."""
        self.is_armed = True
        if self.received:
            raise _Interrupt

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.received = self.received or number
        if self.is_armed and not _is_unwinding():  # an impatient second signal must not cut the clean-up short
            raise _Interrupt


def _is_unwinding() -> bool:
    """A flag would not do: Python drops an exception that is raised in a finaliser, and the run then goes on."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, _Interrupt):
        error = error.__context__
    return error is not None
