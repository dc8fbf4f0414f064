"""A user's description of a model that the tables do not know: renames, packed modules and rotary row orders."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from lorabake._base.errors import LorabakeError
from lorabake._base.json_files import read_json
from lorabake._base.text import quoted
from lorabake._families.direct import without_root
from lorabake._families.hints import Hints
from lorabake._families.language.orders import SizeError, rope
from lorabake._families.layout import Component, Layout, Target
from lorabake._families.packed import PACKINGS, Packing, PartSizes, packed_targets
from lorabake._families.placements import Parameters, add_aliases, inverse, named_targets, refused, take_rows

NameMapSource = str | os.PathLike[str] | Mapping[str, Any]

NAME_MAP_VERSION = 1

MAX_BYTES = 2**20
MAX_NAME_LENGTH = 512
# Each entry is tried on every name of the model, and parts that are packed in turn multiply.
MAX_ENTRIES = {"substring": 1000, "prefix": 1000, "suffix": 1000, "packed": 32, "rope_heads": 256}
MAX_PARTS = 64  # of all packed modules
MAX_PACKED_PARTS = 2


def _replace_suffix(name: str, old: str, new: str) -> str:
    return name.removesuffix(old) + new


# Each kind of rename, in the order that they run: whether a rule matches a name, and what it makes of it.
_RENAMES: dict[str, tuple[Callable[[str, str], bool], Callable[[str, str, str], str]]] = {
    "substring": (str.__contains__, lambda name, old, new: name.replace(old, new, 1)),
    "prefix": (str.startswith, lambda name, old, new: new + name.removeprefix(old)),
    "suffix": (str.endswith, _replace_suffix),
}
_FIELDS = ("version", *_RENAMES, "packed", "rope_heads")
_QUERY_KEY_VALUE = [re.compile(rf"(?<![a-vx-z])({word}|{word[0]})(?![a-z])") for word in ("query", "key", "value")]


@dataclass(frozen=True)
class NameMap:
    label: str
    renames: list[tuple[str, str, str | None]]  # kind, old, new; None leaves the tensor without a new name
    packings: list[Packing]
    rope_heads: Mapping[str, int]

    def rename(self, name: str) -> str | None:
        """The adapter's name for a tensor of the model, or None if a rule drops it."""
        for kind, old, new in self.renames:
            matches, apply = _RENAMES[kind]
            if matches(name, old):
                if new is None:
                    return None
                name = apply(name, old, new)
                if len(name) > MAX_NAME_LENGTH:
                    _fail(self.label, f"makes a name over the limit of {MAX_NAME_LENGTH} characters: {quoted(name)}")
        return name


def read_name_map(source: NameMapSource) -> NameMap:
    """Reads and checks a name map, from a JSON file or from a mapping of the same form."""
    if isinstance(source, Mapping):
        label, document = "The name map", source
    elif isinstance(source, str | os.PathLike):
        label, document = f"The name map {os.fspath(source)}", read_json(source, MAX_BYTES)
    else:
        raise LorabakeError("invalid_argument", f"name_map must be a path or a dict, not {type(source).__name__}.")
    if unknown := [field for field in document if field not in _FIELDS]:
        _fail(label, f"has the unknown field {unknown[0]!r}. Its fields are {', '.join(_FIELDS)}")
    version = document.get("version")
    if isinstance(version, bool) or version != NAME_MAP_VERSION:
        found = f"has the version {version!r}" if "version" in document else "gives no version"
        _fail(label, f'{found}. This release reads "version": {NAME_MAP_VERSION}')
    renames = [
        (kind, old, _checked(label, f"{kind} rule {old!r}", new, new is None or _is_name(new), "text or null"))
        for kind in _RENAMES
        for old, new in _section(label, document, kind).items()
    ]
    packings = [_packing(label, name, entry) for name, entry in _section(label, document, "packed").items()]
    parts = [f".{part}" for packing in packings for part in packing.parts]
    endings = tuple(f".{packing.packed}" for packing in packings)
    if len(parts) > MAX_PARTS or sum(part.endswith(endings) for part in parts) > MAX_PACKED_PARTS:
        _fail(label, f"is over the limit of {MAX_PARTS} parts of packed modules, {MAX_PACKED_PARTS} of them packed too")
    rope_heads = {
        name: int(_checked(label, f"rope_heads entry {name!r}", heads, _is_count(heads), "a whole number above 0"))
        for name, heads in _section(label, document, "rope_heads").items()
    }
    return NameMap(label, renames, packings, rope_heads)


def with_name_map(layout: Layout, name_map: NameMap, stored: set[str], hints: Hints) -> Layout:
    """The layout with the map's names added. `stored` holds the names of the tensors in the model's files."""
    names = [name for component in layout.components for target in component.targets for name in target.names]
    for module in name_map.rope_heads:
        if not any(_is_in(name, module) for name in names):
            _fail(name_map.label, f"gives rope_heads for {module!r}, but no module of the model ends in that name")
    components = [_extended(component, name_map, stored, hints) for component in layout.components]
    return replace(layout, components=components, mismatch_advice=_advice(name_map, sorted(stored)))


def _fail(label: str, problem: str) -> NoReturn:
    raise LorabakeError("invalid_config", f"{label} {problem}.")


def _checked(label: str, what: str, value: Any, is_valid: bool, expected: str) -> Any:
    if not is_valid:
        _fail(label, f"has {value!r} for the {what}, which must be {expected}")
    return value


