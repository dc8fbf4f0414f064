"""One line that shows bytes, rate and time left. Importing a library for it would outlast a small merge."""

from lorabake._cli.terminal import Styled, Terminal, duration, size

_ROOM_FOR_FIGURES = 58
_LONGEST_BAR = 32
_SECONDS_BEFORE_ESTIMATE = 0.2
_STAGES_IN_TOKENS = ("running", "measuring")


class ProgressBar:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._stage: str | None = None
        self._start = (0.0, 0)  # the time and the bytes done when this stage was first seen

    def draw(self, stage: str, done: int, total: int, now: float) -> None:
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
