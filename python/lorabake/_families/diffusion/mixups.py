"""Adapters and models that are easily taken for one another, as far as the families' tables tell."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from lorabake._base.remedies import Message, Remedy, advise
from lorabake._families.diffusion.recognition import adapter_family, bare_path, suspected_family
from lorabake._families.diffusion.schema import Family, Shape
from lorabake._families.diffusion.tables import FAMILIES
from lorabake._families.diffusion.tables.generic import UNKNOWN
from lorabake._families.layout import Layout
from lorabake._models.view import DENOISER_ROLE, HIGH_NOISE_ROLE, ModelView

_LEVEL_BY_ROLE = {HIGH_NOISE_ROLE: "high", DENOISER_ROLE: "low"}
_TO_HIGH_NOISE = Remedy("high_noise", HIGH_NOISE_ROLE)
_H3_QKV = re.compile(r"blocks_\d+_attn_qkv_proj")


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


def row_order_warnings(adapter: str, shapes: Mapping[str, Shape]) -> list[Message]:
    """Warns of an adapter for MiniMax-H3's fused attention, whose order neither it nor the model records."""
    if not any(_H3_QKV.match(bare_path(key)) for key in shapes if "qkv_proj" in key):
        return []
    return [
        f"{adapter} changes a qkv_proj like MiniMax-H3's, which has two row orders: head by head in the official files "
        "and DiffSynth-Studio, and all q, all k, all v in ComfyUI's. Its rows are added as they are, so check that "
        "the adapter and the model have the same order."
    ]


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
    return next((family for family in FAMILIES if family.name == layout.family), UNKNOWN)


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
