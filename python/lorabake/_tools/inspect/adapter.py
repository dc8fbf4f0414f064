"""The facts of an adapter: how it fits a model, what it holds, and what its trainer recorded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lorabake import _core
from lorabake._base.adapter import Adapter
from lorabake._base.dtypes import is_decodable
from lorabake._base.errors import LorabakeError
from lorabake._base.json_files import json_or_none, object_or_empty
from lorabake._base.remedies import worded
from lorabake._base.reports import UnmatchedKey
from lorabake._base.text import first_of
from lorabake._core import OpenedAdapter, ResolvedAdapter
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import Bound, bind
from lorabake._merge.layers import type_label
from lorabake._merge.layouts import NameMap
from lorabake._merge.scales import Scales
from lorabake._models.files import Models
from lorabake._models.view import HIGH_NOISE_ROLE, ModelView
from lorabake._tools.inspect.blocks import BlockChange, by_block
from lorabake._tools.inspect.model import TypeShare, refusal_text, type_shares

_TRIGGER_KEYS = (
    "modelspec.trigger_phrase",
    "trigger_words",
    "trigger_word",
    "trainedWords",
    "instance_prompt",
    "adapter.lora.prompt_prefix",
)
# Our word for each fact, and the keys that may hold it, best first.
_TRAINING_KEYS = {
    "title": ("modelspec.title", "ss_output_name", "general.name"),
    "author": ("modelspec.author", "general.author"),
    "license": ("modelspec.license", "general.license"),
    "date": ("modelspec.date",),
    "trainer": ("ss_network_module",),
    "steps": ("ss_steps", "ss_max_train_steps"),
    "epochs": ("ss_epoch", "ss_num_epochs"),
    "images": ("ss_num_train_images",),
    "resolution": ("modelspec.resolution", "ss_resolution"),
    "learning rate": ("ss_unet_lr", "ss_learning_rate"),
    "optimizer": ("ss_optimizer",),
    "task": ("task_type", "adapter.lora.task_name"),
    "PEFT version": ("peft_version",),
}
_MOST_TAGS = 8


# How it fits a model


@dataclass(frozen=True)
class Landing:
    role: str
    name: str
    type: str
    change: float | None  # |D| / |W|, for the change D to the weight W


@dataclass(frozen=True)
class Fit:
    model_name: str
    fits: bool
    problem: str | None  # what a merge would be refused with
    family: str | None = None
    tensors: list[Landing] = field(default_factory=list)
    blocks: list[BlockChange] = field(default_factory=list)  # of those relative changes, under the model's names
    unmatched: list[UnmatchedKey] = field(default_factory=list)


def _try_on(adapter: OpenedAdapter, model: Models, name_map: NameMap) -> tuple[Fit, ResolvedAdapter | None, list[str]]:
    """How the adapter fits, the adapter as resolved for this model, and the warnings that a merge would have."""
    request = Adapter(adapter.files[0])
    files = open_bases(model)
    models = list(files.values())
    views, name = [opened.view for opened in models], models[0].title
    if [view.role for view in views] == [HIGH_NOISE_ROLE]:
        request = Adapter(request.source, role=HIGH_NOISE_ROLE)
    try:
        bound = bind(views, [request], name_map, strict=False, files=files)
    except LorabakeError as refusal:
        return Fit(name, False, refusal_text(refusal)), None, []
    problem, tensors, (tried,) = None, [], bound.adapters
    try:
        tensors = _landings(bound, views)
        bound.core.check_fit(0, skip_unmatched=False)
    except LorabakeError as refusal:
        problem = refusal_text(refusal)
    prefix = "{}: " if len(views) > 1 else ""
    blocks = by_block((prefix.format(one.role) + one.name, one.change) for one in tensors if one.change is not None)
    fit = Fit(name, problem is None, problem, bound.layout.family, tensors, blocks, bound.unmatched)
    # The warning about skipped keys is `problem` already.
    texts = (worded(warning, "command") for warning in bound.warnings)
    warnings = [text for text in texts if not any(key.key in text for key in bound.unmatched[:1])]
    return fit, tried.resolved, warnings


def _landings(bound: Bound, views: Sequence[ModelView]) -> list[Landing]:
    """Each changed tensor, with its relative change: the noise that the base shows when taken for the result."""
    scales = {view.role: Scales(view) for view in views}
    tasks = {}
    for (role, name), touched in bound.touched.items():
        tensor = bound.tensors[role][name]
        if touched.shape == tensor.shape and is_decodable(tensor.type):
            stored_scale = scales[role].read(tensor)
            scale = stored_scale.for_core() if stored_scale else None
            tasks[role, name] = _core.Task(role, name, compare=tensor, scale_in=scale, scale_out=scale)
    results = bound.model.run(list(tasks.values()), mode="sample").tensors
    changes = {key: result.noise for key, result in zip(tasks, results, strict=True)}
    types = {(role, name): type_label(bound.tensors[role][name]) for role, name in bound.touched}
    return [Landing(*key, type_name, changes.get(key)) for key, type_name in types.items()]


# What it holds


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
    trainer: str | None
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
    fit, resolved, warnings = (None, None, []) if model is None else _try_on(adapter, model, name_map)
    data = resolved.data if resolved else None
    try:
        resolved = resolved or adapter.resolve()
        infos, has_scales = _core.describe(resolved.data, measure=True), True
        warnings += [worded(warning, "command") for warning in resolved.warnings]
    except LorabakeError as refusal:
        # It cannot be merged as it is, but its keys still say much. Its scales may lie in the config that was refused.
        infos, has_scales = _core.describe(_core.AdapterData(adapter.name, adapter.tensors)), False
        message = refusal_text(refusal)
        warnings += [] if fit and fit.problem == message else [message]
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
        format=f"{adapter.convention} ({adapter.container})" if adapter.convention else adapter.container,
        bytes=sum(path.stat().st_size for path in adapter.files),
        family=_core.adapter_family({t.name: t.shape for t in data.tensors} if data else _shapes(adapter)),
        declared_base=adapter.declared_base,
        trainer=adapter.trainer,
        algorithms=dict(Counter(module.algorithm for module in modules if module.algorithm).most_common()),
        scale_sources=list(dict.fromkeys(info.scale_source for info in infos if info.scale_source and has_scales)),
        trigger_words=_trigger_words(metadata),
        frequent_tags=_frequent_tags(metadata),
        training=_training_record(metadata),
        types=type_shares(adapter.tensors),
        modules=modules,
        blocks=by_block((module.name, module.change) for module in modules if module.change is not None),
        fit=fit,
        warnings=list(dict.fromkeys(warnings)),
    )


def _shapes(adapter: OpenedAdapter) -> dict[str, tuple[int, ...]]:
    try:
        return adapter.shapes()
    except LorabakeError:  # reported with the refusal of the whole adapter
        return {}


# What its trainer recorded. That is free text, so nothing about its form is assumed.


def _trigger_words(metadata: Mapping[str, Any]) -> list[str]:
    words = []
    for text in filter(None, (_text(metadata.get(key)) for key in _TRIGGER_KEYS)):
        listed = json_or_none(text)
        words += [str(word).strip() for word in (listed if isinstance(listed, list) else [text])]
    return list(dict.fromkeys(words))


def _frequent_tags(metadata: Mapping[str, Any]) -> list[str]:
    """The captions' commonest tags, which kohya and ai-toolkit count as {data set: {tag: count}}."""
    totals: Counter[str] = Counter()
    for counts in object_or_empty(metadata.get("ss_tag_frequency")).values():
        for tag, count in object_or_empty(counts).items():
            if isinstance(count, int) and tag.strip():
                totals[tag.strip()] += count
    return [tag for tag, _ in totals.most_common(_MOST_TAGS)]


def _training_record(metadata: Mapping[str, Any]) -> dict[str, str]:
    # ai-toolkit nests these two as JSON.
    software, progress = (object_or_empty(metadata.get(key)) for key in ("software", "training_info"))
    nested = {"trainer": software.get("name"), "steps": progress.get("step"), "epochs": progress.get("epoch")}
    record = {}
    for fact, keys in _TRAINING_KEYS.items():
        texts = [_text(value) for value in (nested.get(fact), *map(metadata.get, keys))]
        if any(texts):
            record[fact] = next(filter(None, texts))
    return record


def _text(value: Any) -> str:
    text = str(value).strip()
    return "" if text == "None" else text  # kohya writes the word for an unset option
