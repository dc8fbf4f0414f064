"""A config's regular expressions, matched as PEFT matches them, but in bounded time."""

import math
import re
import time
import warnings
from collections.abc import Iterable
from typing import Any

from lorabake._errors import LorabakeError
from lorabake.adapters._messages import quoted

MAX_PATTERN_LENGTH = 2000
MAX_REPEATS = 10_000  # the product of an expression's counted repeats, which compiling unrolls
MAX_SECONDS = 1.0  # of processor time, for all the expressions of one field
_SECONDS_PER_MODULE = 1e-4  # on top, so that the size of a model alone never exhausts the limit

_PLAIN_PATH = re.compile(r"[\w.-]+")
_COUNTED_REPEAT = re.compile(r"\{(\d*),?(\d*)\}")


class Patterns:
    """Each pattern must match the end of a module's path, from its start or from after a dot. The first one wins."""

    def __init__(self, patterns: Iterable[str], label: str) -> None:
        self._label = label
        self._seconds_left = MAX_SECONDS
        self._positions = {pattern: position for position, pattern in enumerate(patterns)}
        self._compiled: dict[str, Any] = {}
        # Converters write a plain path for each of thousands of modules, so those are looked up, not tried in turn.
        # A dot matches any character: for each length, the sets of places where some path has its dots.
        self._dots_by_length: dict[int, set[tuple[int, ...]]] = {}
        self._expressions: list[str] = []
        for pattern in self._positions:
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise self._refusal(pattern, f"is longer than {MAX_PATTERN_LENGTH} characters")
            if _PLAIN_PATH.fullmatch(pattern):
                dots = tuple(place for place, character in enumerate(pattern) if character == ".")
                self._dots_by_length.setdefault(len(pattern), set()).add(dots)
            else:
                self._expressions.append(pattern)

    def first_match(self, path: str) -> str | None:
        if not self._positions:
            return None
        deadline = time.thread_time() + self._seconds_left + _SECONDS_PER_MODULE
        matches = self._plain_matches(path, deadline)
        for pattern in self._expressions:
            if self._matches(pattern, path, deadline):
                matches.append(pattern)
                break
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise self._too_many()
        return min(matches, key=self._positions.__getitem__, default=None)

    def _plain_matches(self, path: str, deadline: float) -> list[str]:
        matches = []
        for length, dot_sets in self._dots_by_length.items():
            start = len(path) - length
            if start != 0 and (start < 0 or path[start - 1] != "."):
                continue
            for dots in dot_sets:
                characters = list(path[start:])
                for place in dots:
                    characters[place] = "."
                if (ending := "".join(characters)) in self._positions and _PLAIN_PATH.fullmatch(ending):
                    matches.append(ending)
            if time.thread_time() > deadline:
                raise self._too_many()
        return matches

    def _matches(self, pattern: str, path: str, deadline: float) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = self._compile(pattern)
        try:
            if (seconds := deadline - time.thread_time()) > 0:
                return self._compiled[pattern].match(path, timeout=seconds) is not None
        except (TimeoutError, MemoryError):
            pass
        raise self._refusal(pattern, f"takes too long to match (the limit is {MAX_SECONDS:g} s for all patterns)")

    def _compile(self, pattern: str) -> Any:
        # Unlike `re`, it can give up after a time.
        import regex  # type: ignore[import-untyped, unused-ignore]

        counts = (max(int(low or 1), int(high or 1), 1) for low, high in _COUNTED_REPEAT.findall(pattern))
        if math.prod(counts) > MAX_REPEATS:
            raise self._refusal(pattern, f"asks for over {MAX_REPEATS:,} repeats")
        expression = rf"(.*\.)?({pattern})$"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                re.compile(expression)  # admits only PEFT's dialect
                return regex.compile(expression, cache_pattern=False)
        except (re.error, regex.error, RecursionError, OverflowError, ValueError):
            raise self._refusal(pattern, "is not a valid regular expression") from None

    def _refusal(self, pattern: str, reason: str) -> LorabakeError:
        message = f"{self._label}: the pattern {quoted(pattern)} {reason}. Write the modules' names instead."
        return LorabakeError("invalid_config", message)

    def _too_many(self) -> LorabakeError:
        return LorabakeError("invalid_config", f"{self._label} has too many patterns to match in {MAX_SECONDS:g} s.")
