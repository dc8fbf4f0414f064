"""A config's regular expressions, matched as PEFT matches them, but in bounded time."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from lorabake._errors import LorabakeError
from lorabake._wording import quoted

MAX_PATTERN_LENGTH = 2000
MAX_PATTERNS = 50_000
MAX_TOTAL_LENGTH = 2_000_000
MAX_UNROLLED_LENGTH = 500_000  # of all expressions; a character takes about 100 bytes once compiled
MAX_SECONDS = 1.0  # of processor time, for all the expressions of one field
_SECONDS_PER_MODULE = 1e-4  # on top, so that the size of a model alone never exhausts the limit

_PLAIN_PATH = re.compile(r"(\^?)((?:[\w.-]|\\[.-])+)\$?")
_COUNTED_REPEAT = re.compile(r"\{(\d{0,9})(?:,\d*)?\}")
# Where `regex` reads more than `re` does, or could hide repeats: any "(?" but groups and look-arounds, and the like.
_OTHER_SYNTAX = re.compile(r"\(\?(?![:=!]|<[=!])|\(\*|\{|\[:")


class _PlainPath(NamedTuple):
    """A pattern of word characters and dots. Converters write one for each of thousands of modules."""

    text: str
    wildcards: tuple[int, ...]  # the places of its unescaped dots, which match any character
    is_pinned: bool


def _as_plain_path(pattern: str) -> _PlainPath | None:
    if not (match := _PLAIN_PATH.fullmatch(pattern)):
        return None
    atoms = re.findall(r"\\?.", match[2])
    wildcards = tuple(place for place, atom in enumerate(atoms) if atom == ".")
    return _PlainPath("".join(atom[-1] for atom in atoms), wildcards, bool(match[1]))


def _most_copies(pattern: str) -> int:
    """Compiling unrolls each repeat to its least count, and once more."""
    counted = math.prod(int(least or 0) + 1 for least in _COUNTED_REPEAT.findall(pattern))
    return counted << pattern.count(")+")


class Patterns:
    """Each pattern must match the end of a module's path, from its start or from after a dot. The first one wins."""

    def __init__(self, patterns: Iterable[str], label: str) -> None:
        self._label = label
        self._seconds_left = MAX_SECONDS
        self._positions = {pattern: position for position, pattern in enumerate(patterns)}
        self._compiled: dict[str, Any] = {}
        self._unrolled_length = 0
        self._expressions: list[str] = []
        # Plain paths are looked up rather than tried in turn.
        self._plain_paths: dict[_PlainPath, str] = {}
        self._wildcards_by_length: dict[int, set[tuple[int, ...]]] = {}
        if len(self._positions) > MAX_PATTERNS or sum(map(len, self._positions)) > MAX_TOTAL_LENGTH:
            raise self._too_many()
        for pattern in self._positions:
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise self._refusal(pattern, f"is longer than {MAX_PATTERN_LENGTH} characters")
            if plain := _as_plain_path(pattern):
                self._plain_paths.setdefault(plain, pattern)
                self._wildcards_by_length.setdefault(len(plain.text), set()).add(plain.wildcards)
            else:
                self._expressions.append(pattern)

    def first_match(self, path: str) -> str | None:
        if not self._positions:
            return None
        deadline = time.thread_time() + self._seconds_left + _SECONDS_PER_MODULE
        matches = list(self._plain_matches(path))
        matches += islice((pattern for pattern in self._expressions if self._matches(pattern, path, deadline)), 1)
        self._seconds_left = min(deadline - time.thread_time(), MAX_SECONDS)
        if self._seconds_left < 0:
            raise self._too_many()
        return min(matches, key=self._positions.__getitem__, default=None)

    def _plain_matches(self, path: str) -> Iterator[str]:
        for start in (0, *(place + 1 for place, character in enumerate(path) if character == ".")):
            for wildcards in self._wildcards_by_length.get(len(path) - start, ()):
                characters = list(path[start:])
                for place in wildcards:
                    characters[place] = "."
                for is_pinned in {False, start == 0}:
                    if pattern := self._plain_paths.get(_PlainPath("".join(characters), wildcards, is_pinned)):
                        yield pattern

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

        if _OTHER_SYNTAX.search(_COUNTED_REPEAT.sub("", pattern)):
            raise self._refusal(pattern, "uses flags, named groups or other extensions, which are not supported")
        self._unrolled_length += len(pattern) * _most_copies(pattern)
        if self._unrolled_length > MAX_UNROLLED_LENGTH:
            raise self._refusal(
                pattern, f"brings the expressions, with their repeats, over {MAX_UNROLLED_LENGTH:,} characters"
            )
        try:
            return regex.compile(rf"(.*\.)?({pattern})$", regex.VERSION0, cache_pattern=False)
        except (regex.error, RecursionError, OverflowError, ValueError):
            raise self._refusal(pattern, "is not a valid regular expression") from None

    def _refusal(self, pattern: str, reason: str) -> LorabakeError:
        message = f"{self._label}: the pattern {quoted(pattern)} {reason}. Write the modules' names instead."
        return LorabakeError("invalid_config", message)

    def _too_many(self) -> LorabakeError:
        return LorabakeError("invalid_config", f"{self._label} has too many patterns to match in {MAX_SECONDS:g} s.")
