"""A rule says what llama.cpp's converter makes of one parameter. It is read in either direction."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lorabake._families.direct import without_root
from lorabake._families.language.orders import Order, SizeError, Sizes, halves
from lorabake._families.layout import Target
from lorabake._families.placements import (
    Parameters,
    add_constant,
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
    """Names hold `#` for the layer's number. Without a suffix they stand for a module's weight and its bias."""

    names: str  # the parameter's, with spaces between alternatives; `*` counts the matrices of a stack
    rows: Order | None = None
    columns: Order | None = None
    added: float = 0.0  # to the weight, by the converter
    # Where the key names several tensors, with " + " between them: their row counts, once `rows` is applied.
    sizes: Callable[[Sizes, int], Sequence[int]] = halves
    # Makes the parameter from the key's tensors in some other way than by rows. Such a rule has no reverse.
    build: Callable[[Sequence[Target]], Target] | None = None
    refusal: str | None = None


# From GGUF names to rules. A string is a rule that only renames.
Table = Mapping[str, Rule | str]

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SUFFIXES = (".weight", ".bias")


def per_layer(gguf_layer: str, trained_layer: str, table: Table) -> dict[str, Rule]:
    """The table with each of its names placed under a layer. `trained_layer` may have alternatives too."""
    placed = {}
    for key, rule in _rules(table):
        names = " ".join(f"{layer}.{name}" for layer in trained_layer.split() for name in rule.names.split())
        placed[" + ".join(f"{gguf_layer}.{part}" for part in key.split(" + "))] = rule._replace(names=names)
    return placed


def with_norm_offset(table: Table, but: str = "") -> dict[str, Rule]:
    """For models that scale by `1 + weight`: the converter stores the sum."""
    is_shifted = {key: "norm" in key and key != but for key in table}
    return {key: rule._replace(added=1.0) if is_shifted[key] else rule for key, rule in _rules(table)}


def trained_parameters(gguf: Parameters, table: Table, sizes: Sizes) -> Iterator[tuple[str, Target]]:
    """The parameters as they were before conversion, placed in a GGUF's tensors."""
    index: dict[str, list[tuple[str, Rule]]] = {}
    for key, rule in _rules(table):
        index.setdefault(key.split(" + ")[0], []).append((key, rule))
    for name in gguf:
        for key, rule, layer, suffix in _matches(name, index):
            parts = [gguf.get(part.replace("#", layer) + suffix) for part in key.split(" + ")]
            if None not in parts and (target := _undo(rule, [part for part in parts if part], sizes, suffix)):
                for template in rule.names.split():
                    yield from _named(template.replace("#", layer) + suffix, target)


def converted_parameters(trained: Parameters, table: Table, sizes: Sizes) -> Iterator[tuple[str, Target]]:
    """The GGUF tensors that conversion would give, placed in a checkpoint's tensors, whose names have no root."""
    index: dict[str, list[tuple[str, Rule]]] = {}
    for key, rule in _rules(table):
        if not rule.build:
            for name in dict.fromkeys(map(without_root, rule.names.split())):
                index.setdefault(name, []).append((key, rule))
    for name, target in trained.items():
        for key, rule, layer, suffix in _matches(name, index):
            names = [part.replace("#", layer) + suffix for part in key.split(" + ")]
            yield from zip(names, _convert(rule, target, len(names), sizes, suffix), strict=True)


def _rules(table: Table) -> list[tuple[str, Rule]]:
    return [(key, Rule(rule) if isinstance(rule, str) else rule) for key, rule in table.items()]


def _named(name: str, target: Target) -> list[tuple[str, Target]]:
    if "*" not in name:
        return [(name, target)]
    matrices = unstack(target._replace(stacked=True)) if len(target.shape) == 3 and 0 not in target.shape else []
    return [(name.replace("*", str(index)), matrix) for index, matrix in enumerate(matrices)]


def _matches(name: str, index: Mapping[str, list[tuple[str, Rule]]]) -> list[tuple[str, Rule, str, str]]:
    """The most exact entries for a name, each with the layer's number and the suffix that the entry leaves out."""
    spellings = [(name, "")]
    if number := _LAYER_NUMBER.search(name):
        spellings.append((f"{name[: number.start()]}#{name[number.end() :]}", number[0]))
    for spelling, layer in spellings:
        for suffix in ("", *_SUFFIXES):
            if spelling.endswith(suffix) and (entries := index.get(spelling.removesuffix(suffix))):
                return [(key, rule, layer, suffix) for key, rule in entries]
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
