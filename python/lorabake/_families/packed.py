"""Packed modules: several layers stacked by rows in one tensor, where the model and the adapter disagree on which.

A name matches a module when the two are equal, or when the module's path ends with a dot and that name.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from lorabake._families.hints import Hints
from lorabake._families.layout import Target
from lorabake._families.placements import Parameters, add_aliases, can_join, column_count, join, refused, split


class PartSizes(Enum):
    """What is known of the parts' sizes where their proportions are not."""

    QKV = auto()  # keys and values have one size, of which the queries' is a multiple
    FIRST_TWO_EQUAL = auto()  # of three
    ANY = auto()


class Packing(NamedTuple):
    """A packed module and the layers that it stacks."""

    packed: str
    parts: tuple[str, ...]  # in row order
    sizes: tuple[int, ...] | PartSizes  # a tuple gives their proportions
    # Layers beside the packed one whose input is one of the parts: their width is that part's size.
    consumers: tuple[str, ...] = ()
    consumed_part: int = 0
    rows_per_input: int = 1  # 2 where the query carries a gate for each of its rows
    refusal: str | None = None  # why this model's packed tensor cannot be cut into the parts


PACKINGS = (
    Packing("qkv_proj", ("q_proj", "k_proj", "v_proj"), PartSizes.QKV, ("o_proj", "out_proj")),
    Packing("gate_up_proj", ("gate_proj", "up_proj"), (1, 1)),
    Packing("gate_up_proj", ("w1", "w3"), (1, 1)),
    Packing("w13", ("w1", "w3"), (1, 1)),
    Packing("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa"), PartSizes.ANY, ("q_b_proj",)),
    Packing("in_proj_qkvz", ("in_proj_qkv", "in_proj_z"), PartSizes.ANY, ("out_proj",), consumed_part=1),
    Packing("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v"), PartSizes.FIRST_TWO_EQUAL, ("out_proj",), 2),
    Packing(
        "mixer.in_proj",
        ("mixer.gate_proj", "mixer.x_proj", "mixer.bc_dt_proj"),
        PartSizes.FIRST_TWO_EQUAL,
        ("mixer.out_proj",),
    ),
    Packing("in_proj_ba", ("in_proj_b", "in_proj_a"), (1, 1)),
    Packing("to_qkv", ("to_q", "to_k", "to_v"), PartSizes.QKV, ("to_out.0", "to_out")),
    Packing("add_kv_proj", ("add_q_proj", "add_k_proj", "add_v_proj"), PartSizes.QKV, ("to_add_out",)),
    Packing("attention.self.qkv", ("attention.self.query", "attention.self.key", "attention.self.value"), (1, 1, 1)),
)

# Parts of one group have one size.
_GROUPS: Mapping[object, Sequence[int]] = {PartSizes.QKV: (0, 1, 1), PartSizes.FIRST_TWO_EQUAL: (0, 0, 1)}
_SUFFIXES = (".weight", ".bias")
_NO_HINTS = Hints()


def packed_targets(
    parameters: Parameters,
    packings: Sequence[Packing] = PACKINGS,
    config: Mapping[str, Any] | None = None,
    hints: Hints = _NO_HINTS,
) -> Parameters:
    """The parts of each packed module, and the packed form of each full set of parts. Neither is expanded again."""
    found = dict(parameters)
    add_aliases(found, [*split_modules(parameters, packings, config, hints), *joined_modules(parameters, packings)])
    return {name: target for name, target in found.items() if name not in parameters}


def split_modules(
    parameters: Parameters,
    packings: Sequence[Packing],
    config: Mapping[str, Any] | None = None,
    hints: Hints = _NO_HINTS,
) -> Iterator[tuple[str, Target]]:
    """The parts of each packed module, by name. Those whose rows are not known carry a refusal."""
    for packing in packings:
        for parent in _parents(parameters, packing.packed):
            weight = parameters[f"{parent}{packing.packed}.weight"]
            sizes = None if packing.refusal else _part_sizes(parameters, parent, packing, config or {}, hints)
            for suffix in _SUFFIXES:
                packed = parameters.get(parent + packing.packed + suffix)
                if packed and _rows(packed) == _rows(weight) and packed.stacked == weight.stacked:
                    parts = split(packed, sizes) if sizes else _unknown_parts(packed, parent, packing)
                    yield from zip((parent + part + suffix for part in packing.parts), parts, strict=True)


