"""A config's fields, each checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._base.text import quoted

MAX_CONFIG_VALUES = 250_000  # room for two patterns on each module of a large mixture of experts
MAX_TEXT_LENGTH = 4096
MAX_NAMES = 1000  # each is compared with every module

_LARGEST_F32 = 3.4028234e38
_LARGEST_COUNT = 2**31 - 1


def is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= _LARGEST_F32


def is_index(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value <= _LARGEST_COUNT


@dataclass(frozen=True)
class Fields:
    """Typed access to a JSON object. A wrong value raises `invalid_config`; so does a missing one with no `default`."""

    label: str  # how messages name the config
    values: Mapping[str, Any]

    def invalid(self, name: str, expected: str) -> LorabakeError:
        found = quoted(self.values[name]) if name in self.values else "missing"
        return LorabakeError("invalid_config", f"{self.label}: {quoted(name)} must be {expected}, but is {found}.")

    def disagreement(self, finding: str) -> LorabakeError:
        """The error for a config that contradicts its weights. `finding` follows the config's name."""
        return LorabakeError(
            "invalid_config",
            f"{self.label} {finding}, so it does not describe these weights. Put the config that was saved with them "
            "beside them: one that is edited to fit need not have their scale.",
        )

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name, default)
        if not is_finite_number(value):
            raise self.invalid(name, "a finite number")
        return float(value)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.values.get(name, default)
        if not (is_finite_number(value) and value == int(value) and 0 < value <= _LARGEST_COUNT):
            raise self.invalid(name, "an integer above 0")
        return int(value)

    def switch(self, name: str) -> bool:
        value = self.values.get(name)
        if value not in (None, True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        if value is not None and not (isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH):
            raise self.invalid(name, f"a string of at most {MAX_TEXT_LENGTH:,} characters")
        return value or None

    def names(self, name: str) -> list[str]:
        value = self.values.get(name) or []
        if not (isinstance(value, list) and len(value) <= MAX_NAMES and all(isinstance(item, str) for item in value)):
            raise self.invalid(name, f"a list of names, at most {MAX_NAMES:,}")
        return value

    def section(self, name: str) -> "Fields":
        value = self.values.get(name) or {}
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return Fields(f"{self.label}, in {name}", value)
