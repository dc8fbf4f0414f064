"""Tells the family of a model, or of an adapter, from names and shapes."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal

from lorabake._families.diffusion.schema import Family, Marker, Shape
from lorabake._families.diffusion.tables import FAMILIES
from lorabake._families.diffusion.tables.generic import DENOISER_PREFIXES, UNKNOWN
from lorabake._families.hints import module_sizes

# Flattened module paths, each with its rows and columns.
_ModuleSizes = Mapping[str, tuple[int, int]]


def model_family(shapes: Mapping[str, Shape], families: Sequence[Family] = FAMILIES) -> Family | None:
    """The first of `families` whose markers a model has. `shapes` is by parameter name, without the file's prefix."""
    sizes = {
        _flatten(name.removesuffix(".weight")): (math.prod(shape[:1]), math.prod(shape[1:]))
        for name, shape in shapes.items()
        if not name.endswith(".bias") and ".experts." not in name
    }
    return _first_marked(families, sizes, "model")


def adapter_family(shapes: Mapping[str, Shape]) -> str | None:
    """The family that an adapter with these keys was made for, or None if they do not show it."""
    family = _first_marked(FAMILIES, _adapter_sizes(shapes), "adapter")
    return None if family is None or family.name == UNKNOWN.name else family.name


def suspected_family(shapes: Mapping[str, Shape]) -> str | None:
    """As `adapter_family`, with a guess from faint markers where nothing else shows it."""
    sizes = _adapter_sizes(shapes)
    faint = (family._replace(markers=family.faint_markers) for family in FAMILIES)
    family = _first_marked([*FAMILIES, *faint], sizes, "adapter")
    return family.name if family else None


def bare_path(module: str) -> str:
    """An adapter's module, flattened and without its trainer's prefix."""
    if module.startswith("transformer_blocks."):  # flattened, it would seem to have the prefix `transformer.`
        return _flatten(module)
    return _any_prefix().sub("", _flatten(module), count=1)


def family_named(name: str | None) -> Family:
    return next((family for family in FAMILIES if family.name == name), UNKNOWN)


@cache
def _any_prefix() -> re.Pattern[str]:
    prefixes = [*DENOISER_PREFIXES, *(prefix for family in FAMILIES for prefix in family.adapter_prefixes)]
    return re.compile("|".join(sorted(set(map(_flatten, prefixes)), key=len, reverse=True)))


def _adapter_sizes(shapes: Mapping[str, Shape]) -> _ModuleSizes:
    return {bare_path(module): size for module, size in module_sizes(shapes).items()}


def _flatten(path: str) -> str:
    return path.replace(".", "_")


def _first_marked(
    families: Iterable[Family], sizes: _ModuleSizes, subject: Literal["model", "adapter"]
) -> Family | None:
    for family in families:
        if any(_is_present(marker, sizes) for marker in family.markers if marker.only_in in (None, subject)):
            return family
    return None


def _is_present(marker: Marker, sizes: _ModuleSizes) -> bool:
    paths = filter(re.compile(marker.pattern).match, sizes)
    if not any(marker.sizes is None or marker.sizes(*sizes[path]) for path in paths):
        return False
    if marker.unless and any(map(re.compile(marker.unless).match, sizes)):
        return False
    return any(map(re.compile(marker.also).match, sizes))
