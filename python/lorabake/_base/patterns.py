"""Other people's regular expressions, compiled and matched in bounded time and memory."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._base.text import quoted

MAX_LENGTH = 2000
MAX_UNROLLED_LENGTH = 200_000  # of all that share a budget; a character takes about 100 bytes once compiled
MAX_SECONDS = 1.0  # of processor time
_SECONDS_PER_NAME = 1e-4  # on top, so that the size of a model alone never exhausts the limit

_COUNTED_REPEAT = re.compile(r"\{(\d{0,9})(?:,\d*)?\}")
# Where `regex` reads more than `re` does, or could hide repeats: any "(?" but groups, look-arounds and "i", and so on.
_OTHER_SYNTAX = re.compile(r"\(\?(?![:=!]|<[=!]|P<|i[:)])|\(\*|\{|\[:")


class ExpressionError(ValueError):
    """A pattern that is invalid or past a limit. Its text continues "The pattern P ..."."""


class Budget:
    """What some expressions may cost together, over all the names that they are tried on."""

    def __init__(self) -> None:
        self._unrolled_length = 0
        self._seconds_left = MAX_SECONDS
        self._deadline = 0.0

    @property
    def is_spent(self) -> bool:
        return self._seconds_left < 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Charges the block's time to the budget. One block spans all the work on one name."""
        self._deadline = time.thread_time() + self._seconds_left + _SECONDS_PER_NAME
        yield
        self._seconds_left = min(self._deadline - time.thread_time(), MAX_SECONDS)

    def compile(self, pattern: str, template: str = "{}") -> Any:
        # Unlike `re`, it can give up after a time.
        import regex  # type: ignore[import-untyped, unused-ignore]

        check_length(pattern)
        if _OTHER_SYNTAX.search(_COUNTED_REPEAT.sub("", pattern)):
            raise ExpressionError("uses flags or other extensions, which are not supported")
        self._unrolled_length += len(pattern) * _most_copies(pattern)
        if self._unrolled_length > MAX_UNROLLED_LENGTH:
            raise ExpressionError(f"is over the limit of {MAX_UNROLLED_LENGTH:,} characters, with all repeats counted")
        try:
            return regex.compile(template.format(pattern), regex.VERSION0, cache_pattern=False)
        except Exception:  # besides its own error, its parser lets several of Python's through
            raise ExpressionError("is not a valid regular expression") from None

    def finds(self, compiled: Any, name: str) -> bool:
        try:
            if (seconds := self._deadline - time.thread_time()) > 0:
                return compiled.search(name, timeout=seconds) is not None
        except (TimeoutError, MemoryError):
            pass
        raise ExpressionError(f"takes too long to match (the limit is {MAX_SECONDS:g} s for all names)")


class BoundedPattern:
    """A user's expression, to search tensor names for in bounded time. A bad one raises `ValueError` or `re.error`."""

    def __init__(self, pattern: str) -> None:
        check_length(pattern)
        try:
            re.compile(pattern)  # for its messages, and since it does not unroll repeats
        except (RecursionError, OverflowError) as error:
            raise re.error(str(error)) from None
        self.pattern = pattern
        self._budget = Budget()

    @cached_property
    def _compiled(self) -> Any:
        return self._budget.compile(self.pattern)

    def search(self, name: str) -> bool:
        try:
            with self._budget.running():
                return self._budget.finds(self._compiled, name)
        except ExpressionError as error:
            message = f"The rule {quoted(self.pattern)} {error}. Write a simpler one."
            raise LorabakeError("invalid_argument", message) from None


def check_length(pattern: str) -> None:
    if len(pattern) > MAX_LENGTH:
        raise ExpressionError(f"is longer than {MAX_LENGTH:,} characters")


def _most_copies(pattern: str) -> int:
    """A bound on how often compiling copies the pattern: it unrolls each repeat to its least count, and once more."""
    counted = math.prod(int(least or 0) + 1 for least in _COUNTED_REPEAT.findall(pattern))
    return counted << pattern.count(")+")
