"""The types in which a family's table is written.

Several names in a tuple are spellings of one thing. By habit the original spelling comes first and diffusers' last,
but nothing depends on that: any spelling may be the stored one, and any the adapter's.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from lorabake_tables.names import Names

SlotName = Literal["clip_l", "second_clip_l", "clip_g", "t5xxl", "llm"]  # the keys of `text_encoders.SLOTS`


class Size(NamedTuple):
    """A test of a module's rows and columns."""

    columns: tuple[int, ...] = ()  # it has one of these numbers of columns
    ratio: tuple[int, ...] = ()  # its rows and columns are in this ratio


class Form(NamedTuple):
    """One module's spellings, and the pieces of its layer that it stacks along its rows."""

    names: Names
    pieces: tuple[int, ...] = (0,)


class Layer(NamedTuple):
    """Runs of rows ("pieces") that different programs put together in different ways.

    A fused `qkv` is the pieces (0, 1, 2) and `to_k` the piece (1,). Swapped halves are (0, 1) and (1, 0).
    """

    forms: Sequence[Form]
    # These pieces have as many rows as the weight has columns. The others share the remaining rows equally.
    square_pieces: tuple[int, ...] = ()
    # For a weight of any other shape, the forms are mere spellings of one another.
    only_for: Size | None = None
    grows: Literal["columns"] | None = None
    axes: int = 0  # the parameter has this many, although a GGUF may lack the leading ones of size 1
    is_tied: bool = False  # stored under two of a form's spellings, it is still one parameter
    transposed_if_bare: bool = False  # stored without `.weight`, it is `[in, out]`


class Scope(NamedTuple):
    """Layers under a common path. A last segment `#` is a block's number. Layers not listed keep their names."""

    names: Names
    layers: Sequence[Layer] = ()


class Marker(NamedTuple):
    """A sign of a family: a regular expression for the start of a module's path, with underscores for dots."""

    pattern: str
    size: Size | None = None  # of that module. What an adapter does not show counts as 0
    also: str = ""  # some module must match this as well
    unless: str | None = None  # no module may match this
    only_in: Literal["model", "adapter"] | None = None


class HeadOrder(NamedTuple):
    """Of a fused q, k and v that has two row orders under one name: all q, all k, all v; or q, k, v for each head."""

    # The module's last segment: its real one, which adapters mean in the first order; ours for the second order; and
    # ours for an adapter that may have either, with the reason to refuse that.
    stacked: str
    by_head: str
    unknown: str
    refusal: str
    head_norms: tuple[str, ...]  # endings of the tensors that are as long as a head
    head_size: int  # without those
    by_head_class: str  # `_class_name` in the config of a model that is stored head by head
    stacked_signs: tuple[str, ...]  # endings of tensors that only models of the first order have


class Gguf(NamedTuple):
    """What ComfyUI-GGUF needs of a family. The patterns are regular expressions for a part of a tensor's name."""

    # It refuses a file whose `general.architecture` is not on its list, and then goes by the tensors alone. So a
    # family that the list lacks borrows the name of another.
    architecture: str
    original: str = ""  # only the original names have this, where ComfyUI cannot load quantized tensors in diffusers'
    floats: str = ""  # matrices that it takes only as F32 or F16, since they are no linear layers or run in f32


class Family(NamedTuple):
    """Models that share their layers' names: how to tell one, its spellings, and its quirks."""

    name: str
    markers: Sequence[Marker]  # any one is enough
    scopes: Sequence[Scope]
    encoders: Sequence[SlotName] = ()
    has_scale_norms: bool = False  # its norms' weights may be called `.scale`
    stands_for: Sequence[str] = ()  # the families that names cannot always tell from this one, whose adapters it takes
    lookalike: str | None = None  # the family whose adapters can fit this one key for key, and mean nothing to it
    faint_markers: Sequence[Marker] = ()  # enough to suspect an adapter of being for this family, not to say so
    has_noise_experts: bool = False  # it may come as two models with the same tensors, for high and for low noise
    stored_prefixes: Sequence[str] = ()  # of its files, besides those that any family's may have
    adapter_prefixes: Sequence[str] = ()  # likewise, of its adapters
    respellings: Mapping[str, str] = {}  # for whole keys of its adapters: a regular expression, and its replacement
    resnet: Sequence[Layer] = ()  # of a UNet, whose levels the core numbers, since that depends on the model
    head_order: HeadOrder | None = None
    misfit_notes: Mapping[str, str] = {}  # by an expression for a part of a key that does not fit, the likely cause
    gguf: Gguf | None = None


def renamed(*spellings: Names) -> list[Layer]:
    """One layer for each set of spellings."""
    return [Layer([Form(names)]) for names in spellings]


def fused(whole: Names, *parts: Names, square_pieces: tuple[int, ...] = ()) -> Layer:
    """A layer that is either one module, or one for each run of its rows."""
    part_forms = [Form(names, (piece,)) for piece, names in enumerate(parts)]
    return Layer([Form(whole, tuple(range(len(parts)))), *part_forms], square_pieces)


def swapped(original: str, diffusers: str) -> Layer:
    """A layer whose two halves, such as a shift and a scale, diffusers keeps in the other order."""
    return Layer([Form(original, (0, 1)), Form(diffusers, (1, 0))])


def columns_in(*widths: int) -> Size:
    return Size(columns=widths)


def in_ratio(row_share: int, column_share: int) -> Size:
    return Size(ratio=(row_share, column_share))
