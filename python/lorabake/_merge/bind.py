"""Binds adapters to models, and refuses those that do not fit. Knows nothing of outputs."""

import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from lorabake import _core, _families
from lorabake._adapters import OpenedAdapter, ResolvedAdapter, comfyui_warnings, open_adapter
from lorabake._base.adapter import Adapter, label_of, rule_factor
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.patterns import BoundedPattern
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._base.reports import UnmatchedKey
from lorabake._base.stamps import Stamp, stamp
from lorabake._base.text import sentence
from lorabake._families.diffusion import mixups
from lorabake._families.layout import Layout, Tie
from lorabake._merge.declared_base import other_base_warnings
from lorabake._merge.layers import dequantized
from lorabake._merge.misfit import check_fit, left_out_warnings
from lorabake._merge.vocabulary import fit_vocabulary
from lorabake._models.files import OpenedModel
from lorabake._models.view import MAIN_ROLE, ModelView

NameMap: TypeAlias = PathLike | Mapping[str, Any] | None

# An opened adapter holds its header and a file descriptor, not its tensors.
_MAX_CACHED_ADAPTERS = 32
_MAX_CACHED_LAYOUTS = 8
_MAX_UNSAMPLED_TENSORS = 20_000  # binding this many takes a second
_DIGITS = b"0123456789"
_ALL_BUT_DIGITS = bytes(byte for byte in range(256) if byte not in _DIGITS)

_Shapes: TypeAlias = frozenset[tuple[str, tuple[int, ...]]]
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class BoundAdapter:
    """One adapter at each step: as it was asked for, as its files give it, as it suits the model, and where it went."""

    request: Adapter
    opened: OpenedAdapter
    resolved: ResolvedAdapter
    binding: _core.Binding

    @property
    def own_warnings(self) -> list[Message]:
        """The warnings about the adapter's own tensors and scales."""
        return [*self.resolved.warnings, *(sentence(f"{self.opened.name}: {text}") for text in self.binding.warnings)]


@dataclass(frozen=True)
class Bound:
    layout: Layout
    model: _core.LoraModel
    tensors: Mapping[str, Mapping[str, _core.Tensor]]  # by role and name: the models' own, dequantized, and tied heads
    adapters: Sequence[BoundAdapter]
    touched: Mapping[tuple[str, str], _core.Touched]  # by role and name
    touched_by: Sequence[Sequence[tuple[str, str]]]  # for each adapter, the tensors that it changes
    unmatched: list[UnmatchedKey]
    warnings: list[Message]

    def adapters_of(self, role: str, name: str) -> list[BoundAdapter]:
        touched = self.touched.get((role, name))
        return [self.adapters[index] for index in touched.adapters] if touched else []

    def adapters_of_tie(self, tie: Tie) -> list[BoundAdapter]:
        return self.adapters_of(tie.role, tie.embedding) + self.adapters_of(tie.role, tie.head)

    def broken_ties(self) -> list[Tie]:
        """The tied embeddings that the adapters make differ from their heads."""
        return [tie for tie in self.layout.ties if self._is_broken(tie)]

    def _is_broken(self, tie: Tie) -> bool:
        changers = self.adapters_of_tie(tie)
        tied = [adapter.opened.name for adapter in changers if adapter.resolved.keeps_tied]
        parting = [adapter.opened.name for adapter in changers if not adapter.resolved.keeps_tied]
        if tied and parting:
            problem = f"{tied[0]} changes the embedding and the head as one, and {parting[0]} changes them apart"
            raise LorabakeError("unsupported", f"{problem}. Merge {tied[0]} first, and {parting[0]} into the result.")
        return bool(parting)


@dataclass
class _CachedAdapter:
    opened: OpenedAdapter
    stamps: list[Stamp | None]
    resolved: tuple[Layout, ResolvedAdapter] | None = None  # for the latest layout

    @cached_property
    def shapes(self) -> _Shapes:
        return frozenset(self.opened.shapes.items())


