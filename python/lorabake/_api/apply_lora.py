"""`apply_lora`: open the inputs, bind the adapters, plan, write, report."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lorabake._base.adapter import Adapter, Adapters, adapter_list
from lorabake._base.files import PathLike, os_errors, scratch_folder, shielded, user_path
from lorabake._base.open_inputs import closing_inputs
from lorabake._base.progress_bar import as_callback
from lorabake._base.reports import ProgressCallback, Report
from lorabake._base.stamps import Stamps
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import Bound, bind
from lorabake._merge.imatrix import read_imatrix
from lorabake._merge.layouts import NameMap
from lorabake._merge.options import Options, Rounding
from lorabake._merge.plan import Plan
from lorabake._merge.tensors import ModelPlan
from lorabake._models.files import Models, OpenedModel
from lorabake._models.hub import reporting_downloads
from lorabake._models.ollama import ollama_name
from lorabake._models.view import MAIN_ROLE
from lorabake._output.destination import Destination, choose_destination
from lorabake._output.files import FileOutput

if TYPE_CHECKING:
    from lorabake._output.ollama import OllamaOutput


def apply_lora(
    model: Models,
    adapter: Adapters,
    output: PathLike | None = None,
    *,
    strength: float = 1.0,
    type: str | None = None,
    merged_type: str | None = None,
    tensor_type_rules: str | Sequence[tuple[str, str]] | None = None,
    imatrix: PathLike | None = None,
    calibrate: PathLike | None = None,
    calibrate_tokens: int | None = None,
    rounding: Rounding = "auto",
    backend: str = "auto",
    threads: int | None = None,
    name_map: NameMap = None,
    tokenizer_from: PathLike | None = None,
    keep_tokenizer: bool = False,
    skip_unmatched: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | bool | None = None,
) -> Report:
    """Merges adapters into a model, and writes the result as a new file or folder. Inputs are never changed.

    Args:
        model: A GGUF, a safetensors file, a model folder, a hub id or "ollama:NAME"; or a dict from role to these.
        adapter: A file, a folder, a hub id, a dict of tensors, an `Adapter` or (path, strength); or a list of these,
            applied in order.
        output: Its suffix chooses the format, and "ollama:NAME" creates a model in Ollama. By default it lies in the
            current folder, named after the inputs.
        strength: Multiplies every adapter's own strength.
        type: The type of every tensor that can have it, such as "q8_0", or one of llama-quantize's mixes, such as
            "Q4_K_M". By default each keeps its own.
        merged_type: Widens the tensors that an adapter changes.
        tensor_type_rules: "REGEX=TYPE,...", or such pairs. The first match overrides the two above.
        imatrix: An importance matrix of llama.cpp's, which keeps rounding noise out of the columns that matter.
        calibrate: A text file, or "auto" for the adapted model's own text. llama.cpp runs the model on it, so that
            rounding errors can cancel in each layer's output. It needs the `calibrate` extra.
        calibrate_tokens: How much text to run. By default, 8,192 tokens.
        rounding: "auto" keeps the adapter best; "nearest" is the classic route; "stochastic" is always unbiased.
        backend: "auto", "cpu", or one that `lorabake --list-backends` shows, such as "cuda" or "cuda1".
        threads: By default, all cores. The output does not depend on it.
        name_map: A file or dict that describes a model that lorabake does not know.
        tokenizer_from: A folder whose tokens, special tokens and chat template the output takes. By default it takes
            those in an adapter's folder, where they differ from the model's.
        keep_tokenizer: Take nothing from an adapter's tokenizer.
        skip_unmatched: Merge what fits, and list the rest in the report.
        dry_run: Plan and check, free space included, and write nothing.
        overwrite: Replace an existing output.
        progress: True for a bar, or a function of a `Progress`. Its exception cancels the merge, and is raised again.

    Raises:
        LorabakeError: For every refusal and failure. Nothing has been written then.
    """
    options = Options(
        front_end="files",
        type=type,
        merged_type=merged_type,
        tensor_type_rules=tensor_type_rules,
        imatrix=imatrix,
        calibrate=calibrate,
        calibrate_tokens=calibrate_tokens,
        rounding=rounding,
        backend=backend,
        threads=threads,
        name_map=name_map,
        tokenizer_from=tokenizer_from,
        keep_tokenizer=keep_tokenizer,
        skip_unmatched=skip_unmatched,
        dry_run=dry_run,
        overwrite=overwrite,
        progress=as_callback(progress),
    )
    with reporting_downloads(options.progress):
        return merge_files(model, adapter_list(adapter, strength), output, options)


@closing_inputs()
def merge_files(model: Models, adapters: Sequence[Adapter], output: PathLike | None, options: Options) -> Report:
    """`apply_lora` behind its arguments, which the command calls too."""
    started = time.perf_counter()
    options = replace(options, progress=options.progress and shielded(options.progress))
    if name := ollama_name(output):
        from lorabake._output.ollama import OllamaOutput, with_projector  # which imports an HTTP client

        models = open_bases(with_projector(model))
        ollama = OllamaOutput(name, models, options)
        with os_errors("use a temporary folder"), scratch_folder() as folder:
            return _merge(models, adapters, partial(ollama.destination, folder), options, started, ollama)
    models = open_bases(model)
    by_role = isinstance(model, Mapping) and set(model) != {MAIN_ROLE}

    def destination(bound: Bound) -> Destination:
        label = "-".join(adapter.opened.name for adapter in bound.adapters)
        return choose_destination(models, output, label, needs_gguf=options.types.needs_gguf, by_role=by_role)

    return _merge(models, adapters, destination, options, started)


def _merge(
    models: Mapping[str, OpenedModel],
    adapters: Sequence[Adapter],
    find_destination: Callable[[Bound], Destination],
    options: Options,
    started: float,
    ollama: "OllamaOutput | None" = None,
) -> Report:
    stamps = Stamps()
    for adapter in adapters:
        if not isinstance(adapter.source, Mapping):
            stamps.take_ahead(user_path(adapter.source))
    with os_errors("plan the merge"):
        views = [opened.view for opened in models.values()]
        bound = bind(views, adapters, options.name_map, options.skip_unmatched, files=models)
        destination = find_destination(bound)
        places = destination.places.items()
        results = [ModelPlan.of_files(models[role], place.format, place.folder is not None) for role, place in places]
        plan = Plan(results, bound, options, read_imatrix(options.imatrix))
        if ollama:
            ollama.plan(plan)
        calibration = None
        if options.calibrate is not None:
            from lorabake._calibrate.calibration import Calibration  # which imports NumPy

            calibration = Calibration(plan, models, destination)
        files = FileOutput(plan, models, destination, stamps, calibration.record if calibration else None)
    with os_errors(f"write {destination.path}"):
        measured = None if options.dry_run else files.write(calibration.around_writing if calibration else nullcontext)
        if ollama and measured:
            ollama.create(destination)
    report = files.report(measured, started)
    report = replace(report, output=ollama.path) if ollama else report
    return calibration.completed(report) if calibration else report
