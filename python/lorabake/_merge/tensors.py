"""Which tensors an output holds: the model's own, grown where an adapter is larger, untied heads and new modules."""

import copy
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from lorabake import _core
from lorabake._base.dtypes import byte_count, is_decodable
from lorabake._base.errors import LorabakeError
from lorabake._base.names import ORIGINAL_SHAPE_KEY
from lorabake._base.remedies import Message, prefixed
from lorabake._merge.bind import Bound
from lorabake._merge.vocabulary import is_vocabulary_sized
from lorabake._models.files import OpenedModel
from lorabake._models.gguf_tokenizer import GgufTokenizer
from lorabake._models.view import ModelView, TensorKey

Format: TypeAlias = Literal["gguf", "safetensors", "memory"]

_CLASSIFIER = re.compile(r"(score|classifier|classifier\.out_proj)\.weight")


class ArrayEdit(NamedTuple):
    """A GGUF's array at another length, or with other values at some places. `values` has all that are past its end."""

    length: int
    values: Mapping[int, Any]


# A metadata key's new value, or None to drop the key.
MetadataEdit: TypeAlias = str | int | list[str] | ArrayEdit | None


@dataclass
class PlannedTensor:
    """One tensor of the result, and the model's tensor that it is computed from."""

    role: str
    name: str
    type: str
    shape: tuple[int, ...]
    source: _core.Tensor
    shard: int  # which of the model's files it goes with
    is_touched: bool = False
    is_new: bool = False  # the base does not store it
    content: bytes | None = None  # given outright, so that the core has no task for it
    importance: bytes | None = None
    hessians: Sequence[_core.Tensor | None] = ()  # one for each expert, from calibration
    scale_in: _core.ValueScale | None = None
    scale_out: _core.ValueScale | None = None
    keeps_type: bool = False  # whatever type is asked for
    keeps_layer: bool = False  # it is the codes of a quantized layer, whose task writes its scales too

    @property
    def key(self) -> TensorKey:
        return self.role, self.name

    @property
    def is_retyped(self) -> bool:
        return self.type != self.source.type

    @property
    def nbytes(self) -> int:
        return byte_count(self.type, self.shape)

    def task(self, sink: _core.Sink | None = None, offset: int = 0) -> _core.Task:
        return _core.Task(
            self.role,
            self.name,
            sink=sink,
            offset=offset,
            type=None if self.keeps_layer else self.type,
            importance=self.importance,
            scale_in=self.scale_in,
            scale_out=self.scale_out,
            hessians=self.hessians,
        )


@dataclass
class ModelPlan:
    """One model's result. The first fields say what form it takes; each step of planning edits the others."""

    view: ModelView
    format: Format  # of the result; arrays keep their model's
    shard_of: Mapping[str, int]  # the model's tensors that the result holds, in order, and which file each is in
    files: OpenedModel | None = None  # None for arrays
    is_folder: bool = False  # the result has a config and side files

    config: dict[str, Any] = field(default_factory=dict)  # written only if it differs from the input's
    tensors: dict[str, PlannedTensor] = field(default_factory=dict)
    metadata: dict[str, MetadataEdit] = field(default_factory=dict)
    side_files: dict[str, bytes | dict[str, Any] | None] = field(default_factory=dict)  # edits; a dict is JSON
    warnings: list[Message] = field(default_factory=list)
    resized: tuple[int, int] | None = None  # the vocabulary's size before and after, if they differ
    provenance: dict[Path, dict[str, Any]] = field(default_factory=dict)  # more fields, by an adapter's path

    @classmethod
    def of_files(cls, files: OpenedModel, format: Format, is_folder: bool) -> "ModelPlan":
        shards = enumerate(files.shards)
        shard_of = {tensor.name: number for number, shard in shards for tensor in shard.header.tensors}
        return cls(files.view, format, shard_of, files, is_folder, copy.deepcopy(dict(files.view.config)))

    @classmethod
    def of_arrays(cls, view: ModelView, written: Iterable[str]) -> "ModelPlan":
        """Arrays that are not written are no part of the plan."""
        return cls(view, view.format, dict.fromkeys(written, 0))

    @property
    def role(self) -> str:
        return self.view.role

    @property
    def is_converted(self) -> bool:
        return self.format != self.view.format

    @property
    def is_grown(self) -> bool:
        return self.resized is not None and self.resized[0] < self.resized[1]

    def config_sections(self) -> list[dict[str, Any]]:
        """The config, and those of its parts that describe the language model."""
        return [self.config, *(part for key in _core.TEXT_CONFIGS if isinstance(part := self.config.get(key), dict))]


