"""Layout files, written as docs/embedding.md describes them."""

import json
from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    length: int
    source: int | tuple[int, ...] = 0  # the first of consecutive indices, or each index


class Placement(NamedTuple):
    tensor: str
    rows: Span | None = None
    columns: Span | None = None
    transposed: bool = False
    width: int | None = None
    added: float = 0.0


class Target(NamedTuple):
    names: Sequence[str]
    shape: Sequence[int]
    placements: Sequence[Placement]
    stacked: bool = False
    grows: str | None = None
    refusal: str | None = None


class Component(NamedTuple):
    name: str
    role: str
    prefixes: Sequence[str]
    targets: Sequence[Target] = ()
    absent_flag: str | None = None
    on_request: bool = False


class Layout(NamedTuple):
    family: str
    components: Sequence[Component]
    architecture: str | None = None

    def to_json(self):
        orders = {}

        def written(value):
            if isinstance(value, Span):
                is_ordered = not isinstance(value.source, int)
                source = (
                    {"order": orders.setdefault(value.source, len(orders))} if is_ordered else {"from": value.source}
                )
                return {"start": value.start, "length": value.length, **source}
            if hasattr(value, "_asdict"):
                fields = value._asdict().items()
                return {key: written(field) for key, field in fields if field or isinstance(field, list | tuple)}
            return [*map(written, value)] if isinstance(value, list | tuple) else value

        components = written(self.components)
        head = {"format": "lorabake-layout", "version": 1, "family": self.family, "architecture": self.architecture}
        return json.dumps({**head, "orders": list(orders), "components": components}, separators=(",", ":"))