def joined_modules(parameters: Parameters, packings: Sequence[Packing]) -> Iterator[tuple[str, Target]]:
    """The packed form of each full set of parts, by name."""
    for packing in packings:
        for parent in _parents(parameters, packing.parts[0]):
            for suffix in _SUFFIXES:
                parts = [target for part in packing.parts if (target := parameters.get(parent + part + suffix))]
                if len(parts) == len(packing.parts) and can_join(parts):
                    yield parent + packing.packed + suffix, join(parts)


def _parents(parameters: Parameters, module: str) -> list[str]:
    """What precedes `module`, with its dot, in the name of each layer that matches it."""
    ending = f"{module}.weight"
    parents = [name[: -len(ending)] for name in parameters if name.endswith(ending)]
    return [parent for parent in parents if parent[-1:] in ("", ".") and len(parameters[parent + ending].shape) > 1]


def _rows(target: Target) -> int:
    return target.shape[target.stacked] if target.shape else 0


def _unknown_parts(packed: Target, parent: str, packing: Packing) -> list[Target]:
    reason = (
        f"the model packs {', '.join(packing.parts)} into the {_rows(packed)} rows of {parent}{packing.packed}, and "
        "neither it nor the adapter shows how many each has. Give the model's folder with its config.json, or the "
        'parts\' "sizes" in a name map'
    )
    return [refused(packed, packing.refusal or reason)] * len(packing.parts)


def _part_sizes(
    parameters: Parameters, parent: str, packing: Packing, config: Mapping[str, Any], hints: Hints
) -> list[int] | None:
    """Each part's rows, or None. The model's evidence comes first, so that another model's adapter fails on shapes."""
    weight = parameters[f"{parent}{packing.packed}.weight"]
    total = _rows(weight)
    if isinstance(packing.sizes, tuple):
        unit, remainder = divmod(total, sum(packing.sizes))
        return None if remainder or not unit else [unit * share for share in packing.sizes]

    is_regular = packing.sizes is not PartSizes.QKV or not _has_irregular_heads(config)
    if is_regular:
        for known in _model_evidence(parameters, parent, packing, config):
            if sizes := _solve(packing, known, total):
                return sizes
    known = {index: rows for index, part in enumerate(packing.parts) if (rows := _adapter_rows(hints, parent + part))}
    if len(known) == len(packing.parts):
        return list(known.values()) if sum(known.values()) == total else None
    return _solve(packing, known, total) if is_regular else None


def _has_irregular_heads(config: Mapping[str, Any]) -> bool:
    """Whether queries carry a gate, or values have another size than keys."""
    return bool(config.get("attn_output_gate")) or config.get("v_head_dim") not in (None, config.get("head_dim"))


def _model_evidence(
    parameters: Parameters, parent: str, packing: Packing, config: Mapping[str, Any]
) -> Iterator[dict[int, int]]:
    """Some parts' rows by index, from each source in turn: the layers that take a part as input, then the config."""
    for name in packing.consumers:
        if consumer := parameters.get(f"{parent}{name}.weight"):
            yield {packing.consumed_part: column_count(consumer) * packing.rows_per_input}
    width = column_count(parameters[f"{parent}{packing.packed}.weight"])
    heads = config.get("num_attention_heads")
    # The width tells the layers that the config describes from those of another tower.
    is_described = packing.sizes is PartSizes.QKV and config.get("hidden_size", width) == width
    if is_described and isinstance(heads, int) and heads > 0:
        head_size, kv_heads = config.get("head_dim") or width // heads, config.get("num_key_value_heads") or heads
        if isinstance(head_size, int) and isinstance(kv_heads, int):
            yield {0: heads * head_size, 1: kv_heads * head_size}


def _adapter_rows(hints: Hints, module: str) -> int | None:
    return hints.rows(module) or hints.rows(module.removeprefix("model."))


def _solve(packing: Packing, known: Mapping[int, int], total: int) -> list[int] | None:
    """Every part's size, if the known ones, by index, and the total leave just one answer."""
    is_qkv = packing.sizes is PartSizes.QKV
    groups = _GROUPS.get(packing.sizes, range(len(packing.parts)))
    by_group = {groups[index]: size for index, size in known.items()}
    unknown = [group for group in groups if group not in by_group]
    if not known or len(set(unknown)) > 1:
        return None
    if unknown:
        by_group[unknown[0]] = (total - sum(by_group.get(group, 0) for group in groups)) // len(unknown)
    sizes = [by_group[group] for group in groups]
    if sum(sizes) != total or min(sizes) <= 0 or any(sizes[index] != size for index, size in known.items()):
        return None
    return None if is_qkv and sizes[0] % sizes[1] else sizes
