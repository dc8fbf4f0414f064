"""The tables as the rows of JSON that the core is compiled with. csrc/tables/row.h reads them."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lorabake_tables import packings
from lorabake_tables.diffusion import FAMILIES, generic, text_encoders
from lorabake_tables.language import architectures, ollama, towers
from lorabake_tables.language.renamings import RENAMINGS, Loaded
from lorabake_tables.language.schema import entries
from lorabake_tables.trainers import TRAINERS
from lorabake_tables.trainers.algorithms import ALGORITHMS

PATH = Path(__file__).parents[1] / "csrc" / "tables" / "rows.inc"

_SHORTEST_SHARED = 48
_FOR_THE_MANUAL = {"Trainer": ("version", "recognised_by", "scale", "order")}
_TABLES_OF_RULES = {"Architecture": ("table", "other_names")}


def _sections() -> dict[str, Mapping[str, Any]]:
    return {
        "architecture": architectures.ARCHITECTURES,
        "model type": {kind: pair for pair in architectures.ENTRIES for kind in pair[1].model_types},
        "rescaled": architectures.RESCALED,
        "ollama": ollama.OWN_NAMES,
        "inner tower": {name: entries(table) for name, table in ollama.INNER_TOWERS.items()},
        "tower": {kind: entries(table) for kind, table in towers.TOWERS.items()},
        "tower's model types": towers.MODEL_TYPES,
        "renaming": {
            kind: [(key, one if isinstance(one, Loaded) else Loaded(one)) for key, one in renaming.items()]
            for kind, renaming in RENAMINGS.items()
        },
        "language": {
            "fused gpt-oss": ollama.FUSED_GPT_OSS,
            "tower roots": towers.TOWER_ROOTS,
            "language roots": towers.LANGUAGE_ROOTS,
            "LLaVA's roots": towers.LLAVA_ROOTS,
            "packings": packings.PACKINGS,
            "fusions": packings.GGUF_FUSIONS,
        },
        "diffusion": {
            "families": FAMILIES,
            "unknown": generic.UNKNOWN,
            "slots": text_encoders.SLOTS,
            "architectures": sorted(generic.DENOISER_ARCHITECTURES),
            "stored prefixes": generic.STORED_PREFIXES,
            "certain stored prefixes": generic.CERTAIN_STORED_PREFIXES,
            "named prefixes": generic.NAMED_DENOISER_PREFIXES,
            "anonymous prefixes": generic.ANONYMOUS_PREFIXES,
            "roots": generic.DENOISER_ROOTS,
        },
        "adapters": {"trainers": TRAINERS, "algorithms": ALGORITHMS},
    }


def _plain(value: Any, defaults: dict[str, Any]) -> Any:
    """As JSON holds it. A record names its type under "", and leaves to `defaults` the fields that it does not set."""
    if isinstance(value, Mapping):
        return {key: _plain(one, defaults) for key, one in value.items()}
    if not (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
        return [_plain(one, defaults) for one in value] if isinstance(value, list | tuple) else value
    kind = type(value).__name__
    record, usual = {"": kind}, defaults.setdefault(kind, {})
    for name, default in _fields(value):
        if name in _FOR_THE_MANUAL.get(kind, ()):
            continue
        pair = [getattr(value, name), default]
        if name in _TABLES_OF_RULES.get(kind, ()):
            pair = [entries(table or {}) for table in pair]
        own = _plain(pair[0], defaults)
        if default is not dataclasses.MISSING:
            usual[name] = _plain(pair[1], defaults)
        if name not in usual or own != usual[name]:
            record[name] = own
    return record


def _fields(record: Any) -> Iterator[tuple[str, Any]]:
    """Each field's name and default."""
    if hasattr(record, "_fields"):
        yield from ((name, record._field_defaults.get(name, dataclasses.MISSING)) for name in record._fields)
        return
    for field in dataclasses.fields(record):
        yield field.name, field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _containers(value: Any) -> list[Any]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [one for one in inner if isinstance(one, dict | list)]


def _count(value: Any, counts: Counter[str]) -> None:
    """Counts what a repeated value holds only once."""
    counts[_text(value)] += 1
    for inner in _containers(value) if counts[_text(value)] == 1 else ():
        _count(inner, counts)


def _sharing(value: Any, counts: Counter[str], shared: dict[str, Any]) -> Any:
    """With each long value that is repeated moved to `shared`, and "@" and its name there in its place."""
    if not isinstance(value, dict | list):
        assert not str(value).startswith("@")
        return value
    text = _text(value)
    if isinstance(value, dict):
        value = {key: _sharing(one, counts, shared) for key, one in value.items()}
    else:
        value = [_sharing(one, counts, shared) for one in value]
    if counts[text] < 2 or len(text) < _SHORTEST_SHARED:
        return value
    name = hashlib.sha256(text.encode()).hexdigest()[:6]  # by content, so that a change leaves other rows as they are
    assert shared.setdefault(name, value) == value
    return f"@{name}"


def generated() -> str:
    """The content of `PATH`: initialisers of a section, a name and a value, sorted."""
    defaults: dict[str, Any] = {}
    shared: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    plain = _plain(_sections(), defaults)
    _count(plain, counts)
    sections = {
        section: {name: _sharing(row, counts, shared) for name, row in rows.items()} for section, rows in plain.items()
    }
    sections |= {"defaults": defaults, "@": shared}
    rows = sorted((section, name, _text(row)) for section, named in sections.items() for name, row in named.items())
    lines = [f'{{"{section}", "{name}", R"~({row})~"}},\n' for section, name, row in rows]
    return "".join(["// Written by `python -m lorabake_tables`. Edit that package, not this file.\n", *lines])
