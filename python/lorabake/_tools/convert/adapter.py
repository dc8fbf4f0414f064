"""`lorabake convert`: which format is wanted, and what it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorabake import _core
from lorabake._adapters import open_adapter
from lorabake._base.adapter import Adapter
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors
from lorabake._base.remedies import Message, Remedy, advise, worded
from lorabake._base.reports import UnmatchedKey
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import bind
from lorabake._merge.layouts import NameMap
from lorabake._models.files import Models, OpenedModel
from lorabake._output.destination import Destination, check_inputs_open_alike
from lorabake._output.headers import OutputHeader, output_header
from lorabake._output.staging import write_safely
from lorabake._tools.convert import llama_cpp, self_contained
from lorabake._tools.convert.outputs import input_files, output_path, write_tensors


@dataclass(frozen=True)
class Conversion:
    output: str
    format: str
    adapters: list[str]
    tensors: int  # in the output
    bytes_out: int
    unmatched: list[UnmatchedKey]
    warnings: list[str]


@dataclass(frozen=True)
class _Contents:
    format: str
    sources: Sequence[_core.OpenedAdapter]
    tensors: Sequence[_core.Tensor]
    header: OutputHeader
    unmatched: list[UnmatchedKey]
    warnings: Sequence[Message]


def convert_adapter(
    adapters: Sequence[Adapter],
    model: Models | None,
    output: str | None,
    *,
    type: str | None = None,
    name_map: NameMap = None,
    skip_unmatched: bool = False,
    overwrite: bool = False,
) -> Conversion:
    models = [] if model is None else list(open_bases(model).values())
    suffix = output_path(output, "adapter.gguf").suffix.lower()
    with os_errors("read the adapter"):
        if suffix == ".gguf":
            contents = _for_llama_cpp(adapters, models, type or "F32", name_map, skip_unmatched)
        elif suffix == ".safetensors":
            _check_is_plain_copy(adapters, type)
            contents = _self_contained(adapters[0], models, name_map, skip_unmatched)
        else:
            raise LorabakeError("invalid_argument", f"The output {output} must end in .gguf or .safetensors.")
    names = [source.name for source in contents.sources]
    path = output_path(output, f"{'-'.join(names)}-lora.gguf")
    inputs = [*input_files(models, name_map), *(p for source in contents.sources for p in source.files)]
    size = contents.header.size
    given = {opened.files: request.source for opened, request in zip(contents.sources, adapters, strict=True)}
    check_inputs_open_alike(Destination(path, False, {}), [path.name], models, given)
    with write_safely(path, overwrite=overwrite, inputs=inputs, size=size) as file:
        write_tensors(file, contents.header, contents.tensors)
    warnings = [worded(warning, "command") for warning in contents.warnings]
    return Conversion(str(path), contents.format, names, len(contents.tensors), size, contents.unmatched, warnings)


def _for_llama_cpp(
    adapters: Sequence[Adapter], models: Sequence[OpenedModel], type: str, name_map: NameMap, skip_unmatched: bool
) -> _Contents:
    if len(models) != 1 or models[0].view.format != "gguf":
        problem = "llama.cpp's adapters follow the layout of one GGUF model, which may be in any quantization"
        advice = advise(problem, Remedy("convert_for_model"), Remedy("convert_to_safetensors"))
        raise LorabakeError("invalid_argument", advice)
    view = models[0].view
    bound = bind([view], adapters, name_map, skip_unmatched, cache=llama_cpp.WithoutFrozenTables())
    sources = [adapter.opened for adapter in bound.adapters]
    metadata = llama_cpp.metadata(bound, view, models[0].title)
    tensors = llama_cpp.tensors(bound, view, type)
    header = output_header("gguf", tensors, metadata)
    return _Contents("llama.cpp (GGUF)", sources, tensors, header, bound.unmatched, bound.warnings)


def _check_is_plain_copy(adapters: Sequence[Adapter], type: str | None) -> None:
    first = adapters[0]
    if len(adapters) > 1 or first.strength != 1 or first.rules or first.role or type:
        raise LorabakeError(
            "invalid_argument",
            "A safetensors output is one adapter as it was trained. Give strengths, rules, types and further "
            "adapters when you merge it.",
        )


def _self_contained(
    adapter: Adapter, models: Sequence[OpenedModel], name_map: NameMap, skip_unmatched: bool
) -> _Contents:
    """Keys for a component that no given model holds stay in the file: only the unmatched ones are skipped."""
    unmatched: list[UnmatchedKey] = []
    if models:
        bound = bind([model.view for model in models], [adapter], name_map, skip_unmatched)
        (only,) = bound.adapters
        opened, resolved, unmatched = only.opened, only.resolved, bound.unmatched
        warnings = bound.core.own_warnings(0) + bound.core.skipped_warnings(0)
    else:
        opened = open_adapter(adapter.source)
        resolved = opened.resolve()
        self_contained.check_needs_no_model(opened, resolved)
        warnings = list(resolved.warnings)
        if skip_unmatched or name_map is not None:
            problem = "Without a model, no key is matched, renamed or skipped"
            warnings.append(advise(problem, Remedy("convert_for_model")))
    tensors = self_contained.tensors(opened, resolved, {entry.key for entry in unmatched})
    header = output_header("safetensors", tensors, self_contained.metadata(opened))
    return _Contents("safetensors", [opened], tensors, header, unmatched, warnings)
