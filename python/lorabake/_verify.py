"""`verify`."""

from collections.abc import Callable, Mapping
from typing import Any

from lorabake._adapter import Adapters, PathLike
from lorabake._report import Progress, Verification


def verify(
    model: PathLike | Mapping[str, PathLike],
    adapter: Adapters,
    merged: PathLike | Mapping[str, PathLike],
    *,
    strength: float = 1.0,
    threads: int | None = None,
    name_map: PathLike | Mapping[str, Any] | None = None,
    skip_unmatched: bool = False,
    progress: Callable[[Progress], object] | None = None,
) -> Verification:
    raise NotImplementedError
