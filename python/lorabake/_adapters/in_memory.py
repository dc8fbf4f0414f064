"""An adapter that is given as a dict of tensors, as the weights file that would hold them."""

import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from lorabake._adapters.files import WeightsFile
from lorabake._adapters.modules import scalar
from lorabake._base.adapter import Tensors
from lorabake._base.errors import LorabakeError
from lorabake._core import Source, Tensor
from lorabake._models.arrays import contiguous, describe

_NAME_FIELDS = ("name", "ss_output_name", "modelspec.title")
_MAX_NAME = 80


def name_in(metadata: Mapping[str, Any]) -> str:
    """What the adapter calls itself, fit to be part of an output's name."""
    names = (metadata.get(field) for field in _NAME_FIELDS)
    name = next((name for name in names if name and isinstance(name, str)), "adapter")
    return re.sub(r"[^\w.+-]+", "_", name[:_MAX_NAME])


def read_tensors(tensors: Tensors, metadata: Mapping[str, Any]) -> WeightsFile:
    """Copies them, since they may be trained on meanwhile, or be views of the weights that a merge writes."""
    label = f"<{name_in(metadata)} in memory>"
    copies = [_copied(key, tensors[key], label) for key in sorted(tensors)]
    return WeightsFile(Path(label), "memory", copies, dict(metadata))


def _copied(key: str, value: Any, label: str) -> Tensor:
    if isinstance(value, Real):
        return scalar(key, float(value))
    array = describe(key, contiguous(value))
    if array.problem:
        raise LorabakeError("invalid_argument", f"{label}: {key} {array.problem}.")
    return Tensor(key, array.type, array.shape, Source.memory(array.tensor(key, label).read(), label))
