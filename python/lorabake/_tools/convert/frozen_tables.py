"""PEFT saves the token table and the head whole once either has a pair, though training never changed them.

llama.cpp's format has no place for them. They can be dropped if the model holds the same values, which is checked row
by row: a few tokens that were initialised anew before training must not be lost among the many that were not.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lorabake import _core
from lorabake._adapters import ModelTargets, OpenedAdapter, ResolvedAdapter, lies_in
from lorabake._base.dtypes import byte_count, is_decodable, most_noise
from lorabake._base.names import TOKEN_TABLES
from lorabake._families.layout import Layout
from lorabake._merge.bind import BindCache
from lorabake._models.view import ModelView

_BAND_ROWS = 1024
# Rows of tokens that never occurred are all but zero, and underflow: they count as this share of the mean norm.
_LEAST_NORM = 0.01


class WithoutFrozenTables(BindCache):
    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> ResolvedAdapter:
        resolved = super().resolve(adapter, layout, views)
        data = resolved.data
        if adapter.convention != "PEFT":
            return resolved
        model, trained = ModelTargets(layout, views), tuple(adapter.config.get("modules_to_save") or ())
        tables = [view.tensors[name] for view in views for name in TOKEN_TABLES if name in view.tensors]

        def is_frozen_copy(saved: _core.Tensor) -> bool:
            if saved.name.removesuffix(".weight").endswith(trained):
                return False
            target = model.parameter(saved.name)
            return any(lies_in(target, table.name) and _agree(saved, table) for table in tables)

        needed = [tensor for tensor in data.tensors if not is_frozen_copy(tensor)]
        return replace(
            resolved, data=_core.AdapterData(data.name, needed, data.scales, data.scale_source, data.architecture)
        )


def _agree(saved: _core.Tensor, stored: _core.Tensor) -> bool:
    """Whether they differ by no more than their types explain."""
    if saved.shape != stored.shape or not all(is_decodable(one.type) for one in (saved, stored)):
        return False
    tolerance = most_noise(saved.type) + most_noise(stored.type)
    for first in range(0, saved.shape[0], _BAND_ROWS):
        rows, stored_rows = _band(saved, first), _band(stored, first)
        norms, errors = np.linalg.norm(rows, axis=1), np.linalg.norm(rows - stored_rows, axis=1)
        if not np.all(errors <= tolerance * np.maximum(norms, _LEAST_NORM * norms.mean())):
            return False
    return True


def _band(tensor: _core.Tensor, first: int) -> NDArray[np.float32]:
    rows, columns = tensor.shape
    shape = (min(_BAND_ROWS, rows - first), columns)
    offset = tensor.offset + first * byte_count(tensor.type, [tensor.strides[0] if tensor.strides else columns])
    band = _core.Tensor(tensor.name, tensor.type, shape, tensor.source, offset, tensor.strides)
    return np.frombuffer(band.read_f32(), np.float32).reshape(shape)
