"""The facts of a model, from its headers."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lorabake import _core
from lorabake._base.errors import LorabakeError, unworded
from lorabake._base.remedies import worded
from lorabake._base.text import displayable
from lorabake._merge.bases import open_bases
from lorabake._merge.layers import dequantized, stored, type_label, unreadable_layers
from lorabake._merge.layouts import NameMap, build_layout
from lorabake._models.files import open_models
from lorabake._output.provenance import recorded


@dataclass(frozen=True)
class TypeShare:
    type: str
    tensors: int
    weights: int
    bytes: int


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelFacts:
    kind: Literal["model"]
    name: str
    path: str
    format: str
    files: int
    bytes: int
    family: str | None
    components: list[str]
    types: list[TypeShare]
    tensors: list[StoredTensor]
    merged: list[dict[str, Any]]  # the adapters that lorabake has merged into it
    warnings: list[str]


def model_facts(path: Path | str, name_map: NameMap) -> ModelFacts:
    models = list(open_models(path).values())
    tensors = [tensor for model in models for tensor in dequantized(model.view).tensors.values()]
    try:
        layout = build_layout([dequantized(model.view) for model in open_bases(path).values()], name_map)
        warnings = [worded(warning, "command") for warning in layout.warnings]
        unreadable = [refusal for model in models for refusal in unreadable_layers(model.view)]
        warnings += map(refusal_text, unreadable[:1])
    except LorabakeError as refusal:
        layout, warnings = None, [refusal_text(refusal)]
    try:
        merged = [entry for model in models for entry in recorded(model.view)]
    except LorabakeError as refusal:
        merged, warnings = [], [*warnings, refusal_text(refusal)]
    return ModelFacts(
        kind="model",
        name=models[0].title,
        path=str(path),
        format="GGUF" if models[0].view.format == "gguf" else models[0].view.format,
        files=sum(len(model.shards) for model in models),
        bytes=sum(model.size for model in models),
        family=layout.family if layout else None,
        components=list(dict.fromkeys(part.name for part in (layout.components if layout else ()) if part.targets)),
        types=type_shares(tensors),
        tensors=[StoredTensor(tensor.name, type_label(tensor), tensor.shape) for tensor in tensors],
        merged=merged,
        warnings=warnings,
    )


def type_shares(tensors: Iterable[_core.Tensor]) -> list[TypeShare]:
    """Largest first."""
    by_type: dict[str, list[_core.Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_type[type_label(tensor)].append(tensor)
    shares = [
        TypeShare(
            name, len(group), sum(math.prod(tensor.shape) for tensor in group), sum(stored(t).nbytes for t in group)
        )
        for name, group in by_type.items()
    ]
    return sorted(shares, key=lambda share: -share.bytes)


def refusal_text(refusal: LorabakeError) -> str:
    """A refusal as the command would print it, to be reported instead of raised."""
    return displayable(worded(unworded(refusal), "command"))
