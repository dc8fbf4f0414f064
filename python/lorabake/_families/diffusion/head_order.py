"""Fused attention that is stored either as all q, all k, all v ("stacked"), or as q, k, v for each head."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from lorabake._base.errors import LorabakeError
from lorabake._families.diffusion.parts import Part
from lorabake._families.diffusion.schema import HeadOrder
from lorabake._families.hints import Hints
from lorabake._families.layout import Span, Target
from lorabake._families.placements import inverse, take_rows, whole
from lorabake._models.view import ModelView

_MAX_ROWS = 2**18  # an order lists each row, and a small file can claim any number


def is_stored_by_head(part: Part, view: ModelView) -> bool:
    rule = part.family.head_order
    return rule is not None and view.config.get("_class_name") == rule.by_head_class and _is_fused(part, rule)


def is_order_assumed(part: Part, view: ModelView) -> bool:
    """Whether the model is taken to be stacked, as every published single file is, with nothing in it to show that."""
    rule = part.family.head_order
    if rule is None or not _is_fused(part, rule) or view.format == "gguf" or is_stored_by_head(part, view):
        return False
    return not any(name.endswith(rule.stacked_signs) for name in part.shapes)


def in_both_orders(targets: Sequence[Target], part: Part, view: ModelView, hints: Hints) -> Iterator[Target]:
    """`targets`, which take the model to be stacked, where they really lie; and those for adapters of other orders."""
    rule = part.family.head_order
    if rule is None:
        yield from targets
        return
    ending, is_by_head = f".{rule.stacked}.weight", is_stored_by_head(part, view)
    norms = (math.prod(shape) for name, shape in part.shapes.items() if name.endswith(rule.head_norms))
    head = next(norms, rule.head_size)
    for given in targets:
        is_moved = is_by_head and given.placements[0].tensor.endswith(ending)
        target = _in_head_order(given, view, head) if is_moved else given
        yield target
        paths = [name.removesuffix(ending) for name in target.names if name.endswith(ending)]
        if paths and hints.may_reach(rule.by_head) and (order := _stacked_rows(target.shape[0], head)):
            yield take_rows(target, order)._replace(names=[f"{path}.{rule.by_head}.weight" for path in paths])
        if paths and not hints.names_are_mapped:  # a name map gives this name to one of the other two
            yield target._replace(names=[f"{path}.{rule.unknown}.weight" for path in paths], refusal=rule.refusal)


def _is_fused(part: Part, rule: HeadOrder) -> bool:
    return any(name.endswith(f".{rule.stacked}.weight") for name in part.shapes)


def _in_head_order(target: Target, view: ModelView, head: int) -> Target:
    (placement,) = target.placements
    shape = view.original_shape(placement.tensor)
    order = _stacked_rows(shape[0] if shape else 0, head)
    if not order:
        problem = f"{placement.tensor} of {view.label} is {list(shape)}, which is not q, k and v for heads of {head}"
        raise LorabakeError("invalid_file", f"{problem}. Download the model again.")
    start, length, _ = placement.rows or Span(0, len(order))
    stacked = take_rows(whole(placement.tensor, shape), inverse(order))
    return take_rows(stacked, range(start, start + length))._replace(names=target.names)


@lru_cache(maxsize=8)
def _stacked_rows(rows: int, head: int) -> tuple[int, ...]:
    """For each row in the order of heads, its place when stacked. Empty if the rows are not whole heads."""
    if not head or rows % (3 * head) or rows > _MAX_ROWS:
        return ()
    third = rows // 3
    return tuple(
        part * third + start + row for start in range(0, third, head) for part in range(3) for row in range(head)
    )
