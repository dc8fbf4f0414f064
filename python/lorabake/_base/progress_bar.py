"""One line that shows bytes, rate and time left. Importing a library for it would outlast a small merge."""

import sys
import time
from typing import TYPE_CHECKING

from lorabake._base.errors import LorabakeError
from lorabake._base.terminal import Styled, Terminal, duration, size

if TYPE_CHECKING:
    from lorabake._base.reports import Progress, ProgressCallback

_ROOM_FOR_FIGURES = 58
_LONGEST_BAR = 32
_SECONDS_BEFORE_ESTIMATE = 0.2
_SECONDS_BETWEEN_UPDATES = 0.1
_STAGES_IN_TOKENS = ("running", "measuring")


def as_callback(progress: "ProgressCallback | bool | None") -> "ProgressCallback | None":
    """A caller's `progress`. True is a bar on stderr, which is gone at the end of each stage."""
    if progress is None or progress is False:
        return None
    if callable(progress):
        return progress
    if progress is not True:
        raise LorabakeError(
            "invalid_argument", f"`progress` must be a function, or True for a bar, not {progress!r:.60}."
        )
    bar, throttle = ProgressBar(Terminal(sys.stderr)), Throttle()

    def show(event: "Progress") -> None:
        if throttle.passes(event):
            bar.draw(event)
        if event.done >= event.total:
            bar.clear()

    return show


class Throttle:
    """Passes the first and last event of each stage, and ten a second between them."""

    def __init__(self) -> None:
        self._stage, self._moment = "", 0.0

    def passes(self, event: "Progress") -> bool:
        now = time.monotonic()
        if event.stage == self._stage and event.done < event.total and now - self._moment < _SECONDS_BETWEEN_UPDATES:
            return False
        self._stage, self._moment = event.stage, now
        return True


class ProgressBar:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._stage: str | None = None
        self._start = (0.0, 0)  # the time and the bytes done when this stage was first seen

    def draw(self, event: "Progress") -> None:
        stage, done, total, now = event.stage, event.done, event.total, time.monotonic()
        if stage != self._stage or done < self._start[1]:
            self._stage, self._start = stage, (now, done)
        label = Styled(f"{stage.capitalize()} ", "bold")
        if not total:
            self._terminal.redraw(label)
            return
        width = min(max(self._terminal.width - len(label.text) - _ROOM_FOR_FIGURES, 0), _LONGEST_BAR)
        self._terminal.redraw(
            label,
            Styled(self._terminal.bar(done / total, width), "cyan"),
            f" {done / total:4.0%}  {self._amount(done)} of {self._amount(total)}",
            Styled(self._estimate(done, total, now), "dim"),
        )

    def clear(self) -> None:
        if self._stage is not None:
            self._stage = None
            self._terminal.redraw()

    def _amount(self, count: float) -> str:
        return f"{count:,.0f} tok" if self._stage in _STAGES_IN_TOKENS else size(count)

    def _estimate(self, done: int, total: int, now: float) -> str:
        seconds, advance = now - self._start[0], done - self._start[1]
        if seconds < _SECONDS_BEFORE_ESTIMATE or not advance:
            return ""
        rate = advance / seconds
        return f"  {self._amount(rate)}/s  {duration(max(round((total - done) / rate), 1))} left"
