"""Adapters and models that are easily taken for one another, as far as the families' tables tell."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from lorabake._base.remedies import Message, Remedy, advise
from lorabake._families.diffusion.head_order import is_order_assumed
from lorabake._families.diffusion.parts import find_parts
from lorabake._families.diffusion.recognition import adapter_family, family_named, suspected_family
from lorabake._families.diffusion.schema import Family, Shape
from lorabake._families.layout import Layout
from lorabake._models.view import DENOISER_ROLE, HIGH_NOISE_ROLE, ModelView, TensorKey

_LEVEL_BY_ROLE = {HIGH_NOISE_ROLE: "high", DENOISER_ROLE: "low"}
_TO_HIGH_NOISE = Remedy("high_noise", HIGH_NOISE_ROLE)


def is_for_another_family(shapes: Mapping[str, Shape], layout: Layout) -> bool:
    """Whether the adapter's keys show another family. Only those for image and video models can show one."""
    return not layout.is_generic and adapter_family(shapes) not in (None, layout.family, *_family(layout).stands_for)


def lookalike_warnings(adapter: str, shapes: Mapping[str, Shape], layout: Layout) -> list[Message]:
    """Warns of an adapter that looks like another family's. One for only the early blocks of this one does too."""
    lookalike = _family(layout).lookalike
    if lookalike is None or suspected_family(shapes) != lookalike:
        return []
    problem = f"{adapter} has the layers of a {lookalike} adapter, which fit {layout.family} too"
    return [f"{problem}. Check that it was trained for {layout.family}."]


def row_order_warnings(layout: Layout, views: Sequence[ModelView], changed: Collection[TensorKey]) -> list[Message]:
    """Warns if fused attention is changed in a model that does not show which of its family's row orders it has."""
    rule = _family(layout).head_order
    roles = {role for role, name in changed if rule and name.endswith(f".{rule.stacked}.weight")}
    return [
        f"{layout.family}'s fused attention has two row orders. {view.label} is taken to have all q, all k, all v, as "
        "ComfyUI's files do. If it came from the official shards, which go head by head, merge into their folder."
        for view in views
        if view.role in roles and any(is_order_assumed(part, view) for part in find_parts(view).parts)
    ]


def misfit_note(key: str, layout: Layout) -> str | None:
    """The likely reason why this key does not fit, if the family's table has one."""
    return next((note for pattern, note in _family(layout).misfit_notes.items() if re.search(pattern, key)), None)


def model_noise_warnings(layout: Layout, views: Sequence[ModelView]) -> list[Message]:
    """Warns of a model whose file name gives the other noise level. The two have the same tensors."""
    return [
        f"{view.label} is named as a {named}-noise model, but was given as the {given}-noise one."
        for view, named, given in _noise_levels(layout, views)
        if named and given and named != given
    ]


def idle_high_noise_warnings(roles: Collection[str], views: Sequence[ModelView]) -> list[Message]:
    """Warns if only the low-noise model is among the changed `roles`. diffusers would choose the other of the two."""
    return [
        advise(f"No adapter changes {view.label}, which takes only those that are meant for it", _TO_HIGH_NOISE)
        for view in views
        if view.role == HIGH_NOISE_ROLE and view.role not in roles and DENOISER_ROLE in roles
    ]


def adapter_noise_warnings(
    adapter: str, roles: Collection[str], layout: Layout, views: Sequence[ModelView]
) -> list[Message]:
    """Warns of an adapter whose name gives another noise level than a model's among the `roles` that it changes."""
    wanted = _level_in_name(adapter)
    return [
        advise(
            f"{adapter} is named as a {wanted}-noise adapter, but goes into the {named or given}-noise model "
            f"{view.label}",
            _TO_HIGH_NOISE if wanted == "high" else "merge it into the low-noise model",
        )
        for view, named, given in _noise_levels(layout, views)
        if wanted and view.role in roles and (named or given) not in (None, wanted)
    ]


def _family(layout: Layout) -> Family:
    return family_named(layout.family)


def _noise_levels(layout: Layout, views: Sequence[ModelView]) -> list[tuple[ModelView, str | None, str | None]]:
    """Each model, with the level that its file is named for and the one that it was given as."""
    if not _family(layout).has_noise_experts:
        return []
    by_role = _LEVEL_BY_ROLE if any(view.role == HIGH_NOISE_ROLE for view in views) else {}
    return [(view, _level_in_name(Path(view.label).name), by_role.get(view.role)) for view in views]


def _level_in_name(name: str) -> str | None:
    """The noise level, "high" or "low", if the name gives just one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    explicit = set(re.findall(r"(high|low)[-_. ]?noise", words))
    levels = explicit or set(re.findall(r"(?<![a-z])(high|low)(?![a-z])", words))
    return levels.pop() if len(levels) == 1 else None
