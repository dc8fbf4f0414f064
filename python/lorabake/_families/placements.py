"""Targets made from other targets: cut, reordered, transposed, joined and stacked, with their placements following."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

from lorabake._base.errors import LorabakeError
from lorabake._families.layout import Placement, Span, Target

# Every name that a component answers to. The targets' own `names` stay empty until `named_targets`.
Parameters = dict[str, Target]
# One name or several, as tables write them.
Names = str | tuple[str, ...]
Indices = range | tuple[int, ...]

MAX_EXPERTS = 16_384  # each becomes a target, and a small file can claim any number


def as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def whole(tensor: str, shape: Sequence[int], stacked: bool = False) -> Target:
    """The parameter that is exactly this stored tensor."""
    return Target((), tuple(shape), (Placement(tensor),), stacked)


def refused(like: Target, reason: str) -> Target:
    """The same target with a refusal. One that it has already stays."""
    return like._replace(refusal=like.refusal or reason)


def named_targets(parameters: Parameters) -> list[Target]:
    """One target for each distinct object, under all its names."""
    groups: dict[int, tuple[list[str], Target]] = {}
    for name, target in parameters.items():
        groups.setdefault(id(target), ([], target))[0].append(name)
    return [Target(names, *target[1:]) for names, target in groups.values()]


def add_aliases(parameters: Parameters, aliases: Iterable[tuple[str, Target]]) -> None:
    """Adds the names that are free. One that two different targets claim is given to neither."""
    claims: dict[str, Target | None] = {}
    for name, target in aliases:
        if name not in parameters and claims.setdefault(name, target) != target:
            claims[name] = None
    parameters.update((name, target) for name, target in claims.items() if target)


def row_count(target: Target) -> int:
    return math.prod(target.shape[: 2 if target.stacked else 1])


def column_count(target: Target) -> int:
    return math.prod(_row_shape(target))


def transpose(target: Target) -> Target:
    placements = tuple(placement._replace(transposed=not placement.transposed) for placement in target.placements)
    return Target((), (column_count(target), row_count(target)), placements, refusal=target.refusal)


def add_constant(target: Target, constant: float) -> Target:
    """The parameter that gives `target` once `constant` is added to it."""
    placements = tuple(placement._replace(added=placement.added + constant) for placement in target.placements)
    return target._replace(placements=placements)


def take_rows(target: Target, indices: Indices) -> Target:
    """`target[indices]`, for indices without repeats."""
    rows = row_count(target)
    placements = tuple(
        _with_row_span(placement, span, rows)
        for placement in target.placements
        for span in _select(_row_span(placement, rows), indices)
    )
    return Target((), (len(indices), *_row_shape(target)), placements, refusal=target.refusal)


def take_columns(target: Target, indices: Indices) -> Target:
    return transpose(take_rows(transpose(target), indices))


def concatenate(parts: Sequence[Target]) -> Target:
    """The rows of all parts, one part after another."""
    placements: list[Placement] = []
    offset = 0
    for part in parts:
        rows = row_count(part)
        for placement in part.placements:
            _append(placements, _with_row_span(placement, _shift(_row_span(placement, rows), offset), rows))
        offset += rows
    refusal = next((part.refusal for part in parts if part.refusal), None)
    return Target((), (offset, *_row_shape(parts[0])), tuple(placements), refusal=refusal)


def side_by_side(parts: Sequence[Target]) -> Target:
    """The columns of all parts, one part after another."""
    return transpose(concatenate([transpose(part) for part in parts]))


def stack(experts: Sequence[Target]) -> Target:
    return concatenate(experts)._replace(shape=(len(experts), *experts[0].shape), stacked=True)


def unstack(target: Target) -> list[Target]:
    """The matrices of a stacked target."""
    count, rows, columns = target.shape
    if count > MAX_EXPERTS:
        raise LorabakeError("unsupported", f"A stack of {count:,} experts is over the limit of {MAX_EXPERTS:,}.")
    placements: list[list[Placement]] = [[] for _ in range(count)]
    for placement in target.placements:
        span = _row_span(placement, count * rows)
        held = (span.source, span.source + span.length - 1) if isinstance(span.source, int) else span.source
        for expert in range(min(held) // rows, max(held) // rows + 1):
            for piece in _select(span, range(expert * rows, (expert + 1) * rows)):
                placements[expert].append(_with_row_span(placement, piece, count * rows))
    return [Target((), (rows, columns), tuple(own), refusal=target.refusal) for own in placements]


def split(target: Target, sizes: Sequence[int]) -> list[Target]:
    """Consecutive parts of `sizes` rows each. In a stack, every expert is cut."""
    if target.stacked:
        return [stack(parts) for parts in zip(*(split(expert, sizes) for expert in unstack(target)), strict=True)]
    return [take_rows(target, range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def join(parts: Sequence[Target]) -> Target:
    """The reverse of `split`."""
    if parts[0].stacked:
        return stack([concatenate(expert) for expert in zip(*map(unstack, parts), strict=True)])
    return concatenate(parts)


def can_join(parts: Sequence[Target]) -> bool:
    """Whether the parts agree in everything but their number of rows."""
    return len({(part.stacked and part.shape[0], _row_shape(part)) for part in parts}) == 1


@lru_cache(maxsize=64)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _row_shape(target: Target) -> tuple[int, ...]:
    return tuple(target.shape[2 if target.stacked else 1 :])


def _row_span(placement: Placement, rows: int) -> Span:
    """The span along whichever stored axis holds the parameter's rows."""
    return (placement.columns if placement.transposed else placement.rows) or Span(0, rows)


