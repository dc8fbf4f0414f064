"""The layout of some models, which the core builds from its tables and a user's name map."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.json_files import read_json
from lorabake._models.view import ModelView

NameMap: TypeAlias = PathLike | Mapping[str, Any] | None

MAX_NAME_MAP_BYTES = 2**20


def build_layout(
    views: Sequence[ModelView], name_map: NameMap = None, adapter_shapes: Mapping[str, tuple[int, ...]] | None = None
) -> _core.Layout:
    """`adapter_shapes` holds the keys of all the adapters that will be bound. Without it, the layout serves any."""
    names = None if name_map is None else read_name_map(name_map)
    return _core.build_layout([view.for_core() for view in views], dict(adapter_shapes or {}), names)


def read_name_map(source: PathLike | Mapping[str, Any]) -> _core.NameMap:
    """From a JSON file, or from a mapping of the same form."""
    if isinstance(source, Mapping):
        return _core.NameMap(source, "The name map")
    if not isinstance(source, str | os.PathLike):
        raise LorabakeError("invalid_argument", f"name_map must be a path or a dict, not {type(source).__name__}.")
    return _core.NameMap(read_json(source, MAX_NAME_MAP_BYTES), f"The name map {os.fspath(source)}")