class BindCache:
    """Runs and caches the steps of `bind` that strengths do not affect. One cache serves one model and name map."""

    def __init__(self) -> None:
        self._adapters: dict[str, _CachedAdapter] = {}
        self._layouts: dict[frozenset[_Shapes], tuple[Layout, str]] = {}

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

    def layout(
        self, views: Sequence[ModelView], name_map: NameMap, adapters: Sequence[OpenedAdapter]
    ) -> tuple[Layout, str]:
        """The layout and its JSON. It depends on the adapters' keys and shapes, so adapters alike in these share it."""
        shapes = frozenset(self._entry(adapter).shapes for adapter in adapters)
        return _get_or_make(self._layouts, shapes, lambda: _layout(views, name_map, adapters), _MAX_CACHED_LAYOUTS)

    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> ResolvedAdapter:
        cached = self._entry(adapter)
        if cached.resolved is None or cached.resolved[0] is not layout:
            cached.resolved = (layout, adapter.resolve(layout, views))
        return cached.resolved[1]

    def is_new(self, adapter: OpenedAdapter) -> bool:
        return self._entry(adapter).resolved is None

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
    for request, adapter in zip(adapters, opened, strict=True):
        if strict and not skip_unmatched and len(adapter.tensors) > _MAX_UNSAMPLED_TENSORS and cache.is_new(adapter):
            _refuse_by_sample(views, request, adapter, name_map)
    layout, layout_json = cache.layout(views, name_map, opened)
    if files and MAIN_ROLE in files:
        views, fitted = fit_vocabulary(
            files[MAIN_ROLE], views, layout, opened, lambda cut: _layout(cut, name_map, opened)[0]
        )
        layout, layout_json = fitted, layout_json if fitted is layout else fitted.to_json()
    tensors = _with_heads(views, layout.ties)
    model = _core.LoraModel({role: list(named.values()) for role, named in tensors.items()}, layout_json)
    bound = []
    for request, adapter in zip(adapters, opened, strict=True):
        resolved = cache.resolve(adapter, layout, views)
        binding = model.add(resolved.data, request.strength, request.role, rule_factor(request))
        if strict:
            check_fit(request, adapter, resolved, binding, layout, views, skip_unmatched)
        bound.append(BoundAdapter(request, adapter, resolved, binding))
    touched = {(tensor.role, tensor.name): tensor for tensor in model.touched()}
    warnings: list[Message] = list(layout.warnings)
    touched_by: list[list[tuple[str, str]]] = [[] for _ in bound]
    for key, tensor in touched.items():
        for index in tensor.adapters:
            touched_by[index].append(key)
    for each, keys in zip(bound, touched_by, strict=True):
        roles = {role for role, _ in keys}
        if strict and each.request.strength and each.request.rules and not roles and not each.resolved.new_tensors:
            message = f"The rules for {each.opened.name} leave out every tensor it changes."
            raise LorabakeError("unmatched_keys", message)
        warnings += _adapter_warnings(each, roles, layout, views)
    warnings += mixups.row_order_warnings(layout, views, touched)
    warnings += mixups.model_noise_warnings(layout, views)
    warnings += mixups.idle_high_noise_warnings({role for role, _ in touched}, views)
    unmatched = [UnmatchedKey(a.opened.name, u.key, u.reason) for a in bound for u in a.binding.unmatched]
    return Bound(layout, model, tensors, bound, touched, touched_by, unmatched, list(dict.fromkeys(warnings)))


def _refuse_by_sample(views: Sequence[ModelView], request: Adapter, adapter: OpenedAdapter, name_map: NameMap) -> None:
    """Refuses a large adapter if nothing lands of a sample that has every kind of its keys. Decides nothing else."""
    tensors = _sample(adapter.tensors)
    if len(tensors) > _MAX_UNSAMPLED_TENSORS:
        return
    sample = replace(adapter, weights=replace(adapter.weights, tensors=tensors))
    try:
        layout, layout_json = _layout(views, name_map, [sample])
        resolved = sample.resolve(layout, views)
        by_role = {role: list(named.values()) for role, named in _with_heads(views, layout.ties).items()}
        binding = _core.LoraModel(by_role, layout_json).add(resolved.data, request.strength, request.role)
    except LorabakeError:  # perhaps for what the sample lacks
        return
    codes = {entry.code for entry in binding.unmatched}
    if codes and codes <= {"unmatched_keys", "shape_mismatch"} and not (binding.applied_keys or resolved.new_tensors):
        check_fit(request, sample, resolved, binding, layout, views, False, sampled_from=len(adapter.tensors))


def _sample(tensors: Sequence[_core.Tensor]) -> list[_core.Tensor]:
    """Whole modules, with a key of each kind. Keys of a kind differ only in their numbers, which a module's share."""
    names = [tensor.name.encode() for tensor in tensors]
    numbers = [name.translate(None, _ALL_BUT_DIGITS) for name in names]
    kinds = (name.translate(None, _DIGITS) for name in reversed(names))
    chosen = set(dict(zip(kinds, reversed(numbers), strict=True)).values())  # of each kind's first
    return [tensor for tensor, own in zip(tensors, numbers, strict=True) if own in chosen]


def _adapter_warnings(
    bound: BoundAdapter, roles: Collection[str], layout: Layout, views: Sequence[ModelView]
) -> list[Message]:
    adapter, binding = bound.opened, bound.binding
    return [
        *bound.own_warnings,
        *([] if bound.request.strength else [f"{adapter.name} has the strength 0, so it changes nothing."]),
        *other_base_warnings(adapter, layout, views),
        *left_out_warnings(adapter, binding, layout),
        *mixups.lookalike_warnings(adapter.name, adapter.shapes, layout),
        *mixups.adapter_noise_warnings(adapter.name, roles, layout, views),
        *(comfyui_warnings(bound.resolved.data, bound.request.strength) if layout.has_denoiser else ()),
        *_idle_rule_warnings(bound.request, views, layout),
    ]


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


def _with_heads(views: Sequence[ModelView], ties: Sequence[Tie]) -> dict[str, dict[str, _core.Tensor]]:
    """The tensors by role and name. A tied head becomes a second one over the embedding's bytes, to change apart."""
    tensors = {view.role: dict(view.tensors) for view in views}
    for tie in ties:
        table = tensors[tie.role][tie.embedding]
        head = _core.Tensor(tie.head, table.type, table.shape, table.source, table.offset)
        tensors[tie.role].setdefault(tie.head, head)  # some checkpoints store a copy
    return tensors


def _layout(views: Sequence[ModelView], name_map: NameMap, adapters: Sequence[OpenedAdapter]) -> tuple[Layout, str]:
    shapes = {key: shape for adapter in adapters for key, shape in adapter.shapes.items()}
    layout = _families.build_layout(views, name_map, shapes)
    return layout, layout.to_json()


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
