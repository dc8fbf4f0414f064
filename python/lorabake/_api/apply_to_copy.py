"""`apply_to_copy`: one merge of a caller's arrays into new ones."""

import time
from collections.abc import Mapping
from typing import Any

from lorabake._base.adapter import Adapters, adapter_list
from lorabake._base.errors import errors_worded_for
from lorabake._base.files import PathLike
from lorabake._base.open_inputs import closing_inputs
from lorabake._base.progress_bar import as_callback
from lorabake._base.reports import ProgressCallback, Report
from lorabake._merge.layouts import NameMap
from lorabake._merge.options import Options, Rounding
from lorabake._models.resident import Weights
from lorabake._output.arrays import plan_arrays


def apply_to_copy(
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
    progress: ProgressCallback | bool | None = None,
) -> tuple[dict[str, Any], Report]:
    """Merges adapters into copies of the arrays that they change. The arguments are `apply_in_place`'s.

    Returns:
        A dict like `weights`, and the report. Each changed array is a new one of its kind, on the CPU. The others are
        the very objects that were given. Those are only read, so they may be read-only, or shared with another model.

    Raises:
        LorabakeError: For every refusal and failure.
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
            progress=as_callback(progress),
        )
        arrays = plan_arrays(weights, adapter_list(adapter, strength), metadata, config, options, is_copied=True)
        merged, measured = arrays.write_copies()
        return merged, arrays.report(measured, started)
