"""Tables of what llama.cpp's converter makes of each parameter, and their readers for both directions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lorabake._families.direct import without_root
from lorabake._families.language.orders import Order, SizeError, Sizes, halves
from lorabake._families.layout import Target
from lorabake._families.placements import (
    Names,
    Parameters,
    add_constant,
    as_tuple,
    can_join,
    column_count,
    concatenate,
    inverse,
    refused,
    row_count,
    split,
    take_columns,
    take_rows,
    unstack,
)


class Rule(NamedTuple):
    """How one parameter is converted.

    Names hold `#` for the layer's number. Without a suffix they stand for a module's weight and its bias.
    """

    names: Names  # the parameter's alternative names; `*` counts the matrices of a stack
    rows: Order | None = None
    columns: Order | None = None
    added: float = 0.0  # to the weight, by the converter
    # Where the key names several tensors: their row counts, once `rows` is applied.
    sizes: Callable[[Sizes, int], Sequence[int]] = halves
    # Makes the parameter from the key's tensors in some other way than by rows. Such a rule has no reverse.
    build: Callable[[Sequence[Target]], Target] | None = None
    refusal: str | None = None


# A key is a GGUF tensor, or the several that one parameter is cut into. Names alone are a rule that only renames.
Table = Mapping[Names, Rule | Names]
_Entry = tuple[tuple[str, ...], Rule]

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SUFFIXES = (".weight", ".bias")


def entries(table: Table) -> list[_Entry]:
    """Each key's tensors, with its rule."""
    return [(as_tuple(key), rule if isinstance(rule, Rule) else Rule(rule)) for key, rule in table.items()]


def under(parents: Names, names: Names) -> tuple[str, ...]:
    """Each name below each parent."""
    return tuple(f"{parent}.{name}" for parent in as_tuple(parents) for name in as_tuple(names))


def per_layer(gguf_layer: str, trained_layer: Names, table: Table) -> Table:
    """The table with each of its names placed under a layer. `trained_layer` may have alternatives too."""
    return {
        _key(under(gguf_layer, tensors)): rule._replace(names=under(trained_layer, rule.names))
        for tensors, rule in entries(table)
    }


def with_norm_offset(table: Table, but: str = "") -> Table:
    """The table with 1 added to every norm except `but`, as the converter does where a model scales by `1 + weight`."""
    return {
        _key(tensors): rule._replace(added=1.0) if "norm" in tensors[0] and tensors[0] != but else rule
        for tensors, rule in entries(table)
    }


def trained_parameters(gguf: Parameters, table: Table, sizes: Sizes) -> Iterator[tuple[str, Target]]:
    """The parameters as they were before conversion, placed in a GGUF's tensors."""
    index: dict[str, list[_Entry]] = {}
    for tensors, rule in entries(table):
        index.setdefault(tensors[0], []).append((tensors, rule))
    for name in gguf:
        for (tensors, rule), layer, suffix in _matches(name, index):
            parts = [gguf.get(part.replace("#", layer) + suffix) for part in tensors]
            if None not in parts and (target := _undo(rule, [part for part in parts if part], sizes, suffix)):
                for template in as_tuple(rule.names):
                    yield from _named(template.replace("#", layer) + suffix, target)


def converted_parameters(trained: Parameters, table: Table, sizes: Sizes) -> Iterator[tuple[str, Target]]:
    """The GGUF tensors that conversion would give, placed in a checkpoint's tensors, whose names have no root."""
    index: dict[str, list[_Entry]] = {}
    for tensors, rule in entries(table):
        if not rule.build:
            for name in dict.fromkeys(map(without_root, as_tuple(rule.names))):
                index.setdefault(name, []).append((tensors, rule))
    for name, target in trained.items():
        for (tensors, rule), layer, suffix in _matches(name, index):
            names = [part.replace("#", layer) + suffix for part in tensors]
            yield from zip(names, _convert(rule, target, len(names), sizes, suffix), strict=True)


def _key(tensors: tuple[str, ...]) -> Names:
    """A lone tensor's key is its name, so that a later table can replace the entry."""
    return tensors[0] if len(tensors) == 1 else tensors


def _named(name: str, target: Target) -> list[tuple[str, Target]]:
    if "*" not in name:
        return [(name, target)]
    matrices = unstack(target._replace(stacked=True)) if len(target.shape) == 3 and 0 not in target.shape else []
    return [(name.replace("*", str(index)), matrix) for index, matrix in enumerate(matrices)]


def _matches(name: str, index: Mapping[str, list[_Entry]]) -> list[tuple[_Entry, str, str]]:
    """The most exact entries for a name, each with the layer's number and the suffix that the entry leaves out."""
    spellings = [(name, "")]
    if number := _LAYER_NUMBER.search(name):
        spellings.append((f"{name[: number.start()]}#{name[number.end() :]}", number[0]))
    for spelling, layer in spellings:
        for suffix in ("", *_SUFFIXES):
            if spelling.endswith(suffix) and (found := index.get(spelling.removesuffix(suffix))):
                return [(entry, layer, suffix) for entry in found]
    return []


def _undo(rule: Rule, parts: Sequence[Target], sizes: Sizes, suffix: str) -> Target | None:
    if not rule.build and not can_join(parts):
        return None
    target = parts[0]
    try:
        if rule.build or len(parts) > 1:
            target = (rule.build or concatenate)(parts)
        target = _reorder(rule, target, sizes, suffix, inverse)
    except SizeError as error:
        return refused(target, _unknown_order(error))
    if rule.added and suffix != ".bias":
        target = add_constant(target, rule.added)
    return refused(target, rule.refusal) if rule.refusal else target


def _convert(rule: Rule, target: Target, count: int, sizes: Sizes, suffix: str) -> list[Target]:
    if rule.refusal:
        return [refused(target, rule.refusal)] * count
    if rule.added and suffix != ".bias":
        target = add_constant(target, -rule.added)
    try:
        target = _reorder(rule, target, sizes, suffix, lambda order: order)
        return [target] if count == 1 else split(target, rule.sizes(sizes, row_count(target)))
    except SizeError as error:
        return [refused(target, _unknown_order(error))] * count


def _reorder(
    rule: Rule, target: Target, sizes: Sizes, suffix: str, direction: Callable[[tuple[int, ...]], tuple[int, ...]]
) -> Target:
    if 0 in target.shape:  # an empty tensor has any number of rows for free
        return target
    if rule.rows:
        target = take_rows(target, direction(rule.rows(sizes, row_count(target), column_count(target))))
    if rule.columns and suffix != ".bias":
        target = take_columns(target, direction(rule.columns(sizes, column_count(target), row_count(target))))
    return target


def _unknown_order(error: SizeError) -> str:
    return (
        f"conversion to GGUF reorders it head by head, but {error}. Use a file from llama.cpp's converter, or the "
        "model's folder with its config.json"
    )
