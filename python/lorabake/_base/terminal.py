"""Text for people: colour, columns and units. Names come from strangers, so all text passes through `printable`."""

import errno
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TextIO

from lorabake._base.text import printable

Style = Literal["plain", "bold", "dim", "red", "green", "yellow", "cyan"]

_STYLE_CODES: Mapping[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_WIDEST_COLUMN = 160  # one overlong cell must not pad every other row
_CLOSED = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EINVAL)  # the last is how Windows tells of a pipe
_EIGHTHS = " ▏▎▍▌▋▊▉█"


class Styled(NamedTuple):
    text: str
    style: Style


Text = str | Styled


def _styled(text: Text) -> Styled:
    return text if isinstance(text, Styled) else Styled(text, "plain")


def _length(text: Text) -> int:
    return len(printable(_styled(text).text))


class Terminal:
    """A stream that people read, which may or may not be a terminal."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream = stream or io.StringIO()  # a process may be started without one
        self._encoding = stream.encoding or "utf-8"
        self.is_closed = False
        self.has_unicode = self._encoding.lower().startswith("utf")
        self.is_interactive = stream.isatty() and os.environ.get("TERM") != "dumb"
        # Windows' old console prints escape codes as they are; Windows Terminal sets WT_SESSION, and shells TERM.
        obeys_codes = os.name != "nt" or "WT_SESSION" in os.environ or "TERM" in os.environ
        self._has_colour = self.is_interactive and obeys_codes and not os.environ.get("NO_COLOR")

    @property
    def width(self) -> int:
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        except (OSError, ValueError):
            return 100

    def line(self, *parts: Text) -> None:
        self.write("".join(map(self._render, parts)) + "\n")

    def redraw(self, *parts: Text) -> None:
        """Replaces the current line, and blanks it if given nothing. The text is cut so that it never wraps."""
        room = self.width - 1
        drawn = ""
        for text, style in map(_styled, parts):
            fitting = printable(text)[:room]
            drawn += self._render(Styled(fitting, style))
            room -= len(fitting)
        self.write(f"\r{drawn}{' ' * room}\r")

    def table(self, rows: Sequence[Sequence[Text]], align: str = "", indent: int = 2) -> None:
        """Rows of equal length in columns. `align` has ">" at the index of each column that is set to the right."""
        widths = [min(max(map(_length, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
        for row in rows:
            parts: list[Text] = [" " * indent]
            for index, cell in enumerate(row):
                padding = " " * (widths[index] - _length(cell))
                parts += [padding, cell, "  "] if align[index : index + 1] == ">" else [cell, padding, "  "]
            while parts and not _styled(parts[-1]).text.strip():
                parts.pop()
            self.line(*parts)

    def bar(self, fraction: float, width: int) -> str:
        """Exactly `width` characters, of which `fraction` are filled."""
        whole, rest = divmod(round(min(max(fraction, 0.0), 1.0) * width * 8), 8)
        if not self.has_unicode:
            return ("#" * whole).ljust(width)
        return (_EIGHTHS[8] * whole + _EIGHTHS[rest].strip()).ljust(width)

    def _render(self, part: Text) -> str:
        text, style = _styled(part)
        if self._has_colour and style != "plain":
            return f"\x1b[{_STYLE_CODES[style]}m{printable(text)}\x1b[0m"
        return printable(text)

    def write(self, text: str) -> None:
        """Writes text that is safe as it is. Once the reader has gone, text is dropped: the work does not need it."""
        try:
            self._stream.write(text.encode(self._encoding, "backslashreplace").decode(self._encoding))
            self._stream.flush()
        except OSError as error:
            if error.errno not in _CLOSED:
                raise
            self.is_closed = True
            # Python's last flush would fail too, and change the exit status.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123 (spares an import)
                os.dup2(nowhere.fileno(), self._stream.fileno())


def size(count: float) -> str:
    """Bytes in decimal units, as download pages give them."""
    return _with_unit(count, ("B", "kB", "MB", "GB", "TB"), " ")


def large_number(count: float) -> str:
    return _with_unit(count, ("", "K", "M", "B", "T"), "")


def _with_unit(count: float, units: Sequence[str], separator: str) -> str:
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / 1000, power + 1
    return f"{count:.3g}{separator}{units[power]}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g} s" if seconds >= 0.1 else f"{seconds:.2f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s"


def percentage(fraction: float | None, digits: int = 0) -> str:
    return "-" if fraction is None else f"{fraction:.{digits}%}"
