"""A config's regular expressions, matched as PEFT matches them, but in bounded time."""

import re
from collections.abc import Collection, Iterator
from itertools import accumulate, islice
from typing import Any, NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.patterns import MAX_SECONDS, Budget, ExpressionError, check_length
from lorabake._base.text import quoted

MAX_PATTERNS = 50_000
MAX_TOTAL_LENGTH = 2_000_000

_PLAIN_PATH = re.compile(r"(\^?)([\w.\0-]+)\$?")


class _PlainPath(NamedTuple):
    """A pattern of word characters and dots. Converters write one for each of thousands of modules."""

    text: str
    wildcards: tuple[int, ...]  # the places of its unescaped dots, which match any character
    is_pinned: bool


def _as_plain_path(pattern: str) -> _PlainPath | None:
    # A NUL stands in for each escaped dot.
    match = _PLAIN_PATH.fullmatch(pattern.replace(r"\-", "-").replace(r"\.", "\0"))
    if not match or "\0" in pattern:
        return None
    wildcards = tuple(end - 1 for end in accumulate(len(word) + 1 for word in match[2].split(".")[:-1]))
    return _PlainPath(match[2].replace("\0", "."), wildcards, bool(match[1]))


class Patterns:
    """Each pattern must match the end of a module's path, from its start or from after a dot. The first one wins."""

    def __init__(self, patterns: Collection[str], label: str, budget: Budget) -> None:
        if len(patterns) > MAX_PATTERNS or sum(map(len, patterns)) > MAX_TOTAL_LENGTH:
            limits = f"{MAX_PATTERNS:,} patterns, or of {MAX_TOTAL_LENGTH:,} characters in all"
            raise LorabakeError("invalid_config", f"{label} is over the limit of {limits}.")
        self._label, self._budget = label, budget
        self._positions = {pattern: position for position, pattern in enumerate(patterns)}
        self._compiled: dict[str, Any] = {}
        self._expressions: list[str] = []
        # Plain paths are looked up rather than tried in turn.
        self._plain_paths: dict[_PlainPath, str] = {}
        self._wildcards_by_length: dict[int, set[tuple[int, ...]]] = {}
        with budget.running():
            for pattern in self._positions:
                self._add(pattern)
        self._check_time()

    def first_match(self, path: str) -> str | None:
        if not self._positions:
            return None
        with self._budget.running():
            matches = list(self._plain_matches(path))
            matches += islice((pattern for pattern in self._expressions if self._matches(pattern, path)), 1)
        self._check_time()
        return min(matches, key=self._positions.__getitem__, default=None)

    def _add(self, pattern: str) -> None:
        try:
            check_length(pattern)
        except ExpressionError as error:
            raise self._refusal(pattern, error) from None
        if plain := _as_plain_path(pattern):
            self._plain_paths.setdefault(plain, pattern)
            self._wildcards_by_length.setdefault(len(plain.text), set()).add(plain.wildcards)
        else:
            self._expressions.append(pattern)

    def _plain_matches(self, path: str) -> Iterator[str]:
        for start in (0, *(place + 1 for place, character in enumerate(path) if character == ".")):
            for wildcards in self._wildcards_by_length.get(len(path) - start, ()):
                characters = list(path[start:])
                for place in wildcards:
                    characters[place] = "."
                for is_pinned in {False, start == 0}:
                    if pattern := self._plain_paths.get(_PlainPath("".join(characters), wildcards, is_pinned)):
                        yield pattern

    def _matches(self, pattern: str, path: str) -> bool:
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = self._budget.compile(pattern, r"\A(?:(.*\.)?({})$)")
            return self._budget.finds(self._compiled[pattern], path)
        except ExpressionError as error:
            raise self._refusal(pattern, error) from None

    def _check_time(self) -> None:
        if self._budget.is_spent:
            message = f"{self._label} has too many patterns to match within the limit of {MAX_SECONDS:g} s."
            raise LorabakeError("invalid_config", message)

    def _refusal(self, pattern: str, error: ExpressionError) -> LorabakeError:
        message = f"{self._label}: the pattern {quoted(pattern)} {error}. Write the modules' names instead."
        return LorabakeError("invalid_config", message)