def _is_name(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME_LENGTH and value.isprintable()


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0 and value % 1 == 0


def _section(label: str, document: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    section = document.get(field)
    if section is None:
        return {}
    _checked(label, f"field {field!r}", section, isinstance(section, Mapping), 'an object, {"name": ...}')
    if len(section) > MAX_ENTRIES[field]:
        _fail(label, f"is over the limit of {MAX_ENTRIES[field]:,} entries in {field!r}")
    # An empty prefix is the way to put something before every name.
    if any(not _is_name(key) or (not key and field != "prefix") for key in section):
        _fail(label, f"has a name in {field!r} that is empty, not text, or over {MAX_NAME_LENGTH} characters")
    return dict(section)


def _packing(label: str, name: str, entry: object) -> Packing:
    fields: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"parts": entry}
    _checked(label, f"packed module {name!r}", entry, set(fields) <= {"parts", "sizes"}, 'only "parts" and "sizes"')
    parts, sizes = fields.get("parts"), fields.get("sizes")
    are_names = isinstance(parts, list | tuple) and all(_is_name(part) and part for part in parts)
    is_list = are_names and 0 < len(set(parts or ())) == len(parts or ())
    parts = tuple(_checked(label, f"parts of {name!r}", parts, is_list, "a list of different names"))
    if sizes is not None:
        fits = isinstance(sizes, list | tuple) and len(sizes) == len(parts) and all(map(_is_count, sizes))
        expected = f"{len(parts)} whole numbers above 0"
        return Packing(name, parts, tuple(map(int, _checked(label, f"sizes of {name!r}", sizes, fits, expected))))
    known = next((packing for packing in PACKINGS if packing.parts == parts), None)
    if known:
        return known._replace(packed=name)
    if len(parts) == 3 and all(word.search(part) for word, part in zip(_QUERY_KEY_VALUE, parts, strict=True)):
        return Packing(name, parts, PartSizes.QKV)
    return Packing(name, parts, (1,) if len(parts) == 1 else PartSizes.ANY)


def _is_in(name: str, module: str) -> bool:
    return f".{name}".endswith((f".{module}.weight", f".{module}.bias"))


def _extended(component: Component, name_map: NameMap, stored: set[str], hints: Hints) -> Component:
    parameters: Parameters = {name: target for target in component.targets for name in target.names}
    renamed = _renamed(parameters, name_map, stored, _reordered_tensors(component))
    parameters |= renamed
    # The user's packed modules come before the built-in ones, but after the names that the model itself has.
    own = {name: target for name, target in parameters.items() if name in stored or name in renamed}
    packed = packed_targets(own, name_map.packings, hints=hints)
    parameters |= packed | {without_root(name): one for name, one in packed.items() if without_root(name) not in own}
    add_aliases(parameters, packed_targets(parameters, name_map.packings, hints=hints).items())
    add_aliases(parameters, packed_targets(renamed, hints=hints).items())
    return replace(component, targets=named_targets(parameters))


def _renamed(parameters: Parameters, name_map: NameMap, stored: set[str], reordered: Mapping[str, str]) -> Parameters:
    new_names = {name: name_map.rename(name) for name in parameters}
    kept = {name for name, new in new_names.items() if new == name}
    sources = {name: name for name in kept & stored}
    renamed: Parameters = {}
    # Stored tensors first: their new names must be unique, while a second spelling just gives way.
    for name in sorted(parameters, key=lambda name: name not in stored):
        new = new_names[name]
        if not new or new == name:
            continue
        if name in stored and sources.setdefault(new, name) != name:
            _fail(name_map.label, f"gives the name {new} to both {sources[new]} and {name}")
        # A name that the tables have for this very tensor stays, with the row order that they know.
        if new not in kept or (name in stored and _tensors(parameters[new]) != _tensors(parameters[name])):
            renamed.setdefault(new, _in_adapter_order(name_map, name, parameters[name], reordered))
    return renamed


def _tensors(target: Target) -> set[str]:
    return {placement.tensor for placement in target.placements}


def _reordered_tensors(component: Component) -> dict[str, str]:
    """Each tensor that the model's own table reorders, with the name under which it does."""
    return {
        placement.tensor: target.names[0]
        for target in reversed(component.targets)
        for placement in target.placements
        if any(span and not isinstance(span.source, int) for span in (placement.rows, placement.columns))
    }


def _in_adapter_order(name_map: NameMap, name: str, target: Target, reordered: Mapping[str, str]) -> Target:
    heads = next((count for module, count in name_map.rope_heads.items() if _is_in(name, module)), None)
    if heads:
        try:
            return take_rows(target, inverse(rope(target.shape[0] if target.shape else 0, heads)))
        except SizeError as error:
            _fail(name_map.label, f"gives {heads} rope_heads for {name}, but {error}")
    if name in reordered:
        reason = (
            f"the name map takes it from {name}, whose rows the converter has reordered. Rename {reordered[name]} "
            "instead, or give rope_heads"
        )
        return refused(target, reason)
    return target


def _advice(name_map: NameMap, stored: list[str]) -> str:
    changed = [(name, new) for name in stored if (new := name_map.rename(name)) not in (name, None)]
    example = "turns {} into {}".format(*changed[0]) if changed else "changes none of them"
    return f"A name map's rules go from the model's tensor names to the adapter's. This one {example}."
