"""Where a command's words go. Results go to stdout, as text, one JSON document or JSON lines; the rest to stderr."""

import contextlib
import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from lorabake._base.errors import LorabakeError
from lorabake._base.progress_bar import ProgressBar, Throttle
from lorabake._base.terminal import Styled, Terminal
from lorabake._base.text import displayable

if TYPE_CHECKING:
    from lorabake._base.reports import Progress

Mode = Literal["text", "json", "events"]

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_BY_SIGNAL = 128  # plus the signal's number, as shells report it


class Console:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.quiet = False
        self.verbose = False
        self.out = Terminal(sys.stdout)
        self._err = Terminal(sys.stderr)
        self._bar = ProgressBar(self._err)
        self._throttle = Throttle()

    @classmethod
    def for_arguments(cls, arguments: Sequence[str]) -> "Console":
        """Decided before parsing, since a program that asks for JSON wants its usage errors in JSON too."""
        return cls("events" if "--events" in arguments else "json" if "--json" in arguments else "text")

    @property
    def wants_summary(self) -> bool:
        return self.mode == "text" and not self.quiet

    def progress(self, event: "Progress") -> None:
        """Shows the event. A program that has stopped reading events has cancelled the run."""
        if not self._throttle.passes(event):
            return
        if self.mode == "events":
            counts = {"done": event.done, "total": event.total}
            self._print_json({"event": "progress", "stage": event.stage, "tensor": event.tensor, **counts})
            if self.out.is_closed:
                raise BrokenPipeError
        elif self._err.is_interactive and not self.quiet:
            self._bar.draw(event)

    def result(self, report: Mapping[str, Any]) -> None:
        """Shows the report's warnings, and hands the whole of it to a program that asked."""
        self._bar.clear()
        self._warn(report.get("warnings", ()))
        if self.mode == "events":
            self._print_json({"event": "report", "report": report})
        elif self.mode == "json":
            self._print_json(report, indent=2)

    def error(self, error: LorabakeError) -> None:
        details = {"code": error.code, "message": error.message}
        with contextlib.suppress(OSError):  # after a hang-up there is nobody to tell
            self._bar.clear()
            self.complain(error.message)
            if self.mode == "events":
                self._print_json({"event": "error", **details})
            elif self.mode == "json":
                self._print_json({"error": details}, indent=2)

    def complain(self, message: str) -> None:
        self._message(Styled("error: ", "red"), message)

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if self.mode == "events":
                self._print_json({"event": "warning", "message": warning})
            else:
                self._message(Styled("warning: ", "yellow"), warning)

    def _message(self, label: Styled, message: str) -> None:
        lines = [displayable(message)]
        if self._err.is_interactive:
            width = max(self._err.width - len(label.text) - 1, 40)
            wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
            lines = wrapper.wrap(lines[0]) or lines
        first, *rest = lines
        self._err.line(label, first)
        for line in rest:
            self._err.line(" " * len(label.text), line)

    def _print_json(self, document: Mapping[str, Any], indent: int | None = None) -> None:
        # ASCII with escapes: readable in any locale, and free of control codes. JSON has no NaN, so that becomes null.
        finite = json.loads(json.dumps(document), parse_constant=lambda _name: None)
        self.out.write(json.dumps(finite, indent=indent) + "\n")
