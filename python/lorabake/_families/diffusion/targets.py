"""Reads a family's table against stored tensors: every spelling of every layer, with the rows where it lies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lorabake._families.diffusion.schema import Family, Form, Layer, Scope, Shape
from lorabake._families.layout import Placement, Span, Target
from lorabake._families.placements import Names, as_tuple


class _Parameter(NamedTuple):
    tensor: str  # the stored name
    name: str  # the same, without the file's prefix
    shape: Shape


# A stored module's parameters by kind: "weight", "bias", or "" for a tensor that is no module's weight or bias.
_Module = dict[str, _Parameter]


class _Site(NamedTuple):
    """One layer of one block, and those of its forms that the model stores."""

    scope_names: Sequence[str]
    layer: Layer
    is_listed: bool
    stored: list[tuple[Form, _Module]]


class _Rows(NamedTuple):
    tensor: str
    start: int
    length: int


def build_targets(family: Family, shapes: Mapping[str, Shape], prefix: str) -> list[Target]:
    """The targets of a model of this family. `shapes` is by name; `prefix` before a name gives the stored tensor's."""
    index = _SiteIndex(family.scopes(shapes) if callable(family.scopes) else family.scopes)
    for path, module in _modules(family, shapes, prefix).items():
        index.add(path, module)
    return [target for site in index.sites.values() for target in _site_targets(family, site)]


def own_target(name: str, shape: Shape, tensor: str) -> Target:
    """A stored tensor as it is, under one name."""
    return Target([name], shape, [Placement(tensor)])


def _modules(family: Family, shapes: Mapping[str, Shape], prefix: str) -> dict[str, _Module]:
    modules: dict[str, _Module] = {}
    for name, shape in shapes.items():
        path, _, kind = name.rpartition("_" if name.endswith((".in_proj_weight", ".in_proj_bias")) else ".")
        if kind == "scale" and family.has_scale_norms and f"{path}.weight" not in shapes:
            kind = "weight"
        if kind not in ("weight", "bias") or not path:
            path, kind = name, ""
        modules.setdefault(path, {})[kind] = _Parameter(prefix + name, name, shape)
    return modules


class _SiteIndex:
    """Sorts stored modules into sites."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self.sites: dict[tuple[str, Names], _Site] = {}
        self._scopes = {"": Scope("")} | {name: scope for scope in scopes for name in as_tuple(scope.names)}
        self._forms = {
            (scope.names, name): (layer, form)
            for scope in scopes
            for layer in scope.layers
            for form in layer.forms
            for name in as_tuple(form.names)
        }

    def add(self, path: str, module: _Module) -> None:
        scope, number, leaf = self._innermost_scope(path)
        listed = self._forms.get((scope.names, leaf))
        layer, form = listed or (Layer([Form(leaf)]), Form(leaf))
        scope_names = [name.replace("#", number) for name in as_tuple(scope.names)]
        key = (scope_names[0], layer.forms[0].names)
        self.sites.setdefault(key, _Site(scope_names, layer, listed is not None, [])).stored.append((form, module))

    def _innermost_scope(self, path: str) -> tuple[Scope, str, str]:
        """The scope, the block's number in it, and the rest of the path."""
        head = path
        while True:
            parent, _, last = head.rpartition(".")
            scope = self._scopes.get(head) or (self._scopes.get(f"{parent}.#") if last.isdigit() else None)
            if scope is not None:
                return scope, last, path[len(head) :].removeprefix(".")
            head = parent


def _site_targets(family: Family, site: _Site) -> Iterator[Target]:
    site = _without_inapplicable_pieces(site)
    for kind in ("weight", "bias", ""):
        stored = [(form, module) for form, module in site.stored if kind in module]
        if not stored:
            continue
        parameters = [module[kind] for _, module in stored]
        pieces = _locate_pieces(site.layer, stored, kind)
        if pieces is None:
            # The tensors contradict the table, so no other spelling can be trusted.
            yield from (own_target(each.name, each.shape, each.tensor) for each in parameters)
        elif kind == "" and site.layer.transposed_if_bare:
            yield from _transposed_targets(site, parameters[0])
        else:
            yield from _form_targets(family, site, kind, pieces, parameters)


def _without_inapplicable_pieces(site: _Site) -> _Site:
    """The site with its forms as mere spellings of one another, if its weight fails the layer's `only_for`."""
    test = site.layer.only_for
    if test is None or all(test(module["weight"].shape) for _, module in site.stored if "weight" in module):
        return site
    whole = Form(tuple(name for form in site.layer.forms for name in as_tuple(form.names)))
    return site._replace(layer=Layer([whole]), stored=[(whole, module) for _, module in site.stored])


def _with_axes(shape: Shape, axes: int) -> Shape:
    return (1,) * (axes - len(shape)) + shape


