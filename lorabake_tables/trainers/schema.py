"""The columns of the table of trainers: how a program's adapters are recognised, and how they are to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# Whose way of storing weights and scales a trainer follows.
Convention = Literal["PEFT", "MLX", "VoxCPM", "single file"]


@dataclass(frozen=True)
class Sign:
    """Evidence that a trainer wrote an adapter. It holds if all of its parts do.

    An expression must match the whole of a name, or of a value as text. An entry's name may lead into an object, as
    in "auto_mapping.unsloth_fixed", or into one that a header stores as JSON, as in "software.name".
    """

    config: Mapping[str, str] = field(default_factory=dict)  # the config's fields, and an expression for each value
    header: Mapping[str, str] = field(default_factory=dict)  # the same for the header of the weights
    key: str = ""  # an expression for the name of some tensor
    file: str = ""  # the name of a file or folder beside the weights, in lower case
    folder: str = ""  # the name of the folder that holds the weights and their config
    lacks: tuple[str, ...] = ()  # fields that the config must not have


ANY = r"(?s:.*)"  # a value of a sign's entry that only has to be there


@dataclass(frozen=True)
class Refusal:
    """Something that a trainer writes and that has no right merge. Its sign also shows the trainer."""

    sign: Sign
    reason: str  # with the remedy, to follow "X cannot be merged: "


@dataclass(frozen=True)
class ExpertPacking:
    """Of a trainer that has saved the `lora_B` of fused experts both in PEFT's order and grouped by expert."""

    when_grouped: str  # what the user must find out, if the config does not record the order
    record: str = ""  # the field in which it records the order of each parameter
    spared_architectures: tuple[str, ...] = ()  # those for which it has always used PEFT's order
    groups_if_transposed: bool = False  # its releases that group, and no others, also transpose each product


@dataclass(frozen=True)
class RopeExport:
    """Of a trainer that exports the rows of queries and keys as if it always trained them interleaved."""

    trained_in_halves: tuple[str, ...]  # the architectures that it trains in transformers' order
    first_fields: tuple[str, ...]  # how its config begins: too little to name it, and enough for doubt


@dataclass(frozen=True)
class Trainer:
    """One program that writes adapters. A field that is left out means that it has no such habit."""

    name: str
    version: str  # the release or commit whose code for saving and loading was read
    convention: Convention
    signs: tuple[Sign, ...]  # any one shows that it wrote an adapter; none if nothing in its files does
    # For the manual, in Markdown: the signs, the scale, and any order of rows or experts that is its own.
    recognised_by: str
    scale: str
    order: str = ""

    # Fields that it adds to the config, and that cannot change the merged weights.
    harmless_fields: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    # Files of whole trained weights, which its loader applies together with the adapter.
    side_files: tuple[str, ...] = ()
    # Files with a head that it runs on top of the model, and that is no part of the model.
    separate_heads: tuple[str, ...] = ()
    # Expressions for the keys that it saves although a PEFT config does not announce them.
    unannounced: tuple[str, ...] = ()
    # Its own names for layers: an expression for a module's path, and the path that a model may have instead. Of
    # several that fit, the first that the model has counts.
    renames: tuple[tuple[str, str], ...] = ()
    # Endings of the modules that it saves empty, where the model has no such layer.
    placeholders: tuple[str, ...] = ()
    expert_packing: ExpertPacking | None = None
    rope_export: RopeExport | None = None
    # In MLX's convention: other names for `lora_a` and `lora_b`, and the fields that give each module its own numbers.
    factor_names: tuple[str, str] | None = None
    module_scales: str = ""
    module_ranks: str = ""
