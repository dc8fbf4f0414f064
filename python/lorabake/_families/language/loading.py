"""Reads `renamings` against a model: its parameters as transformers holds them in memory."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lorabake._families.language.orders import SizeError, Sizes, divide
from lorabake._families.language.renamings import RENAMINGS, Loaded, Renaming
from lorabake._families.layout import Target
from lorabake._families.placements import (
    Parameters,
    add_aliases,
    as_tuple,
    can_join,
    column_count,
    concatenate,
    refused,
    row_count,
    split,
    stack,
    take_rows,
    transpose,
    unstack,
)

_Named = list[tuple[str, Target]]


def add_loaded_names(parameters: Parameters, configs: Sequence[Mapping[str, Any]]) -> None:
    """Adds the parameters that transformers makes of these. `configs` are the model's and those nested in it.

    Nothing tells which tensors belong to which config, so each one's table is tried on all names, and on what the
    tables before it made of them. A name that two tensors come to have is given to neither.
    """
    stored = list(parameters.items())
    loaded: _Named = []
    for config in configs:
        for renaming in filter(None, map(RENAMINGS.get, _kinds(config))):
            renamed = _renamed([*stored, *loaded], renaming, Sizes(config))
            known = {(name, id(target)) for name, target in loaded}
            loaded += [(name, one) for name, one in renamed if name not in parameters and (name, id(one)) not in known]
    add_aliases(parameters, loaded)


def nested_configs(config: Mapping[str, Any], depth: int = 3) -> list[Mapping[str, Any]]:
    """The config, and then those of the model's parts. Only the first of each `model_type` is kept."""
    sections = [section for section in config.values() if isinstance(section, Mapping)] if depth else []
    found: dict[str, Mapping[str, Any]] = {}
    for one in (config, *(inner for section in sections for inner in nested_configs(section, depth - 1))):
        found.setdefault(str(one.get("model_type")), one)
    return list(found.values())


def _kinds(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures")
    return [str(kind) for kind in (config.get("model_type"), *(classes[:1] if isinstance(classes, list) else ()))]


def _renamed(named: _Named, renaming: Renaming, sizes: Sizes) -> _Named:
    for key, entry in renaming.items():
        first, *others = as_tuple(key)
        loaded = entry if isinstance(entry, Loaded) else Loaded(entry)
        text, pattern = max(re.split(r"[#^]", first), key=len), _pattern(first)
        targets = dict(named) if others else {}
        result: _Named = []
        for name, target in named:
            if text in name and (match := pattern.search(name)):
                parts = [target, *filter(None, (targets.get(_replaced(match, other)) for other in others))]
                names = [_replaced(match, new) for new in as_tuple(loaded.names)]
                if len(parts) > len(others) and can_join(parts):
                    whole = concatenate(parts) if others else target
                    result += zip(names, _load(whole, loaded, len(names), sizes), strict=True)
            else:
                result.append((name, target))
        named = result
    return named


@cache
def _pattern(key: str) -> re.Pattern[str]:
    levels = re.escape(key.removeprefix("^")).replace(r"\#", r"(\d+)")
    return re.compile(("^" if key.startswith("^") else r"(?<![^.])") + levels + (r"(?![^.])" if levels else ""))


def _replaced(match: re.Match[str], levels: str) -> str:
    """The name with `levels` in place of the match, whose numbers fill their `#` in turn."""
    middle = levels.removeprefix("^").replace("#", "{}").format(*match.groups())
    pieces = (match.string[: match.start()], middle, match.string[match.end() :])
    return ".".join(piece.strip(".") for piece in pieces if piece)


def _load(target: Target, loaded: Loaded, count: int, sizes: Sizes) -> list[Target]:
    if loaded.stacked and len(target.shape) == 3 and 0 not in target.shape:
        target = target._replace(stacked=True)
    if count == 1 and not (loaded.transposed or loaded.rows):
        return [target]
    try:
        if target.stacked:
            experts = [_matrices(expert, loaded, count, sizes) for expert in unstack(target)]
            return [stack(parts) for parts in zip(*experts, strict=True)]
        return _matrices(target, loaded, count, sizes)
    except SizeError as error:
        reason = f"transformers rearranges it on loading, but {error}. Give the model's folder with its config.json"
        return [refused(target, reason)] * count


def _matrices(target: Target, loaded: Loaded, count: int, sizes: Sizes) -> list[Target]:
    if loaded.transposed:
        target = transpose(target)
    if loaded.rows:
        target = take_rows(target, loaded.rows(sizes, row_count(target), column_count(target)))
    rows = row_count(target)
    return split(target, loaded.sizes(sizes, rows) if loaded.sizes else [divide(rows, count)] * count)
