"""`apply_lora`: open the inputs, bind the adapters, plan, write, report."""

import time
from collections.abc import Mapping, Sequence
from typing import get_args

from lorabake import _core
from lorabake._base.adapter import Adapters, adapter_list
from lorabake._base.files import PathLike, os_errors, shielded, user_path
from lorabake._base.reports import Report, TensorReport
from lorabake._base.stamps import Stamps
from lorabake._merge.bases import backend_name, check_choice, open_bases, thread_count
from lorabake._merge.bind import NameMap, bind
from lorabake._merge.plan import Merge, Rounding, Settings
from lorabake._merge.report import ProgressCallback, adapter_reports, loss_warnings
from lorabake._merge.tensor_types import TypeRequest, check_format
from lorabake._models.files import Models
from lorabake._models.view import MAIN_ROLE
from lorabake._output.destination import choose_destination
from lorabake._output.files import Outputs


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
    rounding: Rounding = "auto",
    backend: str = "auto",
    threads: int | None = None,
    name_map: NameMap = None,
    tokenizer_from: PathLike | None = None,
    skip_unmatched: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> Report:
    """Merges adapters into a model, and writes the result as a new file or folder. Inputs are never changed.

    Args:
        model: A GGUF, a safetensors file, a model folder or a hub id; or a dict from role to these.
        adapter: A file, a folder, a hub id or an `Adapter`; or a list of these, applied in order.
        output: Its suffix chooses the format. By default it lies in the current folder, named after the inputs.
        strength: Multiplies every adapter's own strength.
        type: The type of every tensor that can have it, such as "q8_0". By default each keeps its own.
        merged_type: Widens the tensors that an adapter changes.
        tensor_type_rules: "REGEX=TYPE,...", or such pairs. The first match overrides the two above.
        imatrix: An importance matrix of llama.cpp's, which keeps rounding noise out of the columns that matter.
        rounding: "auto" keeps the adapter best; "nearest" is the classic route; "stochastic" is always unbiased.
        backend: "auto", "cpu", or one that `lorabake --list-backends` shows, such as "cuda" or "cuda1".
        threads: By default, all cores. The output does not depend on it.
        name_map: A file or dict that describes a model that lorabake does not know.
        tokenizer_from: A folder whose chat template and end-of-text token the output takes.
        skip_unmatched: Merge what fits, and list the rest in the report.
        dry_run: Plan and check, free space included, and write nothing.
        overwrite: Replace an existing output.
        progress: Called with a `Progress`. An exception from it cancels the merge, and is raised again.

    Raises:
        LorabakeError: For every refusal and failure. Nothing has been written then.
    """
    started = time.perf_counter()
    check_choice(rounding, get_args(Rounding), "rounding")
    backend = backend_name(backend)
    types = TypeRequest.parse(type, merged_type, tensor_type_rules)
    progress = shielded(progress) if progress else None
    workers = thread_count(threads)
    settings = Settings(types, imatrix, name_map, tokenizer_from, rounding, workers, backend, overwrite, progress)
    adapters = adapter_list(adapter, strength)
    models = open_bases(model, adapters)
    stamps = Stamps()
    for each in adapters:
        stamps.take_ahead(user_path(each.source))
    with os_errors("plan the merge"):
        bound = bind([opened.view for opened in models.values()], adapters, name_map, skip_unmatched)
        chosen = _core.choose_backend(backend, bound.model, workers)
        label = "-".join(adapter.opened.name for adapter in bound.adapters)
        by_role = isinstance(model, Mapping) and set(model) != {MAIN_ROLE}
        destination = choose_destination(models, output, label, needs_gguf=types.needs_gguf, by_role=by_role)
        for role, opened in models.items():
            check_format(opened.view, destination.places[role], types)
        merge = Merge(models, bound, destination, settings, stamps)
        size = merge.outputs.size
    with os_errors(f"write {destination.path}"):
        measured, result = ({}, None) if dry_run else merge.run(chosen)
    tensors = _tensor_reports(merge.outputs, measured)
    findings = [*result.warnings, *loss_warnings(bound, measured, result, tensors, rounding)] if result else []
    return Report(
        output=destination.path,
        model_name=next(iter(models.values())).title,
        family=bound.layout.family,
        rounding=rounding,
        backend=result.backend if result else chosen.name,
        dry_run=dry_run,
        bytes_in=sum(opened.size for opened in models.values()),
        bytes_out=size,
        adapters=adapter_reports(bound, result),
        tensors=tensors,
        unmatched=bound.unmatched,
        warnings=list(dict.fromkeys([*map(str, bound.warnings), *merge.warnings, *findings])),
        seconds=time.perf_counter() - started,
    )


def _tensor_reports(outputs: Outputs, measured: Mapping[tuple[str, str], _core.TensorResult]) -> list[TensorReport]:
    reports = []
    for file in outputs.weights:
        for tensor in (tensor for tensor in file.tensors if tensor.is_touched or tensor.is_retyped or tensor.is_new):
            result = measured.get((tensor.role, tensor.name)) if tensor.is_touched else None
            kept, noise = (result.share.kept, result.noise) if result else (None, None)
            type_in = None if tensor.is_new else tensor.source.type
            reports.append(TensorReport(file.name, tensor.name, type_in, tensor.type, kept, noise))
    return reports
