"""The files that a model's plan comes to: weights with their headers, and what lies beside them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lorabake._base.text import first_of
from lorabake._merge.tensor_types import FLOATS
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._output import provenance
from lorabake._output.headers import Framing, MetadataEdits, frame_gguf, frame_safetensors

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
# GGUF readers insist that these are numbers.
_NUMERIC_KEYS = ("general.alignment", "general.file_type", "general.quantization_version", *_SPLIT_KEYS)
# A hash of the base's tensors, by which model managers would take the output for the base.
_STALE_KEYS = ("modelspec.hash_sha256",)
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class WeightsFile(NamedTuple):
    name: str
    framing: Framing
    tensors: Sequence[PlannedTensor]


@dataclass
class Outputs:
    """Names are relative to the destination's root."""

    weights: list[WeightsFile] = field(default_factory=list)
    side_files: dict[str, Path | bytes] = field(default_factory=dict)  # each one's source, or its contents

    @property
    def names(self) -> list[str]:
        return [*(file.name for file in self.weights), *self.side_files]

    @property
    def side_size(self) -> int:
        return sum(len(side) if isinstance(side, bytes) else side.stat().st_size for side in self.side_files.values())

    @property
    def size(self) -> int:
        return sum(file.framing.size for file in self.weights) + self.side_size


def add_outputs(outputs: Outputs, plan: ModelPlan, record: str) -> None:
    weights = weights_files(plan, record)
    outputs.weights += weights
    if (prefix := plan.place.folder) is not None:
        outputs.side_files |= {prefix + name: side for name, side in _side_files(plan, weights, prefix).items()}


def weights_files(plan: ModelPlan, record: str) -> list[WeightsFile]:
    is_joined = len(plan.place.weights) < len(plan.model.parts)
    groups: list[list[PlannedTensor]] = [[] for _ in plan.place.weights]
    for tensor in plan.tensors.values():
        groups[0 if is_joined else tensor.part].append(tensor)
    edits = {**plan.metadata, **dict.fromkeys(_STALE_KEYS), provenance.KEY: record}
    frame = _frame_gguf if plan.place.format == "gguf" else _frame_safetensors
    named = enumerate(zip(plan.place.weights, groups, strict=True))
    return [WeightsFile(name, frame(plan, number, tensors, edits), tensors) for number, (name, tensors) in named]


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _frame_safetensors(plan: ModelPlan, number: int, tensors: Sequence[PlannedTensor], edits: MetadataEdits) -> Framing:
    own = plan.model.parts[number].header.metadata
    # transformers accepts a file with no metadata, and one whose metadata names the framework.
    marked = {"format": "pt"} if plan.is_converted or not own else {}
    metadata = {key: value for key, value in {**marked, **own, **edits}.items() if isinstance(value, str)}
    return frame_safetensors(tensors, metadata)


def _frame_gguf(plan: ModelPlan, number: int, tensors: Sequence[PlannedTensor], edits: MetadataEdits) -> Framing:
    part = plan.model.parts[number]
    if plan.is_converted:
        carried = {key: value for key, value in part.header.metadata.items() if key and key not in _NUMERIC_KEYS}
        return frame_gguf(tensors, None, {**carried, **edits})
    own = dict(edits) if number == 0 else {}  # only the first part has the model's metadata
    if len(plan.place.weights) > 1:
        return frame_gguf(tensors, part, own, split_tensors=len(plan.tensors))
    return frame_gguf(tensors, part, own | dict.fromkeys(_SPLIT_KEYS if plan.model.parts[1:] else ()))


def _side_files(plan: ModelPlan, weights: Sequence[WeightsFile], prefix: str) -> dict[str, Path | bytes]:
    model = plan.model
    carried, left = model.side_files()
    if left:
        plan.warnings.append(
            f"Left out of the output, as other copies of the weights or no part of the model: {first_of(left)}."
        )
    sides: dict[str, Path | bytes | None] = {name: model.path / name for name in carried}
    _record_dtype(plan)
    if plan.config != model.view.config:
        sides["config.json"] = json_bytes(plan.config)
    if model.index:
        weight_map = {tensor.name: file.name.removeprefix(prefix) for file in weights for tensor in file.tensors}
        sides[model.index.path.name] = json_bytes(_index(model.index.document, weight_map, plan))
    return {name: side for name, side in (sides | plan.side_files).items() if side is not None}


def _index(original: Mapping[str, Any], weight_map: Mapping[str, str], plan: ModelPlan) -> dict[str, Any]:
    metadata = dict(original["metadata"]) if isinstance(original.get("metadata"), dict) else {}
    metadata["total_size"] = sum(tensor.nbytes for tensor in plan.tensors.values())
    if isinstance(metadata.get("total_parameters"), int):
        before = sum(math.prod(tensor.shape) for tensor in plan.model.view.tensors.values())
        metadata["total_parameters"] += sum(math.prod(tensor.shape) for tensor in plan.tensors.values()) - before
    return {**original, "metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}


def _record_dtype(plan: ModelPlan) -> None:
    """transformers casts to the config's type on loading, which would round a widened merge away again."""
    floats = [tensor for tensor in plan.tensors.values() if tensor.type in FLOATS]
    if any(tensor.is_retyped for tensor in floats):
        written = {tensor.type for tensor in floats if tensor.is_retyped or tensor.is_touched}
        name = _DTYPE_NAMES[written.pop() if len(written) == 1 else "F32"]  # F16 and BF16 do not hold each other
        for section in plan.config_sections():
            section.update({key: name for key in ("dtype", "torch_dtype") if section.get(key)})
