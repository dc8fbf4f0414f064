"""Phrases that many messages share."""

import json
from collections.abc import Collection, Iterable

_LONGEST_QUOTATION = 120
_LONGEST_LIST = 5
_LONGEST_MESSAGE = 4000


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(names: Collection[str]) -> str:
    """The first name, and how many follow it."""
    return next(iter(names)) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def listed(names: Iterable[str]) -> str:
    """The first few names in sorted order, and how many follow them."""
    ordered = sorted(names)
    text = ", ".join(ordered[:_LONGEST_LIST])
    return text if len(ordered) <= _LONGEST_LIST else f"{text} and {len(ordered) - _LONGEST_LIST} more"


def quoted(value: object) -> str:
    """A config's value as its JSON spells it."""
    try:
        value = value[: _LONGEST_QUOTATION + 1] if isinstance(value, str | list) else value
        return shortened(json.dumps(value, default=str), _LONGEST_QUOTATION)
    except RecursionError:
        return "a deeply nested value"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def printable(text: str) -> str:
    """Spells out control codes, direction overrides and the like, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def displayable(message: str) -> str:
    """The message as one printable line of bounded length. It loses its middle, since the remedy comes last."""
    return _without_middle(printable(_without_middle(message)))


def _without_middle(text: str) -> str:
    kept = (_LONGEST_MESSAGE - 3) // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:kept]}...{text[-kept:]}"
