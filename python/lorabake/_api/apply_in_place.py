"""`apply_in_place`: one merge into a caller's arrays, which keeps no way back."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from lorabake import _core
from lorabake._base.adapter import Adapters, adapter_list
from lorabake._base.errors import LorabakeError, errors_worded_for, unworded
from lorabake._base.files import PathLike
from lorabake._base.open_inputs import closing_inputs
from lorabake._base.progress_bar import as_callback
from lorabake._base.remedies import prefixed
from lorabake._base.reports import ProgressCallback, Report
from lorabake._merge.layouts import NameMap
from lorabake._merge.options import Options, Rounding
from lorabake._merge.plan import Measured
from lorabake._models.resident import Weights
from lorabake._output.arrays import ArrayOutput, plan_arrays


def apply_in_place(
    weights: Weights,
    adapter: Adapters,
    *,
    strength: float = 1.0,
    metadata: Mapping[str, Any] | None = None,
    config: Any = None,
    imatrix: PathLike | None = None,
    rounding: Rounding = "auto",
    backend: str = "auto",
    threads: int | None = None,
    name_map: NameMap = None,
    skip_unmatched: bool = False,
    dry_run: bool = False,
    progress: ProgressCallback | bool | None = None,
    on_merged: Callable[[], object] | None = None,
) -> Report:
    """Merges adapters into arrays in memory, for good and without copying them. `Switcher` can take them out again.

    The merge is computed twice: once to find every fault, and once to write. Other arguments are `apply_lora`'s.

    Args:
        weights: A dict from name to NumPy array, PyTorch tensor or `Blocks`; or from role to such a dict.
        metadata: The GGUF's key-values, if the weights come from one.
        config: The model's config.json as a dict, or a transformers config.
        dry_run: Stop after the first pass, and report what it measured.
        progress: Called during the first pass only, so that a cancellation always leaves the weights as they were.
        on_merged: Called once the weights are merged, on another thread, before any signal's exception can be raised.
            Python may raise one even as this function returns, so only this call tells that case from a cancellation.

    Raises:
        LorabakeError: For every refusal and failure. No weight has changed then, unless the message says so.
    """
    started = time.perf_counter()
    with errors_worded_for("arrays"), closing_inputs():
        options = Options(
            front_end="arrays",
            imatrix=imatrix,
            rounding=rounding,
            backend=backend,
            threads=threads,
            name_map=name_map,
            skip_unmatched=skip_unmatched,
            dry_run=dry_run,
            progress=as_callback(progress),
        )
        arrays = plan_arrays(weights, adapter_list(adapter, strength), metadata, config, options, is_copied=False)
        measured = arrays.dry_run()
        if dry_run:
            return arrays.report(measured, started)
        written: list[Measured] = []
        try:
            _core.call_uninterrupted(lambda: _write(arrays, written, on_merged))
            return arrays.report(written[0], started)
        except BaseException as error:
            if written:  # as `add_note` does from Python 3.11 on
                vars(error).setdefault("__notes__", []).append("lorabake had merged the weights by then, wholly.")
            raise


def _write(arrays: ArrayOutput, written: list[Measured], on_merged: Callable[[], object] | None) -> None:
    preface = "The weights are partly merged, so load them again. The cause: "
    try:
        written.append(arrays.write(reports_progress=False))
    except LorabakeError as error:  # memory ran out, or an adapter's file changed between the passes
        raise LorabakeError(error.code, prefixed(preface, unworded(error))) from None
    except MemoryError:
        raise LorabakeError("out_of_memory", f"{preface}there is not enough memory.") from None
    if on_merged:
        on_merged()
