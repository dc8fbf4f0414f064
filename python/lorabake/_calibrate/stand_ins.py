"""Temporary models for llama.cpp to run, and the folder that they lie in.

A wide merge stands in for the live adapter, since llama.cpp can hold only plain low-rank pairs.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lorabake import _core
from lorabake._base.dtypes import bits, is_quantized
from lorabake._base.errors import LorabakeError
from lorabake._base.files import scratch_folder
from lorabake._base.reports import Progress
from lorabake._base.stamps import Stamps
from lorabake._calibrate.child import require_llama_cpp
from lorabake._calibrate.llama import ModelFile
from lorabake._calibrate.samples import LONGEST_DIALOGUE, TextFormat
from lorabake._merge.bind import Bound
from lorabake._merge.options import Options
from lorabake._merge.plan import Plan
from lorabake._merge.tensors import ModelPlan, vocabulary_sizes
from lorabake._merge.vocabulary import is_vocabulary_sized
from lorabake._models.files import OpenedModel
from lorabake._models.gguf_tokenizer import TOKENS_KEY
from lorabake._models.view import MAIN_ROLE, ModelView
from lorabake._output.destination import choose_destination
from lorabake._output.files import FileOutput
from lorabake._output.headers import Part, output_header


def runnable(models: Mapping[str, OpenedModel], purpose: str) -> OpenedModel:
    """The model that llama.cpp is to run. Refuses any other kind, and the lack of llama.cpp."""
    model = models.get(MAIN_ROLE) or next(iter(models.values()))
    if model.view.role != MAIN_ROLE or not model.view.llama_cpp_architecture:
        problem = f"{purpose} runs the model with llama.cpp, and {model.view.label} is not a language model in its GGUF"
        raise LorabakeError("unsupported", f"{problem} format. Do without it, or convert the model first.")
    require_llama_cpp()
    return model


def file_of(model: OpenedModel, options: Options) -> ModelFile:
    return ModelFile(model.shards[0].path, model.view.label, options.thread_count)


@contextmanager
def vocabulary_of(plan: ModelPlan, model: OpenedModel, options: Options) -> Iterator[ModelFile]:
    """A file with the tokens of the planned result: the model's own, or a header that is removed after the block."""
    if TOKENS_KEY not in plan.metadata:
        yield file_of(model, options)
        return
    with scratch_folder() as folder:
        path = folder / "vocabulary.gguf"
        header = output_header("gguf", [], plan.metadata, Part(model.shards[0].header, is_joined=True))
        path.write_bytes(header.content.ljust(header.size, b"\0"))
        yield file_of(model, options)._replace(path=path)


def with_tables_of(merged: OpenedModel, base: OpenedModel, bound: Bound) -> OpenedModel | None:
    """The base with the merged model's vocabulary and its tables, if the adapters resize them. Otherwise None."""
    view = base.view
    tables = {name for name in merged.view.tensors if is_vocabulary_sized(view, name)}
    before, after = vocabulary_sizes(view, bound)
    if before == after:
        return None
    tensors = {
        name: one if name in tables else view.tensors.get(name, one) for name, one in merged.view.tensors.items()
    }
    return replace(merged, view=replace(merged.view, label=view.label, tensors=tensors))


def text_format(view: ModelView, edits: Mapping[str, object]) -> TextFormat:
    """That of a model whose metadata gets these edits."""
    metadata = {**view.metadata, **edits}
    template, last = metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.ggml.eos_token_id")
    length = metadata.get(f"{view.gguf_architecture}.context_length")
    return TextFormat(
        template if isinstance(template, str) else None,
        last if isinstance(last, int) else None,
        length if isinstance(length, int) and length > 1 else LONGEST_DIALOGUE,
    )


def check_space(folder: Path, needed: int, remedy: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        problem = f"Running the model takes {needed / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB free"
        raise LorabakeError("io_error", f"{problem}. {remedy}.")


def stand_in_bytes(view: ModelView, type_name: str) -> int:
    """Allows for a tied head, which an adapter may part from the embedding."""
    sizes = [math.prod(tensor.shape) for tensor in view.tensors.values()]
    return int((sum(sizes) + ("output.weight" not in view.tensors) * max(sizes)) * bits(type_name) / 8)


def exact_type(view: ModelView) -> str | None:
    """The type to measure a model in; None if its own will do.

    For weights that are quantized or BF16, llama.cpp rounds the activations too, which would count as a loss.
    """
    return "F16" if any(is_quantized(t.type) or t.type == "BF16" for t in view.tensors.values()) else None


def without_adapters(bound: Bound, view: ModelView) -> Bound:
    core = _core.Bound([view.for_core()], bound.layout)
    return replace(bound, core=core, tensors={view.role: view.tensors}, adapters=[], touched={}, touched_by=[])


@contextmanager
def stand_in(
    model: OpenedModel, bound: Bound, type_name: str | None, folder: Path, options: Options
) -> Iterator[ModelFile]:
    """The model with the adapters of `bound` and in this type, as a file that is removed at the end of the block."""
    if type_name is None and not bound.touched:
        yield file_of(model, options)
        return

    def progress(event: Progress) -> None:
        if options.progress:
            options.progress(replace(event, stage="preparing"))

    own = Options(
        front_end=options.front_end,
        type=type_name,
        backend=options.backend,
        threads=options.threads,
        tokenizer_from=options.tokenizer_from,
        keep_tokenizer=options.keep_tokenizer,
        progress=progress,
    )
    with scratch_folder(folder) as inner:
        models = {MAIN_ROLE: model}
        destination = choose_destination(models, inner / "stand-in.gguf", "", needs_gguf=True, by_role=False)
        plan = Plan([ModelPlan.of_files(model, "gguf", False)], bound, own, None)
        FileOutput(plan, models, destination, Stamps()).write()
        yield file_of(model, options)._replace(path=destination.path)
