"""Gives each part of a pipeline the prefixes by which adapters address it, and stands in for the missing parts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lorabake._base.names import PEFT_PREFIX
from lorabake._families.diffusion.head_order import in_both_orders
from lorabake._families.diffusion.parts import Part
from lorabake._families.diffusion.schema import Shape
from lorabake._families.diffusion.tables.generic import (
    ANONYMOUS_PREFIXES,
    DENOISER_PREFIXES,
    DENOISER_ROOTS,
    NAMED_DENOISER_PREFIXES,
)
from lorabake._families.diffusion.tables.text_encoders import Slot
from lorabake._families.diffusion.targets import build_targets, own_target
from lorabake._families.direct import ROOTS, wrapped
from lorabake._families.hints import Hints
from lorabake._families.layout import Component, Target
from lorabake._models.view import DENOISER_ROLE, HIGH_NOISE_ROLE, ModelView

_RENAMED_PROJECTION = "text_model.text_projection"
_UNKNOWN_ORIENTATION = (
    "stable-diffusion.cpp renamed this tensor without recording whether it is transposed. "
    "Merge into the checkpoint that the file was converted from"
)


def _unique(prefixes: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(prefixes))


def denoiser_component(part: Part, view: ModelView, hints: Hints) -> Component:
    is_high_noise = part.role == HIGH_NOISE_ROLE
    return Component(
        "high-noise denoiser" if is_high_noise else "denoiser",
        part.role,
        _unique([*DENOISER_PREFIXES, *part.family.adapter_prefixes, part.prefix, PEFT_PREFIX + part.prefix]),
        list(in_both_orders(build_targets(part.family, part.shapes, part.prefix), part, view, hints)),
        on_request=is_high_noise,
    )


def encoder_component(part: Part, slot: Slot) -> Component:
    # A key that names no encoder goes to the first with its path. CLIP-L and CLIP-G differ in width, so a key that
    # reaches the wrong one is refused.
    prefixes = _unique([*slot.numbered, *slot.stored, *ANONYMOUS_PREFIXES])
    targets = build_targets(part.family, part.shapes, part.prefix)
    return Component(slot.name, part.role, prefixes, _refuse_unknown_orientation(part, targets))


def language_encoder(component: Component, slot: Slot) -> Component:
    """A component of a language model's own layout, under the prefixes of a pipeline's adapters.

    Its own `transformer.` and `lora_unet_` would take keys that are meant for a denoiser.
    """
    if component.is_absent:
        roots, own = component.prefixes, component.prefixes
    else:
        roots = ["", *(root for root in ROOTS if "model" in root)]
        own = wrapped(roots)
    roots = [root for root in roots if not root.startswith(PEFT_PREFIX)]
    prefixes = [*(prefix + root for prefix in (*slot.numbered, *slot.stored) for root in roots), *own]
    return replace(component, name=slot.name if component.name == slot.role else component.name, prefixes=prefixes)


def _refuse_unknown_orientation(part: Part, targets: list[Target]) -> list[Target]:
    """Refuses a text projection that stable-diffusion.cpp renamed, unless fused attention shows it is open_clip's.

    open_clip's projection is transposed and transformers' is not, and both get the same new name.
    """
    if _RENAMED_PROJECTION not in part.shapes or any(".in_proj." in name for name in part.shapes):
        return targets
    return [
        target._replace(refusal=_UNKNOWN_ORIENTATION) if target.placements[0].transposed else target
        for target in targets
    ]


def rest_component(role: str, shapes: Mapping[str, Shape]) -> Component:
    """The tensors of no part, such as the VAE, under their own names."""
    targets = [own_target(name, shape, name) for name, shape in shapes.items()]
    return Component("other tensors", role, ["", PEFT_PREFIX, "lora_"], targets)


def absent_encoder(slot: Slot) -> Component:
    """Stands in for an encoder. A numbered prefix counts only with its paths, so that a stray key stays an error."""
    prefixes = [prefix + root for prefix in slot.numbered for root in slot.roots]
    prefixes += [prefix for prefix in slot.stored if not prefix.startswith(slot.numbered)]
    return Component(slot.name, slot.role, prefixes, is_absent=True)


def absent_denoiser(stored_names: Sequence[str]) -> Component:
    """Stands in for the denoiser, less the prefixes that begin a stored name, as `transformer.` does in open_clip."""
    prefixes = [*NAMED_DENOISER_PREFIXES, *(prefix + root for prefix in ANONYMOUS_PREFIXES for root in DENOISER_ROOTS)]
    roots = {prefix + name.partition(".")[0] + "." for name in stored_names for prefix in ANONYMOUS_PREFIXES}
    prefixes = [prefix for prefix in prefixes if prefix not in roots]
    return Component("denoiser", DENOISER_ROLE, prefixes, is_absent=True)
