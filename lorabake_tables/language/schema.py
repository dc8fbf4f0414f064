"""The types in which a table says what llama.cpp's converter makes of each parameter."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from lorabake_tables.names import Names, as_tuple

# These name the formulas of csrc/families/language/orders.cpp: an order of rows, the row counts of a tensor's parts,
Order = Literal[
    "rope_queries", "rope_keys", "rope_by_head_size", "rope_by_group_size", "rope_qkv", "grouped_rope_qkv",
    "pairs_apart", "pairs_apart_in_qkv", "rotated_pairs_apart", "alternate_rows_apart",
    "neox_qkv", "falcon_qkv", "tiled_values", "tiled_qkv", "grouped_qkvz",
]  # fmt: skip
PartRows = Literal["halves", "qkv_rows", "qkvz_rows", "qkvzba_rows"]
# and those of builds.cpp beside it.
Build = Literal["concatenate", "kv_b", "alternating_columns", "depthwise", "flat", "two_frames", "channels_last"]


class Rule(NamedTuple):
    """How one parameter is converted.

    Names hold `#` for the layer's number. Without a suffix they stand for a module's weight and its bias.
    """

    names: Names  # the parameter's alternative names; `*` counts the matrices of a stack
    rows: Order | None = None
    columns: Order | None = None
    added: float = 0.0  # to the weight, by the converter
    # Where the key names several tensors: their row counts, once `rows` is applied.
    sizes: PartRows = "halves"
    # Makes the parameter from the key's tensors in some other way than by rows. Such a rule has no reverse.
    build: Build | None = None
    refusal: str | None = None


# A key is a GGUF tensor, or the several that one parameter is cut into. Names alone are a rule that only renames.
Table = Mapping[Names, Rule | Names]
_Entry = tuple[tuple[str, ...], Rule]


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


def _key(tensors: tuple[str, ...]) -> Names:
    """A lone tensor's key is its name, so that a later table can replace the entry."""
    return tensors[0] if len(tensors) == 1 else tensors
