"""Phrases that many messages share."""

import json
from collections.abc import Collection, Iterable

SWAPPED_ADVICE = "If model and adapter were swapped, give this as the model (-m) and the other as the adapter."

_LONGEST_QUOTATION = 120
_LONGEST_LIST = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(names: Collection[str]) -> str:
    """One name stands for them all, so that a message stays short."""
    return next(iter(names)) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:_LONGEST_LIST])
    return text if len(ordered) <= _LONGEST_LIST else f"{text} and {len(ordered) - _LONGEST_LIST} more"


def quoted(value: object) -> str:
    """A config's value as its JSON spells it."""
    try:
        return shortened(json.dumps(value, default=str), _LONGEST_QUOTATION)
    except RecursionError:
        return "a deeply nested value"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."
