"""Types that can only be rounded to nearest may lose an adapter. A trial on some rows finds out before the merge."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from lorabake import _core
from lorabake._base.dtypes import is_quantized, type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import first_of
from lorabake._merge.bind import Bound
from lorabake._merge.tensor_types import widened
from lorabake._merge.tensors import PlannedTensor
from lorabake._merge.verdict import verdict

Sampler: TypeAlias = Callable[[Sequence[PlannedTensor]], _core.RunResult]

_WIDER_TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")
# Any unbiased rounding keeps a change on average. It keeps the model too only if it adds no more noise than this,
# which is about that of a 4-bit quantization.
_MOST_NOISE = 0.15


def check_coarse_types(tensors: Sequence[PlannedTensor], bound: Bound, rounding: str, sample: Sampler) -> None:
    """Refuses a merge in which such a type would lose an adapter, and names the smallest type that keeps it."""
    coarse = [tensor for tensor in tensors if tensor.is_touched and _is_coarse(tensor.type)]
    if coarse and rounding == "stochastic":
        problem = f"{first_of([tensor.name for tensor in coarse])}: {coarse[0].type} has no stochastic rounding"
        raise LorabakeError("unsupported", advise(problem, Remedy("auto_rounding"), Remedy("wider_type")))
    # A float weight lies anywhere between the points of the grid, so nothing pulls it back.
    coarse = [tensor for tensor in coarse if is_quantized(tensor.source.type)]
    if not coarse or rounding != "auto":
        return
    shares = sample([_with_some_importance(tensor) for tensor in coarse]).adapters
    for adapter, share in zip(bound.adapters, shares, strict=True):
        if verdict(share) not in (None, "present"):
            types = ", ".join(sorted({tensor.type for tensor in coarse}))
            wider = next((name for name in _WIDER_TYPES if _keeps(coarse, name, sample)), "F32")
            cost = sum(_as(tensor, wider).nbytes - tensor.nbytes for tensor in tensors if tensor.is_touched)
            total = sum(tensor.nbytes for tensor in tensors)
            problem = (
                f"{adapter.opened.name} would be lost: the steps of {types} are too coarse for its change. The "
                f"smallest type that keeps it is {wider}, which adds {cost / 1e6:,.2f} MB ({cost / total:.0%})"
            )
            raise LorabakeError("adapter_lost", advise(problem, Remedy("merged_type", wider.lower())))


def _is_coarse(type_name: str) -> bool:
    return not type_table()[type_name].has_unbiased_rounding


def _with_some_importance(tensor: PlannedTensor) -> PlannedTensor:
    if tensor.importance is not None or not type_table()[tensor.type].needs_importance:
        return tensor
    columns = tensor.shape[-1] * math.prod(tensor.shape[:-2])
    return replace(tensor, importance=array("f", [1.0]).tobytes() * columns)


def _as(tensor: PlannedTensor, merged_type: str) -> PlannedTensor:
    return replace(tensor, type=widened(tensor, merged_type))


def _keeps(tensors: Sequence[PlannedTensor], merged_type: str, sample: Sampler) -> bool:
    wider = [_as(tensor, merged_type) for tensor in tensors]
    if any(_is_coarse(tensor.type) for tensor in wider):
        return False
    result = sample(wider)
    is_quiet = all((tensor.noise or 0) <= _MOST_NOISE for tensor in result.tensors)
    return is_quiet and all(verdict(share) != "lost" for share in result.adapters)
