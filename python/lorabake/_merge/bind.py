"""Adapters bound to models, and the refusal of those that do not fit. Knows nothing of outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lorabake import _core, _families
from lorabake._adapters import OpenedAdapter, open_adapter
from lorabake._base.adapter import Adapter, rule_factor
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.patterns import Rule
from lorabake._base.reports import UnmatchedKey
from lorabake._base.text import sentence
from lorabake._families.diffusion import mixups
from lorabake._families.layout import Layout, Tie
from lorabake._merge.misfit import check_fit, left_out_warnings
from lorabake._models.hub import locate
from lorabake._models.view import ModelView

NameMap: TypeAlias = PathLike | Mapping[str, Any] | None

# A trainer's repository holds its checkpoints and its optimizer too.
_NOT_OF_AN_ADAPTER = ("checkpoint-*/*", "runs/*", "optimizer.*", "*.png", "*.jpg", "*.jpeg", "*.webp", "*.mp4")


class BoundAdapter(NamedTuple):
    request: Adapter
    opened: OpenedAdapter
    binding: _core.Binding


@dataclass(frozen=True)
class Bound:
    layout: Layout
    model: _core.LoraModel
    tensors: Mapping[str, Mapping[str, _core.Tensor]]  # by role and name: the stored ones, and the heads of ties
    adapters: Sequence[BoundAdapter]
    touched: Mapping[tuple[str, str], _core.Touched]  # by role and name
    unmatched: list[UnmatchedKey]
    warnings: list[str]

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
        tied = [adapter.opened.name for adapter in changers if adapter.opened.keeps_tied]
        parting = [adapter.opened.name for adapter in changers if not adapter.opened.keeps_tied]
        if tied and parting:
            problem = f"{tied[0]} changes the embedding and the head as one, and {parting[0]} changes them apart"
            raise LorabakeError("unsupported", f"{problem}. Merge {tied[0]} first, and {parting[0]} into the result.")
        return bool(parting)


class Preparation:
    """The steps of binding in which strengths have no part. A caller that binds again and again remembers them."""

    def open(self, source: PathLike) -> OpenedAdapter:
        path = locate(source, "adapter", _NOT_OF_AN_ADAPTER)
        with os_errors(f"read {path}"):
            return open_adapter(path)

    def layout(
        self, views: Sequence[ModelView], name_map: NameMap, adapters: Sequence[OpenedAdapter]
    ) -> tuple[Layout, str]:
        """The layout, and its JSON."""
        shapes = {key: shape for adapter in adapters for key, shape in adapter.shapes.items()}
        layout = _families.build_layout(views, name_map, shapes)
        return layout, layout.to_json()

    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> _core.AdapterData:
        return adapter.resolve(layout, views)


def bind(
    views: Sequence[ModelView],
    adapters: Sequence[Adapter],
    name_map: NameMap = None,
    skip_unmatched: bool = False,
    *,
    strict: bool = True,
    preparation: Preparation | None = None,
) -> Bound:
    """Binds from names and shapes alone. Without `strict`, an adapter that does not fit is reported, not refused."""
    _check_request(views, adapters)
    preparation = preparation or Preparation()
    opened = [preparation.open(adapter.source) for adapter in adapters]
    layout, layout_json = preparation.layout(views, name_map, opened)
    tensors = _with_heads(views, layout.ties)
    model = _core.LoraModel({role: list(named.values()) for role, named in tensors.items()}, layout_json)
    bound = []
    for request, adapter in zip(adapters, opened, strict=True):
        data = preparation.resolve(adapter, layout, views)
        binding = model.add(data, request.strength, request.role, rule_factor(request))
        if strict:
            check_fit(request, adapter, binding, layout, views, skip_unmatched)
        bound.append(BoundAdapter(request, adapter, binding))
    touched = {(tensor.role, tensor.name): tensor for tensor in model.touched()}
    warnings = list(layout.warnings)
    for index, (request, adapter, _) in enumerate(bound):
        roles = {tensor.role for tensor in touched.values() if index in tensor.adapters}
        if strict and request.strength and request.rules and not roles and not adapter.new_tensors:
            raise LorabakeError("unmatched_keys", f"The rules for {adapter.name} leave out every tensor it changes.")
        warnings += _adapter_warnings(bound[index], roles, layout, views)
    warnings += mixups.model_noise_warnings(layout, views)
    warnings += mixups.idle_high_noise_warnings({role for role, _ in touched}, views)
    unmatched = [UnmatchedKey(a.opened.name, u.key, u.reason) for a in bound for u in a.binding.unmatched]
    return Bound(layout, model, tensors, bound, touched, unmatched, list(dict.fromkeys(map(str, warnings))))


def _adapter_warnings(
    bound: BoundAdapter, roles: Collection[str], layout: Layout, views: Sequence[ModelView]
) -> list[str]:
    request, adapter, binding = bound
    return [
        *adapter.warnings,
        *(sentence(f"{adapter.name}: {warning}") for warning in binding.warnings),
        *left_out_warnings(adapter, binding),
        *map(str, mixups.lookalike_warnings(adapter.name, adapter.shapes, layout)),
        *map(str, mixups.adapter_noise_warnings(adapter.name, roles, layout, views)),
        *_idle_rule_warnings(request, views, layout),
    ]


def _idle_rule_warnings(adapter: Adapter, views: Sequence[ModelView], layout: Layout) -> list[str]:
    names = [*(name for view in views for name in view.tensors), *(tie.head for tie in layout.ties)]
    idle = (pattern for pattern, _ in adapter.rules if not any(map(Rule(pattern).search, names)))
    advice = "Rules see the model's names, which `lorabake inspect MODEL -v` lists"
    return [f"The rule {pattern} matches no tensor. {advice}." for pattern in idle]


def _check_request(views: Sequence[ModelView], adapters: Sequence[Adapter]) -> None:
    if not adapters:
        raise LorabakeError("invalid_argument", "No adapter was given, so there is nothing to merge.")
    roles = [view.role for view in views]
    for adapter in adapters:
        if adapter.role is not None and adapter.role not in roles:
            message = f"{adapter.source} is confined to the role {adapter.role!r}, and no such model was given"
            raise LorabakeError("invalid_argument", f"{message}. The given roles are: {', '.join(roles)}.")


def _with_heads(views: Sequence[ModelView], ties: Sequence[Tie]) -> dict[str, dict[str, _core.Tensor]]:
    """A tied head is a second tensor over the embedding's bytes, so that each can be changed without the other."""
    tensors = {view.role: dict(view.tensors) for view in views}
    for tie in ties:
        table = tensors[tie.role][tie.embedding]
        head = _core.Tensor(tie.head, table.type, table.shape, table.source, table.offset)
        tensors[tie.role].setdefault(tie.head, head)  # some checkpoints store a copy
    return tensors
