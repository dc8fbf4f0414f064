"""The layout: every name that a model's parameters may go by, and where each lies in the stored tensors.

A parameter is a matrix. Its rows are its first axis and its columns all the others, so a convolution is
`[out, in·k·k]` and a bias `[out, 1]`. A stored tensor is a matrix too: its elements in order, `width` to a row.
`Layout.to_json` is what the core reads, and what a layout file holds.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lorabake._base.remedies import Message

LAYOUT_VERSION = 1
DROPPED_ROLE = "dropped"  # of an absent component that no file can hold, since conversion leaves it out

# A layout file's `absent_flag` by role. The values are part of the format, whatever the command accepts.
_ABSENT_FLAGS = {
    "model": "-m",
    "diffusion_model": "--diffusion-model",
    "clip_l": "--clip_l",
    "clip_g": "--clip_g",
    "t5xxl": "--t5xxl",
    "mmproj": "--mmproj",
    "llm": "-m, in an all-in-one checkpoint",
    DROPPED_ROLE: "none",
}


class Span(NamedTuple):
    """A run of stored rows (or columns), and the parameter's row (or column) that each one holds."""

    start: int
    length: int
    # An integer: consecutive indices from there on. A tuple: one index for each stored one.
    source: int | tuple[int, ...] = 0


class Placement(NamedTuple):
    """A rectangle of one stored tensor. The defaults say that the tensor is the parameter as it is."""

    tensor: str
    rows: Span | None = None  # default: the parameter's whole axis, from stored row 0
    columns: Span | None = None  # likewise
    transposed: bool = False  # stored rows hold the parameter's columns, and stored columns its rows
    width: int | None = None  # default: the length of the parameter's axis that stored columns hold
    added: float = 0.0  # stored = parameter + added, as in Gemma's norms


class Target(NamedTuple):
    """One parameter. Adapter module `M` looks for the name `M.weight`, then `M`; its bias for `M.bias`."""

    names: Sequence[str]  # dotted and without a prefix; the core derives the flattened spellings
    shape: Sequence[int]  # as the trainer saw it, with linear layers as `[out, in]`
    placements: Sequence[Placement]
    stacked: bool = False  # `[experts, out, in]`, which is the matrix `[experts·out, in]`
    grows: Literal["rows", "columns"] | None = None  # an adapter may be larger on this axis, and the tensor follows
    refusal: str | None = None  # why an adapter for this parameter cannot be merged, with the remedy


@dataclass(frozen=True)
class Component:
    """A part of a model that adapters address with prefixes of its own, such as a denoiser or a text encoder.

    A key is one of `prefixes`, then a target's name. A key that fits two components goes to the earlier one.
    """

    name: str
    role: str  # the model that holds its tensors
    prefixes: Sequence[str]
    targets: Sequence[Target] = ()
    is_absent: bool = False  # no input holds it, so unmatched keys with its prefixes only warn
    on_request: bool = False  # only for adapters that name its role, as with Wan's high-noise model

    @property
    def absent_flag(self) -> str | None:
        """How a layout file marks an absent component, and how the core's bindings name its role."""
        return _ABSENT_FLAGS[self.role] if self.is_absent else None


@dataclass(frozen=True)
class Tie:
    """An embedding table that is the output head too. The head's targets lie in `head`, which is not stored yet."""

    role: str
    embedding: str
    head: str
    refusal: Message | None = None  # why this model cannot be untied


@dataclass(frozen=True)
class Layout:
    """The components of all the models of one run."""

    family: str  # for people: "Flux.1", "llama"
    components: Sequence[Component]
    architecture: str | None = None  # in llama.cpp's words; a GGUF adapter must name the same one

    # The rest serves the plan and the adapter readers. It is not part of a layout file.
    ties: Sequence[Tie] = ()
    has_denoiser: bool = False
    # Nothing but the tensors' own names is known, so a layer may be stored `[in, out]` without our knowing.
    is_generic: bool = False
    # transformers holds this model's expert stacks as `[experts, in, out]`. Targets are `[experts, out, in]` still.
    has_transposed_experts: bool = False
    flags_experts: bool = False  # transformers sets `is_transposed` on its expert modules
    # transformers holds its `CONV1D_LAYERS` as `[in, out]`, and conversion to GGUF has turned them round. In a
    # checkpoint, their placements are transposed instead.
    has_converted_conv1d: bool = False
    # What to tell a user whose adapter lands nowhere, if this model has a likely cause of its own.
    mismatch_advice: Message | None = None
    warnings: Sequence[Message] = ()

    def to_json(self) -> str:
        """The content of a layout file."""
        orders: dict[tuple[int, ...], int] = {}
        components = [_component_json(component, orders) for component in self.components]
        document = {
            "format": "lorabake-layout",
            "version": LAYOUT_VERSION,
            "family": self.family,
            "architecture": self.architecture,
            "orders": list(orders),
            "components": components,
        }
        return json.dumps(document, separators=(",", ":"))


def _without_defaults(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _component_json(component: Component, orders: dict[tuple[int, ...], int]) -> dict[str, Any]:
    return {
        "name": component.name,
        "role": component.role,
        "prefixes": list(component.prefixes),
        "targets": [_target_json(target, orders) for target in component.targets],
        **_without_defaults(absent_flag=component.absent_flag, on_request=component.on_request),
    }


def _target_json(target: Target, orders: dict[tuple[int, ...], int]) -> dict[str, Any]:
    return {
        "names": list(target.names),
        "shape": list(target.shape),
        "placements": [_placement_json(placement, orders) for placement in target.placements],
        **_without_defaults(stacked=target.stacked, grows=target.grows, refusal=target.refusal),
    }


def _placement_json(placement: Placement, orders: dict[tuple[int, ...], int]) -> dict[str, Any]:
    return _without_defaults(
        tensor=placement.tensor,
        rows=placement.rows and _span_json(placement.rows, orders),
        columns=placement.columns and _span_json(placement.columns, orders),
        transposed=placement.transposed,
        width=placement.width,
        added=placement.added,
    )


def _span_json(span: Span, orders: dict[tuple[int, ...], int]) -> dict[str, int]:
    if isinstance(span.source, int):
        return {"start": span.start, "length": span.length, "from": span.source}
    # Every layer repeats the same few permutations, so each is written once.
    return {"start": span.start, "length": span.length, "order": orders.setdefault(span.source, len(orders))}
