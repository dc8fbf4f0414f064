"""Whether rounding noise dwarfs an adapter's change in a denoiser. Only a heavy adapter outweighs its noise there."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lorabake import _core
from lorabake._base.dtypes import bits
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._merge.bind import Bound
from lorabake._merge.tensors import PlannedTensor
from lorabake._models.view import TensorKey

# Above this, the measured denoiser lost over a third of the effect on a single prediction: see docs/rounding.md.
_DROWNING_RATIO = 4
_MOST_MEASURED = 5
_FINE_BITS = 8


class Change(NamedTuple):
    tensor: PlannedTensor
    size: float  # |D| / |W|


def measure_changes(tensors: Iterable[PlannedTensor], bound: Bound, threads: int) -> list[Change]:
    """Of a few of a denoiser's coarse tensors, before they are written: the base's error as a result is the change."""
    if not bound.layout.has_denoiser:
        return []
    touched = ((tensor, bound.tensors[tensor.role][tensor.name]) for tensor in tensors if tensor.is_touched)
    coarse = [(tensor, base) for tensor, base in touched if _stays_coarse(tensor, base)]
    few = coarse[:: math.ceil(len(coarse) / _MOST_MEASURED) or 1]
    tasks = [_core.Task(*tensor.key, compare=base) for tensor, base in few]
    results = bound.model.run(tasks, threads=threads).tensors if tasks else []
    return [Change(tensor, own.noise) for (tensor, _), own in zip(few, results, strict=True) if own.noise]


def denoiser_noise_warnings(
    changes: Iterable[Change], results: Mapping[TensorKey, _core.TensorResult]
) -> list[Message]:
    ratios = sorted(((results[tensor.key].noise or 0) / size, tensor.keeps_layer) for tensor, size in changes)
    median, is_layer = ratios[len(ratios) // 2] if ratios else (0, False)
    if median <= _DROWNING_RATIO:
        return []
    problem = (
        f"The change is small for so coarse a type, and rounding it in added noise of {median:.1f} times its size. "
        "Images can then differ visibly from the live adapter's, even where all of its change is kept"
    )
    return [advise(problem, Remedy("merged_type", "bf16" if is_layer else "q8_0"), "start from a finer base")]


def _stays_coarse(tensor: PlannedTensor, base: _core.Tensor) -> bool:
    """Narrowing asks for its noise."""
    before = _core.stored_bits(base)
    if tensor.keeps_layer:
        return before < _FINE_BITS
    return tensor.shape == base.shape and before <= bits(tensor.type) < _FINE_BITS