def _locate_pieces(layer: Layer, stored: Sequence[tuple[Form, _Module]], kind: str) -> dict[int, list[_Rows]] | None:
    """Where each piece is stored: more than once if the model keeps a fused or a tied copy."""
    if not layer.is_tied and len({form for form, _ in stored}) < len(stored):
        return None
    pieces: dict[int, list[_Rows]] = {}
    shapes = [_with_axes(module[kind].shape, layer.axes) for _, module in stored]
    if len({shape[1:] for shape in shapes}) > 1 or not all(shape and math.prod(shape) for shape in shapes):
        return None
    for (form, module), shape in zip(stored, shapes, strict=True):
        width = math.prod(module["weight"].shape[1:]) if "weight" in module else 0
        lengths = _piece_lengths(layer, form, shape[0], width)
        if lengths is None:
            return None
        start = 0
        for piece, length in zip(form.pieces, lengths, strict=True):
            pieces.setdefault(piece, []).append(_Rows(module[kind].tensor, start, length))
            start += length
    return pieces if all(len({rows.length for rows in copies}) == 1 for copies in pieces.values()) else None


def _piece_lengths(layer: Layer, form: Form, rows: int, width: int) -> list[int] | None:
    if len(form.pieces) == 1:
        return [rows]
    square = sum(piece in layer.square_pieces for piece in form.pieces)
    share = (rows - square * width) // max(len(form.pieces) - square, 1)
    lengths = [width if piece in layer.square_pieces else share for piece in form.pieces]
    return lengths if min(lengths) > 0 and sum(lengths) == rows else None


def _form_targets(
    family: Family, site: _Site, kind: str, pieces: Mapping[int, list[_Rows]], stored: Sequence[_Parameter]
) -> Iterator[Target]:
    other_axes = _with_axes(stored[0].shape, site.layer.axes)[1:]
    endings = _endings(family, site, kind, stored[0])
    stored_rows = {parameter.tensor: _with_axes(parameter.shape, site.layer.axes)[0] for parameter in stored}
    for form in site.layer.forms:
        if all(piece in pieces for piece in form.pieces):
            rows = sum(pieces[piece][0].length for piece in form.pieces)
            placements = [
                Placement(tensor) if span == (0, rows, 0) and rows == stored_rows[tensor] else Placement(tensor, span)
                for tensor, span in _spans(form, pieces)
            ]
            grows = site.layer.grows if kind == "weight" else None
            yield Target(_names(site, form, endings), (rows, *other_axes), placements, grows=grows)


def _spans(form: Form, pieces: Mapping[int, list[_Rows]]) -> list[tuple[str, Span]]:
    """The form's rows in the stored tensors, with neighbouring pieces joined."""
    spans: list[tuple[str, Span]] = []
    ends: dict[tuple[str, int, int], int] = {}  # where each span stops, in the tensor and in the form
    source = 0
    for piece in form.pieces:
        for tensor, start, length in pieces[piece]:
            index = ends.pop((tensor, start, source), len(spans))
            if index == len(spans):
                spans.append((tensor, Span(start, 0, source)))
            span = spans[index][1]
            spans[index] = (tensor, span._replace(length=span.length + length))
            ends[tensor, start + length, source + length] = index
        source += pieces[piece][0].length
    return spans


def _endings(family: Family, site: _Site, kind: str, parameter: _Parameter) -> tuple[str, ...]:
    if kind == "":
        # What one naming keeps as a bare parameter may be a module's weight in another.
        is_free = site.is_listed and not any("weight" in module for _, module in site.stored)
        return ("", ".weight") if is_free else ("",)
    is_norm = kind == "weight" and len(parameter.shape) == 1
    if parameter.name.endswith(".scale") or (is_norm and family.has_scale_norms):
        return (".weight", ".scale")
    return (f".{kind}",)


def _names(site: _Site, form: Form, endings: Sequence[str]) -> list[str]:
    paths = [f"{scope}.{leaf}".strip(".") for scope in site.scope_names for leaf in as_tuple(form.names)]
    # Old diffusers adapters say `to_out_lora` for `to_out.0`.
    paths += [path.removesuffix(".0") for path in paths if path.endswith(".to_out.0")]
    names = [path + ending for path in paths for ending in endings]
    # `MultiheadAttention` has `in_proj_weight` and `in_proj_bias`.
    names += [name.replace(".in_proj.", ".in_proj_") for name in names if "attn.in_proj." in name]
    return list(dict.fromkeys(names))


def _transposed_targets(site: _Site, parameter: _Parameter) -> Iterator[Target]:
    yield own_target(parameter.name, parameter.shape, parameter.tensor)
    if len(parameter.shape) == 2 and not any("weight" in module for _, module in site.stored):
        names = _names(site, site.layer.forms[0], [".weight"])
        yield Target(names, parameter.shape[::-1], [Placement(parameter.tensor, transposed=True)])