def list_tensors(plan: ModelPlan, bound: Bound) -> None:
    """Fills `plan.tensors`, in the model's own types, and edits the config to match."""
    for name, shard in plan.shard_of.items():
        plan.tensors[name] = _planned(plan.role, bound.tensors[plan.role][name], shard, bound)
    for tie in (tie for tie in bound.layout.ties if tie.role == plan.role):
        if bound.core.breaks(tie):
            _untie(plan, bound, tie)
        elif (plan.role, tie.embedding) in bound.touched and {tie.embedding, tie.head} <= plan.tensors.keys():
            del plan.tensors[tie.head]  # a stored copy of the table, which would now be stale
            if plan.config:  # a loader whose default is an untied head would make a random one
                plan.config.setdefault("tie_word_embeddings", True)
    for tensor in plan.tensors.values():
        before = plan.view.tensors.get(tensor.name, tensor.source).shape
        if tensor.shape[:1] != before[:1]:
            _record_vocabulary(plan, bound, tensor, before[0])
        elif tensor.shape != before:
            _record_input_channels(plan.config, before[1], tensor.shape[1])
    if plan.role == next(iter(bound.tensors)):
        _add_new_modules(plan, bound)
    if plan.is_converted and plan.format == "safetensors":
        _restore_shapes(plan, bound)


def vocabulary_sizes(view: ModelView, bound: Bound) -> tuple[int, int]:
    """The rows of the model's largest token table, as it is and as the adapters make it. Zeros if it has none."""
    sizes = [
        (tensor.shape[0], (bound.touched.get((view.role, name)) or bound.tensors[view.role][name]).shape[0])
        for name, tensor in view.tensors.items()
        if len(tensor.shape) == 2 and is_vocabulary_sized(view, name)
    ]
    return max(sizes, default=(0, 0))


def _planned(role: str, tensor: _core.Tensor, shard: int, bound: Bound) -> PlannedTensor:
    touched = bound.touched.get((role, tensor.name))
    shape = touched.shape if touched else tensor.shape
    return PlannedTensor(role, tensor.name, tensor.type, shape, tensor, shard, is_touched=touched is not None)


def _untie(plan: ModelPlan, bound: Bound, tie: _core.Tie) -> None:
    changer = bound.adapters_of_tie(tie)[0].opened.name
    problem = f"{changer} makes the embedding differ from the output head, which {plan.view.label} ties to it"
    if tie.refusal:
        raise LorabakeError("unsupported", prefixed(f"{problem}: ", tie.refusal))
    if plan.format == "safetensors":
        _require_config(plan, problem)
        for section in plan.config_sections():
            section["tie_word_embeddings"] = False
    head = _planned(plan.role, bound.tensors[tie.role][tie.head], plan.tensors[tie.embedding].shard, bound)
    head.is_new = tie.head not in plan.tensors
    plan.tensors[tie.head] = head
    plan.warnings.append(f"{problem}. The output stores the head apart, as {tie.head} ({head.nbytes / 1e6:,.1f} MB).")


def _require_config(plan: ModelPlan, problem: str) -> None:
    if not plan.is_folder or not plan.view.config:
        remedy = "Give the model's folder, with its config.json, and a folder as the output"
        raise LorabakeError("unsupported", f"{problem}. That needs a change of the config. {remedy}.")


def _record_input_channels(config: dict[str, Any], old: int, new: int) -> None:
    if config.get("in_channels") == old:
        if "out_channels" in config and config["out_channels"] is None:
            config["out_channels"] = old  # diffusers takes None to mean "as many as go in"
        config["in_channels"] = new


