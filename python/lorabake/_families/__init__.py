"""From a model's names, shapes and metadata to its layout.

`diffusion/` and `language/` hold the tables. `direct` gives any model its own names, `packed` reconciles fused and
separate layers, `name_map` adds a user's description, and `placements` makes targets out of other targets.
Only `hints` looks into an adapter's keys, and only `language/ties` has any of a model's bytes compared.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from lorabake._families import diffusion, language
from lorabake._families.hints import Hints
from lorabake._families.layout import Layout
from lorabake._families.name_map import NameMapSource, read_name_map, with_name_map
from lorabake._models.view import ModelView

__all__ = ["NameMapSource", "adapter_family", "build_layout"]


def build_layout(
    views: Sequence[ModelView],
    name_map: NameMapSource | None = None,
    adapter_shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
) -> Layout:
    """The layout of the models of one run.

    `adapter_shapes` holds the keys of all the adapters that will be bound. They settle the sizes of packed parts where
    the model does not, and costly targets that none of them can reach are left out. With none, it serves any adapter.
    """
    user_names = None if name_map is None else read_name_map(name_map)
    hints = Hints(adapter_shapes, names_are_mapped=user_names is not None)
    layout = diffusion.build_layout(views, hints)
    layout = layout or diffusion.as_text_encoder(language.build_layout(views, hints), views)
    if user_names is None:
        return layout
    return with_name_map(layout, user_names, {name for view in views for name in view.tensors}, hints)


def adapter_family(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """The family that an adapter's keys and shapes are for, in words for people; None if they do not show it."""
    return diffusion.adapter_family(shapes) or language.adapter_family(shapes)
