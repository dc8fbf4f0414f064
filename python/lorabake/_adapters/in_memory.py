"""An adapter that is given as a dict of tensors."""

import re
import struct
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lorabake._base.adapter import Tensors
from lorabake._base.errors import LorabakeError
from lorabake._core import OpenedAdapter, Source, Tensor
from lorabake._models.arrays import contiguous, describe

_NAME_FIELDS = ("name", "ss_output_name", "modelspec.title")
_MAX_NAME = 80


def name_in(metadata: Mapping[str, Any]) -> str:
    """What the adapter calls itself, fit to be part of an output's name."""
    names = (metadata.get(field) for field in _NAME_FIELDS)
    name = next((name for name in names if name and isinstance(name, str)), "adapter")
    return re.sub(r"[^\w.+-]+", "_", name[:_MAX_NAME])


def copied_adapter(tensors: Tensors, metadata: Mapping[str, Any] | None) -> OpenedAdapter:
    """Copies them, since they may be trained on meanwhile, or be views of the weights that a merge writes."""
    name = name_in(metadata or {})
    label = f"<{name} in memory>"
    return OpenedAdapter.memory(name, label, [_copied(key, tensors[key], label) for key in sorted(tensors)], metadata)


def scalar(name: str, value: float) -> Tensor:
    return Tensor(name, "F64", (), Source.memory(struct.pack("<d", value), name))


def _copied(key: str, value: Any, label: str) -> Tensor:
    if isinstance(value, Real):
        return scalar(key, float(value))
    array = describe(key, contiguous(value))
    if array.problem:
        raise LorabakeError("invalid_argument", f"{label}: {key} {array.problem}.")
    return Tensor(key, array.type, array.shape, Source.memory(array.tensor(key, label).read(), label))