def _record_vocabulary(plan: ModelPlan, bound: Bound, tensor: PlannedTensor, old: int) -> None:
    """Refuses a table that is resized without the others. A GGUF's tokenizer follows later."""
    new = tensor.shape[0]
    problem = f"{tensor.name} {'grows' if new > old else 'shrinks'} from {old:,} to {new:,} tokens"
    is_table = is_vocabulary_sized(plan.view, tensor.name)
    if not (plan.format == "gguf" and is_table and plan.files and GgufTokenizer(plan.files).can_change):
        _require_config(plan, problem)
    for other in plan.tensors.values():
        before = plan.view.tensors.get(other.name, other.source).shape
        if is_vocabulary_sized(plan.view, other.name) and before[:1] == (old,) and other.shape[0] != new:
            remedy = 'Save the adapter with both, as `modules_to_save=["embed_tokens", "lm_head"]` does'
            raise LorabakeError("unsupported", f"{problem}, but {other.name} has {other.shape[0]:,}. {remedy}.")
    sections = plan.config_sections() if plan.config else []
    for section in [section for section in sections if section.get("vocab_size") in (old, new)] or sections[-1:]:
        section["vocab_size"] = new
    if new < old and not plan.resized:
        plan.warnings.append(
            f"The vocabulary shrinks from {old:,} to {new:,} rows, as in training. No token had the rest."
        )
    plan.resized = (old, new)
    for adapter in bound.adapters_of(plan.role, tensor.name):
        plan.provenance[adapter.opened.path] = {"vocabulary": {"before": old, "after": new}}


def _add_new_modules(plan: ModelPlan, bound: Bound) -> None:
    added: dict[str, str] = {}
    for adapter in bound.adapters:
        request, opened = adapter.request, adapter.opened
        for tensor in adapter.resolved.new_tensors if request.strength else ():
            problem = f"{opened.name} brings {tensor.name}, a module that {plan.view.label} lacks"
            if plan.format == "gguf":
                remedy = "Merge into the safetensors model, and convert the result"
                raise LorabakeError("unsupported", f"{problem}, and llama.cpp refuses unknown tensors. {remedy}.")
            if tensor.name in added:
                raise LorabakeError("unsupported", f"{problem}, and so does {added[tensor.name]}. Merge one of them.")
            added[tensor.name] = opened.name
            last = len(plan.files.shards) - 1 if plan.files else 0
            planned = PlannedTensor(plan.role, tensor.name, tensor.type, tensor.shape, tensor, last, is_new=True)
            planned.content = _finite_content(tensor, opened.name)
            plan.tensors[tensor.name] = planned
            if plan.config and _CLASSIFIER.fullmatch(tensor.name):
                _record_labels(plan.config, tensor.shape[0])


def _finite_content(tensor: _core.Tensor, adapter: str) -> bytes:
    if is_decodable(tensor.type) and not math.isfinite(sum(memoryview(tensor.read_f32()).cast("f"))):
        raise LorabakeError("not_finite", f"{tensor.name} of {adapter} holds NaN or infinity: its training diverged.")
    return tensor.read()


def _record_labels(config: dict[str, Any], count: int) -> None:
    """transformers sizes a classifier by the config's labels, of which there are two by default."""
    labels = config.get("id2label")
    if (len(labels) if isinstance(labels, dict) else 2) != count:
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
        config["label2id"] = {f"LABEL_{index}": index for index in range(count)}


def _restore_shapes(plan: ModelPlan, bound: Bound) -> None:
    """Undoes the reshaping by which GGUF writers fit tensors to blocks (ComfyUI) or to four axes (sd.cpp)."""
    targets = (target for part in bound.layout.components if part.role == plan.role for target in part.targets)
    shapes = {target.tensors[0]: target.shape for target in targets if len(target.shape) == 5}
    for tensor in plan.tensors.values():
        shape = plan.view.metadata.get(ORIGINAL_SHAPE_KEY + tensor.name) or shapes.get(tensor.name)
        is_shape = isinstance(shape, list | tuple) and all(isinstance(size, int) and size > 0 for size in shape)
        if shape and is_shape and math.prod(shape) == math.prod(tensor.shape):
            tensor.shape = tuple(shape)
