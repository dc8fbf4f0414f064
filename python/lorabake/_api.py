"""`apply_lora`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from lorabake._adapter import Adapters, PathLike
from lorabake._report import Progress, Report


def apply_lora(
    model: PathLike | Mapping[str, PathLike],
    adapter: Adapters,
    output: PathLike | None = None,
    *,
    strength: float = 1.0,
    type: str | None = None,
    merged_type: str | None = None,
    tensor_type_rules: str | Sequence[tuple[str, str]] | None = None,
    imatrix: PathLike | None = None,
    rounding: Literal["auto", "nearest", "stochastic"] = "auto",
    backend: str = "auto",
    threads: int | None = None,
    name_map: PathLike | Mapping[str, Any] | None = None,
    tokenizer_from: PathLike | None = None,
    skip_unmatched: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Callable[[Progress], object] | None = None,
) -> Report:
    raise NotImplementedError