def _with_row_span(placement: Placement, span: Span, old_rows: int) -> Placement:
    tensor, rows, columns, transposed, width, added = placement
    if transposed:
        # The default width follows the parameter's row count, which is about to change.
        return Placement(tensor, rows, span, True, width or old_rows, added)
    return Placement(tensor, span, columns, False, width, added)


def _append(placements: list[Placement], placement: Placement) -> None:
    """Lengthens the last placement instead, where the new one carries on from it."""
    if placements and not placement.transposed:
        last = placements[-1]
        before, after = last.rows, placement.rows
        if before and after and isinstance(before.source, int) and last.tensor == placement.tensor:
            follows = (after.start, after.source) == (before.start + before.length, before.source + before.length)
            if follows and last[2:] == placement[2:]:
                placements[-1] = last._replace(rows=before._replace(length=before.length + after.length))
                return
    placements.append(placement)


def _shift(span: Span, offset: int) -> Span:
    source = span.source + offset if isinstance(span.source, int) else _shifted(span.source, offset)
    return Span(span.start, span.length, source)


@lru_cache(maxsize=1024)
def _shifted(indices: tuple[int, ...], offset: int) -> tuple[int, ...]:
    return tuple(index + offset for index in indices)


def _select(span: Span, indices: Indices) -> Sequence[Span]:
    """The stretches of a span that hold some of `indices`, with sources that count along `indices`."""
    if isinstance(span.source, int) and isinstance(indices, range) and indices.step == 1:
        first, end = max(span.source, indices.start), min(span.source + span.length, indices.stop)
        return [Span(span.start + first - span.source, end - first, first - indices.start)] if first < end else []
    runs = _runs(span.source, span.length, indices)
    return [Span(span.start + run.start, run.length, run.source) for run in runs]


@lru_cache(maxsize=1024)  # every layer repeats the same few selections
def _runs(source: int | tuple[int, ...], length: int, indices: Indices) -> tuple[Span, ...]:
    held = range(source, source + length) if isinstance(source, int) else source
    position = {index: place for place, index in enumerate(indices)}
    runs: list[tuple[int, list[int]]] = []
    for offset, index in enumerate(held):
        if index in position:
            if not runs or runs[-1][0] + len(runs[-1][1]) != offset:
                runs.append((offset, []))
            runs[-1][1].append(position[index])
    return tuple(Span(start, len(places), _compact(places)) for start, places in runs)


def _compact(places: list[int]) -> int | tuple[int, ...]:
    return places[0] if places == list(range(places[0], places[0] + len(places))) else tuple(places)
