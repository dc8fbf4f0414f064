"""The facts of an adapter, alone or beside a model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lorabake import _core, _families
from lorabake._adapters import OpenedAdapter
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import worded
from lorabake._base.text import first_of
from lorabake._merge.bind import NameMap
from lorabake._models.files import Models
from lorabake._tools.inspect.blocks import BlockChange, by_block
from lorabake._tools.inspect.fit import Fit, try_on
from lorabake._tools.inspect.model import TypeShare, type_shares
from lorabake._tools.inspect.training import frequent_tags, training_record, trigger_words


@dataclass(frozen=True)
class ModuleFacts:
    name: str
    algorithm: str | None
    rank: int | None
    scale: float | None
    change: float | None  # the root mean square of the scaled delta, where that does not depend on the base


@dataclass(frozen=True)
class AdapterFacts:
    kind: Literal["adapter"]
    name: str
    path: str
    format: str
    bytes: int
    family: str | None
    declared_base: str | None
    algorithms: dict[str, int]  # with the number of modules
    scale_sources: list[str]
    trigger_words: list[str]
    frequent_tags: list[str]
    training: dict[str, str]
    types: list[TypeShare]
    modules: list[ModuleFacts]
    blocks: list[BlockChange]
    fit: Fit | None
    warnings: list[str]


def adapter_facts(adapter: OpenedAdapter, model: Models | None, name_map: NameMap) -> AdapterFacts:
    fit, resolved, warnings = (None, None, []) if model is None else try_on(adapter, model, name_map)
    data = resolved.data if resolved else None
    try:
        resolved = resolved or adapter.resolve()
        infos, has_scales = _core.describe(resolved.data, measure=True), True
        warnings += [worded(warning, "command") for warning in resolved.warnings]
    except LorabakeError as refusal:
        # It cannot be merged as it is, but its keys still say much. Its scales may lie in the config that was refused.
        infos, has_scales = _core.describe(_core.AdapterData(adapter.name, adapter.tensors)), False
        warnings += [] if fit and fit.problem == refusal.message else [refusal.message]
    if problems := [f"{info.module} ({info.problem})" for info in infos if info.problem and not fit]:
        warnings.append(f"Not everything in {adapter.name} makes a patch: {first_of(problems)}.")
    modules = [
        ModuleFacts(info.module, info.algorithm or None, info.rank, info.scale if has_scales else None, info.change_rms)
        for info in infos
    ]
    metadata = {**adapter.config, **adapter.metadata}
    return AdapterFacts(
        kind="adapter",
        name=adapter.name,
        path=str(adapter.path),
        format=adapter.format,
        bytes=sum(path.stat().st_size for path in adapter.files),
        family=_families.adapter_family({t.name: t.shape for t in data.tensors} if data else _shapes(adapter)),
        declared_base=adapter.declared_base,
        algorithms=dict(Counter(module.algorithm for module in modules if module.algorithm).most_common()),
        scale_sources=list(dict.fromkeys(info.scale_source for info in infos if info.scale_source and has_scales)),
        trigger_words=trigger_words(metadata),
        frequent_tags=frequent_tags(metadata),
        training=training_record(metadata),
        types=type_shares(adapter.tensors),
        modules=modules,
        blocks=by_block((module.name, module.change) for module in modules if module.change is not None),
        fit=fit,
        warnings=list(dict.fromkeys(warnings)),
    )


def _shapes(adapter: OpenedAdapter) -> Mapping[str, tuple[int, ...]]:
    try:
        return adapter.shapes
    except LorabakeError:  # reported with the refusal of the whole adapter
        return {}
