"""What a handle remembers from one switch to the next: opened adapters, layouts and importance."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from lorabake import _core
from lorabake._adapters import OpenedAdapter
from lorabake._base.files import PathLike, os_errors
from lorabake._families.layout import Layout
from lorabake._merge.bind import NameMap, Preparation
from lorabake._merge.imatrix import ImportanceMatrix
from lorabake._merge.tensors import PlannedTensor
from lorabake._models.view import ModelView

# An opened adapter holds its header and a file descriptor, not its tensors.
_MOST_ADAPTERS = 32
_MOST_LAYOUTS = 8

_Shapes: TypeAlias = frozenset[tuple[str, tuple[int, ...]]]
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Stamp(NamedTuple):
    """Enough of a file's status to tell that it has changed."""

    identity: tuple[int, int]
    version: tuple[int, int]


def stamp(path: PathLike) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would cost more than the call)
    except (OSError, ValueError):
        return None
    return Stamp((status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns))


@dataclass
class _Known:
    opened: OpenedAdapter
    stamps: list[Stamp | None]
    shapes: _Shapes
    resolved: tuple[Layout, _core.AdapterData] | None = None  # the latest, which `opened` holds the warnings of


class Remembering(Preparation):
    """For one set of models. An adapter whose files have changed is opened anew."""

    def __init__(self) -> None:
        self._adapters: dict[str, _Known] = {}
        self._layouts: dict[frozenset[_Shapes], tuple[Layout, str]] = {}

    def open(self, source: PathLike) -> OpenedAdapter:
        key = os.fspath(source)
        known = self._adapters.get(key)
        if known and known.stamps != _stamps(source, known.opened):
            del self._adapters[key]
        return _recall(self._adapters, key, lambda: self._open_anew(source), _MOST_ADAPTERS).opened

    def layout(
        self, views: Sequence[ModelView], name_map: NameMap, adapters: Sequence[OpenedAdapter]
    ) -> tuple[Layout, str]:
        """A layout depends on the adapters' keys and shapes, so adapters that agree in these share one."""
        shapes = frozenset(self._known(adapter).shapes for adapter in adapters)
        build = super().layout
        return _recall(self._layouts, shapes, lambda: build(views, name_map, adapters), _MOST_LAYOUTS)

    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> _core.AdapterData:
        known = self._known(adapter)
        if known.resolved is None or known.resolved[0] is not layout:
            known.resolved = None  # in case it is refused
            known.resolved = (layout, adapter.resolve(layout, views))
        return known.resolved[1]

    def _open_anew(self, source: PathLike) -> _Known:
        opened = super().open(source)
        return _Known(opened, _stamps(source, opened), frozenset(opened.shapes.items()))

    def _known(self, adapter: OpenedAdapter) -> _Known:
        """One set may hold more adapters than are remembered."""
        found = next((known for known in self._adapters.values() if known.opened is adapter), None)
        return found or _Known(adapter, [], frozenset(adapter.shapes.items()))


class _RememberingMatrix(ImportanceMatrix):
    def __init__(self, source: PathLike) -> None:
        super().__init__(source)
        self._columns: dict[tuple[str, str], bytes | None] = {}

    def columns(self, tensor: PlannedTensor) -> bytes | None:
        key = (tensor.role, tensor.name)
        if key not in self._columns:
            self._columns[key] = super().columns(tensor)
        return self._columns[key]


def read_importance(source: PathLike | None) -> ImportanceMatrix | None:
    with os_errors("read the importance matrix"):
        return None if source is None else _RememberingMatrix(source)


def _stamps(source: PathLike, opened: OpenedAdapter) -> list[Stamp | None]:
    return [stamp(path) for path in (source, *opened.files)]


def _recall(cache: dict[_Key, _Value], key: _Key, make: Callable[[], _Value], most: int) -> _Value:
    """The least recently used entry comes first, and goes first."""
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > most:
        del cache[next(iter(cache))]
    return cache[key]
