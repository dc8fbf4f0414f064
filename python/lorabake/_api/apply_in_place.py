"""`apply_in_place`: one merge into a caller's arrays, which keeps no way back."""

import time
from collections.abc import Mapping
from typing import Any

from lorabake._base.adapter import Adapters, adapter_list
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.reports import Report
from lorabake._merge.bind import NameMap
from lorabake._merge.plan import Rounding
from lorabake._merge.report import ProgressCallback
from lorabake._models.resident import Weights, open_resident
from lorabake._output.arrays import MemoryMerge, Settings, bind_resident
from lorabake._output.shield import uninterrupted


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
    progress: ProgressCallback | None = None,
) -> Report:
    """Merges adapters into arrays in memory, for good and without copying them. `Switcher` can take them out again.

    The merge is computed twice: once to find every fault, and once to write. Other arguments are `apply_lora`'s.

    Args:
        weights: A dict from name to NumPy array, PyTorch tensor or `Blocks`; or from role to such a dict.
        metadata: The GGUF's key-values, if the weights come from one.
        config: The model's config.json as a dict, or a transformers config.
        dry_run: Stop after the first pass, and report what it measured.
        progress: Called during the first pass only, so that a cancellation always leaves the weights as they were.

    Raises:
        LorabakeError: For every refusal and failure. No weight has changed then, unless the message says so.
    """
    started = time.perf_counter()
    settings = Settings.parse(rounding, imatrix, backend, threads, name_map, skip_unmatched)
    adapters = adapter_list(adapter, strength)
    resident = open_resident(weights, metadata, config)
    merge = MemoryMerge(resident, bind_resident(resident, adapters, settings), settings, progress)
    result = merge.rehearse()
    resident.check_unmoved()
    if not dry_run:
        try:
            result = uninterrupted(lambda: merge.write(None))
        except LorabakeError as error:  # memory ran out, or an adapter's file changed between the passes
            message = f"The weights are partly merged, so load them again. The cause: {error.message}"
            raise LorabakeError(error.code, message) from None
    return merge.report(result, started, dry_run)
