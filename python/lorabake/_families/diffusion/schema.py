"""The words in which a family's table is written.

Names are given as one string of spellings with spaces between them. By habit the original spelling comes first and
diffusers' last, but nothing depends on that: any spelling may be the stored one, and any the adapter's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

Shape = tuple[int, ...]


class Form(NamedTuple):
    """One module's spellings, and the pieces of its layer that it stacks along its rows."""

    names: str
    pieces: tuple[int, ...] = (0,)


class Layer(NamedTuple):
    """Runs of rows ("pieces") that different programs put together in different ways.

    A fused `qkv` is the pieces (0, 1, 2) and `to_k` the piece (1,). Swapped halves are (0, 1) and (1, 0).
    """

    forms: Sequence[Form]
    # These pieces have as many rows as the weight has columns. The others share the remaining rows equally.
    square_pieces: tuple[int, ...] = ()
    # For a weight of any other shape, the forms are mere spellings of one another.
    only_for: Callable[[Shape], bool] | None = None
    grows: Literal["columns"] | None = None
    axes: int = 0  # the parameter has this many, although a GGUF may lack the leading ones of size 1
    is_tied: bool = False  # stored under two of a form's spellings, it is still one parameter
    transposed_if_bare: bool = False  # stored without `.weight`, it is `[in, out]`


class Scope(NamedTuple):
    """Layers under a common path. A last segment `#` is a block's number. Layers not listed keep their names."""

    names: str
    layers: Sequence[Layer] = ()


class Marker(NamedTuple):
    """A sign of a family: a regular expression for the start of a module's path, with underscores for dots."""

    pattern: str
    # A test of that module's rows and columns. A size that an adapter does not show is 0.
    sizes: Callable[[int, int], bool] | None = None
    also: str = ""  # some module must match this as well
    unless: str | None = None  # no module may match this
    only_in: Literal["model", "adapter"] | None = None


class Family(NamedTuple):
    name: str
    markers: Sequence[Marker]  # any one is enough
    # A function where the numbering of blocks depends on the model; it is given the parameters' shapes.
    scopes: Sequence[Scope] | Callable[[Mapping[str, Shape]], Sequence[Scope]]
    encoders: Sequence[str] = ()  # keys of `text_encoders.SLOTS`
    has_scale_norms: bool = False  # its norms' weights may be called `.scale`
    stands_for: Sequence[str] = ()  # the families that a model may be of, if it is only known as this one
    lookalike: str | None = None  # the family whose adapters can fit this one key for key, and mean nothing to it
    faint_markers: Sequence[Marker] = ()  # enough to suspect an adapter of being for this family, not to say so
    has_noise_experts: bool = False  # it may come as two models with the same tensors, for high and for low noise


def renamed(*spellings: str) -> list[Layer]:
    """One layer for each string of spellings."""
    return [Layer([Form(names)]) for names in spellings]


def fused(whole: str, *parts: str, square_pieces: tuple[int, ...] = ()) -> Layer:
    part_forms = [Form(names, (piece,)) for piece, names in enumerate(parts)]
    return Layer([Form(whole, tuple(range(len(parts)))), *part_forms], square_pieces)


def swapped(shift_first: str, scale_first: str) -> Layer:
    """A modulation layer whose two halves diffusers keeps in the other order."""
    return Layer([Form(shift_first, (0, 1)), Form(scale_first, (1, 0))])


def columns_in(*widths: int) -> Callable[[int, int], bool]:
    return lambda _rows, columns: columns in widths


def in_ratio(row_share: int, column_share: int) -> Callable[[int, int], bool]:
    return lambda rows, columns: rows > 0 and rows * column_share == columns * row_share
