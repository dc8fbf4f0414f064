"""No input stays open after a call, even if a traceback or a cache still holds its tensors.

On Windows an open file cannot be replaced, and that is how trainers save an adapter.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from lorabake._core import Source, SourceGroup

_group: ContextVar[SourceGroup | None] = ContextVar("open_inputs", default=None)


def input_group() -> SourceGroup | None:
    """For the core to put the files in that it opens."""
    return _group.get()


def open_input(path: Path) -> Source:
    """Opens a file, which the innermost `closing_inputs` closes."""
    source = Source.file(str(path))
    if group := _group.get():
        group.add(source)
    return source


@contextmanager
def closing_inputs(group: SourceGroup | None = None, *, only_on_error: bool = False) -> Iterator[None]:
    """The inputs opened in the block join `group`, which is closed at its end. A later read opens its file again."""
    group = group or SourceGroup()
    token, closes = _group.set(group), True
    try:
        yield
        closes = not only_on_error
    finally:
        _group.reset(token)
        if closes:
            group.close()
