"""Binds adapters to models, and refuses those that do not fit. Knows nothing of outputs."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import TypeAlias, TypeVar

from lorabake import _core
from lorabake._adapters import open_adapter
from lorabake._base.adapter import Adapter, label_of, rule_factor
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.patterns import BoundedPattern
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._base.reports import UnmatchedKey
from lorabake._base.stamps import Stamp, stamp
from lorabake._core import Layout, OpenedAdapter, ResolvedAdapter, Tie
from lorabake._merge.layers import dequantized
from lorabake._merge.layouts import NameMap, build_layout
from lorabake._merge.vocabulary import fit_vocabulary
from lorabake._models.files import OpenedModel
from lorabake._models.view import MAIN_ROLE, ModelView

# An opened adapter holds its header and a file descriptor, not its tensors.
_MAX_CACHED_ADAPTERS = 32
_MAX_CACHED_LAYOUTS = 8

_Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class BoundAdapter:
    """One adapter at each step: as it was asked for, as its files give it, as it suits the model, and where it went."""

    request: Adapter
    opened: OpenedAdapter
    resolved: ResolvedAdapter
    binding: _core.Binding


@dataclass(frozen=True)
class Bound:
    layout: Layout
    core: _core.Bound
    tensors: Mapping[str, Mapping[str, _core.Tensor]]  # by role and name: the models' own, dequantized, and tied heads
    adapters: Sequence[BoundAdapter]
    touched: Mapping[tuple[str, str], _core.Touched]  # by role and name
    touched_by: Sequence[Sequence[tuple[str, str]]]  # for each adapter, the tensors that it changes
    unmatched: list[UnmatchedKey]
    warnings: list[Message]

    @property
    def model(self) -> _core.LoraModel:
        return self.core.model

    def adapters_of(self, role: str, name: str) -> list[BoundAdapter]:
        touched = self.touched.get((role, name))
        return [self.adapters[index] for index in touched.adapters] if touched else []

    def adapters_of_tie(self, tie: Tie) -> list[BoundAdapter]:
        return self.adapters_of(tie.role, tie.embedding) + self.adapters_of(tie.role, tie.head)


@dataclass
class _CachedAdapter:
    opened: OpenedAdapter
    stamps: list[Stamp | None]
    resolved: tuple[Layout, ResolvedAdapter] | None = None  # for the latest layout

    @cached_property
    def shapes(self) -> _Shapes:
        return tuple(self.opened.shapes().items())


class BindCache:
    """Runs and caches the steps of `bind` that strengths do not affect. One cache serves one model and name map."""

    def __init__(self) -> None:
        self._adapters: dict[str, _CachedAdapter] = {}
        self._layouts: dict[frozenset[_Shapes], Layout] = {}

    def open(self, request: Adapter) -> OpenedAdapter:
        """The same object as last time, unless the adapter's files have changed. A dict may have at any time."""
        source = request.source
        if isinstance(source, Mapping):
            return open_adapter(source, request.metadata)
        key = os.fspath(source)
        cached = self._adapters.get(key)
        if cached and cached.stamps != _stamps(source, cached.opened):
            del self._adapters[key]
        return _get_or_make(self._adapters, key, lambda: _open_stamped(source), _MAX_CACHED_ADAPTERS).opened

    def shapes(self, adapter: OpenedAdapter) -> _Shapes:
        return self._entry(adapter).shapes

    def layout(self, views: Sequence[ModelView], name_map: NameMap, shapes: Sequence[_Shapes]) -> Layout:
        """It depends on the adapters' keys and shapes, so adapters alike in these share it."""
        make = partial(build_layout, views, name_map, dict(chain(*shapes)))
        return _get_or_make(self._layouts, frozenset(shapes), make, _MAX_CACHED_LAYOUTS)

    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> ResolvedAdapter:
        cached = self._entry(adapter)
        if cached.resolved is None or cached.resolved[0] is not layout:
            cached.resolved = (layout, adapter.resolve(layout, [view.for_core() for view in views]))
        return cached.resolved[1]

    def _entry(self, adapter: OpenedAdapter) -> _CachedAdapter:
        """Its entry, or a passing one: a single call may bind more adapters than the cache holds."""
        found = next((cached for cached in self._adapters.values() if cached.opened is adapter), None)
        return found or _CachedAdapter(adapter, [])


