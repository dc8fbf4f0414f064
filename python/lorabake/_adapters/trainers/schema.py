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
    file: str = ""  # the name of a file beside the weights, in lower case


ANY = r"(?s:.*)"  # a value of a sign's entry that only has to be there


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
    # Fields with which nothing can be merged, and for each the reason and the remedy.
    refused_fields: Mapping[str, str] = field(default_factory=dict)
    # Files of whole trained weights, which its loader applies together with the adapter.
    side_files: tuple[str, ...] = ()
    # Expressions for the keys of whole weights that it saves although the config does not announce them.
    unannounced: tuple[str, ...] = ()
