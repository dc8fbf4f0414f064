"""Wording that several refusals share, and short quotations of what strangers' files hold."""

import json
from collections.abc import Iterable

SWAPPED_ADVICE = "If model and adapter were swapped, give this as the model (-m) and the other as the adapter."

_LONGEST_QUOTATION = 120
_LONGEST_LIST = 5


def quoted(value: object) -> str:
    """A config's value as its JSON spells it."""
    try:
        text = json.dumps(value, default=str)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= _LONGEST_QUOTATION else f"{text[:_LONGEST_QUOTATION]}..."


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:_LONGEST_LIST])
    return text if len(ordered) <= _LONGEST_LIST else f"{text} and {len(ordered) - _LONGEST_LIST} more"