def bind(
    views: Sequence[ModelView],
    adapters: Sequence[Adapter],
    name_map: NameMap = None,
    skip_unmatched: bool = False,
    *,
    strict: bool = True,
    cache: BindCache | None = None,
    files: Mapping[str, OpenedModel] | None = None,
) -> Bound:
    """Binds from names and shapes alone. Without `strict`, an adapter that does not fit is reported, not refused.

    Given the `files` that the views are of, the vocabulary follows the adapters', as it can in a new file.
    """
    _check_request(views, adapters)
    cache = cache or BindCache()
    opened = [cache.open(adapter) for adapter in adapters]
    views = [dequantized(view) for view in views]
    shapes = [cache.shapes(adapter) for adapter in opened]
    layout = cache.layout(views, name_map, shapes)
    if files and MAIN_ROLE in files:
        views, layout = fit_vocabulary(
            files[MAIN_ROLE],
            views,
            layout,
            opened,
            chain(*shapes),
            lambda cut: BindCache().layout(cut, name_map, shapes),
        )
    core = _core.Bound([view.for_core() for view in views], layout)
    bound = []
    for index, (request, adapter) in enumerate(zip(adapters, opened, strict=True)):
        resolved = cache.resolve(adapter, layout, views)
        binding = core.add(adapter, resolved, request.strength, request.role, rule_factor(request))
        if strict:
            core.check_fit(index, skip_unmatched)
        bound.append(BoundAdapter(request, adapter, resolved, binding))
    touched = {(tensor.role, tensor.name): tensor for tensor in core.model.touched()}
    touched_by: list[list[tuple[str, str]]] = [[] for _ in bound]
    for key, tensor in touched.items():
        for index in tensor.adapters:
            touched_by[index].append(key)
    warnings = core.warnings()
    for each, keys in zip(bound, touched_by, strict=True):
        if strict and each.request.strength and each.request.rules and not keys and not each.resolved.new_tensors:
            message = f"The rules for {each.opened.name} leave out every tensor it changes."
            raise LorabakeError("unmatched_keys", message)
        warnings += _idle_rule_warnings(each.request, views, layout)
    unmatched = [UnmatchedKey(a.opened.name, u.key, u.reason) for a in bound for u in a.binding.unmatched]
    return Bound(layout, core, core.tensors(), bound, touched, touched_by, unmatched, list(dict.fromkeys(warnings)))


def _idle_rule_warnings(adapter: Adapter, views: Sequence[ModelView], layout: Layout) -> list[Message]:
    names = [*(name for view in views for name in view.tensors), *(tie.head for tie in layout.ties)]
    idle = (pattern for pattern, _ in adapter.rules if not any(map(BoundedPattern(pattern).search, names)))
    return [advise(f"The rule {pattern} matches no tensor", Remedy("list_tensors")) for pattern in idle]


def _check_request(views: Sequence[ModelView], adapters: Sequence[Adapter]) -> None:
    if not adapters:
        raise LorabakeError("invalid_argument", "No adapter was given, so there is nothing to merge.")
    roles = [view.role for view in views]
    for adapter in adapters:
        if adapter.role is not None and adapter.role not in roles:
            message = f"{label_of(adapter)} is confined to the role {adapter.role!r}, and no such model was given"
            raise LorabakeError("invalid_argument", f"{message}. The given roles are: {', '.join(roles)}.")


def _open_stamped(source: PathLike) -> _CachedAdapter:
    opened = open_adapter(source)
    return _CachedAdapter(opened, _stamps(source, opened))


def _stamps(source: PathLike, opened: OpenedAdapter) -> list[Stamp | None]:
    return [stamp(path) for path in (source, opened.path, *opened.files)]  # a folder's shows a new side file


def _get_or_make(cache: dict[_Key, _Value], key: _Key, make: Callable[[], _Value], capacity: int) -> _Value:
    """Looks `key` up, or makes its value. Past `capacity`, the least recently used entry goes."""
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > capacity:
        del cache[next(iter(cache))]
    return cache[key]
