"""How a caller names an adapter, its strength and where it applies."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Number
from typing import Any, TypeAlias

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.patterns import BoundedPattern

# From an adapter's key to a NumPy array, a PyTorch tensor or a number.
Tensors: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Adapter:
    """An adapter file, folder, hub id or dict of tensors, with its own strength.

    `rules` are (regular expression, factor) pairs, searched in the model's tensor names: the first match multiplies
    the strength, and 0 leaves the tensor out. `role` confines the adapter to one of several models. `metadata`
    is the header of the file that a dict of tensors came from, which may hold their scale.
    """

    source: PathLike | Tensors
    strength: float = 1.0
    _: KW_ONLY
    rules: Sequence[tuple[str, float]] = ()
    role: str | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike) and not _has_text_keys(self.source):
            message = f"an adapter is a path, a dict of tensors or an Adapter, not {self.source!r:.60}"
            raise LorabakeError("invalid_argument", message)
        if self.metadata is not None and not (isinstance(self.source, Mapping) and _has_text_keys(self.metadata)):
            message = "`metadata` is a dict with names as keys, for an adapter that is a dict of tensors."
            raise LorabakeError("invalid_argument", message)
        object.__setattr__(self, "strength", _finite(self.strength, f"the strength of {label_of(self.source)}"))
        rules = self.rules.items() if isinstance(self.rules, Mapping) else self.rules
        object.__setattr__(self, "rules", tuple(_checked_rule(rule) for rule in rules or ()))


_OneAdapter: TypeAlias = PathLike | Tensors | Adapter | tuple[PathLike | Tensors, float]
Adapters: TypeAlias = _OneAdapter | Iterable[_OneAdapter]


def adapter_list(adapters: Adapters, strength: float = 1.0) -> list[Adapter]:
    """Any accepted spelling as a list, each adapter's strength multiplied by `strength`."""
    overall = _finite(strength, "the strength")
    if isinstance(adapters, Mapping) and all(isinstance(value, Number) for value in adapters.values()):
        raise LorabakeError(
            "invalid_argument", "Adapters are given as a list of Adapter(path, strength), not as a dict."
        )
    if isinstance(adapters, Set):
        raise LorabakeError("invalid_argument", "Adapters apply in order, so give them as a list, not as a set.")
    given: Iterable[object] = [adapters]
    if isinstance(adapters, Iterable) and not isinstance(adapters, str | bytes | Mapping) and not _is_pair(adapters):
        given = adapters
    return [_scaled(entry, overall) for entry in given]


def label_of(source: object) -> str:
    """How a message names an adapter that has not been opened."""
    source = source.source if isinstance(source, Adapter) else source
    if isinstance(source, Mapping):
        return "the adapter in memory"
    return os.fspath(source) if isinstance(source, os.PathLike) else str(source)


def _has_text_keys(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(key, str) for key in given)


def _is_pair(entry: object) -> bool:
    """Whether it is an adapter and its strength, as opposed to two adapters."""
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Number)


def _scaled(entry: Any, factor: float) -> Adapter:
    if _is_pair(entry):
        return _scaled(entry[0], factor * _finite(entry[1], f"the strength of {label_of(entry[0])}"))
    adapter = entry if isinstance(entry, Adapter) else Adapter(entry)
    return replace(adapter, strength=adapter.strength * factor)


def rule_factor(adapter: Adapter) -> Callable[[str], float] | None:
    """The factor that an adapter's rules give to each tensor name."""
    rules = [(BoundedPattern(pattern), factor) for pattern, factor in adapter.rules]
    if not rules:
        return None
    return lambda name: next((factor for pattern, factor in rules if pattern.search(name)), 1.0)


def _finite(value: float, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise LorabakeError("invalid_argument", f"{what} must be a finite number, not {value!r}")
    return number


def _checked_rule(rule: tuple[str, float]) -> tuple[str, float]:
    try:
        pattern, factor = rule
        if not isinstance(pattern, str):
            raise TypeError("give the expression as text, with any flags inline")
        BoundedPattern(pattern)
    except (TypeError, ValueError, re.error) as error:
        message = f"the rule {rule!r} is not a pair of a regular expression and a factor: {error}"
        raise LorabakeError("invalid_argument", message) from None
    return pattern, _finite(factor, f"the factor of the rule {pattern!r}")
