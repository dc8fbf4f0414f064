"""Image and video models, and their text encoders.

`tables/` describes the families in the types of `schema`. `parts` finds what the files hold, `targets` reads a table
against the stored tensors, `head_order` moves them where attention has two row orders, and `components` adds the
prefixes that adapters use. `mixups` knows which adapters and models are easily taken for one another.
"""

from collections.abc import Sequence
from dataclasses import replace

from lorabake._base.remedies import Remedy, advise
from lorabake._families import language
from lorabake._families.diffusion import components
from lorabake._families.diffusion.parts import Part, encoder_slot, find_parts
from lorabake._families.diffusion.recognition import adapter_family, bare_path, family_named
from lorabake._families.diffusion.tables.generic import UNKNOWN
from lorabake._families.diffusion.tables.text_encoders import LONE_T5_ENCODER, SLOT_BY_ROLE, SLOTS, WHOLE_T5, Slot
from lorabake._families.hints import Hints
from lorabake._families.layout import Component, Layout
from lorabake._models.view import DENOISER_ROLE, HIGH_NOISE_ROLE, LLM_ROLE, MAIN_ROLE, MMPROJ_ROLE, ModelView

__all__ = ["adapter_family", "as_text_encoder", "bare_path", "build_layout", "family_named"]

_ONLY_HIGH_NOISE = advise(
    "The high-noise model takes only the adapters that are meant for it",
    Remedy("high_noise", HIGH_NOISE_ROLE),
    Remedy("give_model", DENOISER_ROLE),
)


def build_layout(views: Sequence[ModelView], hints: Hints) -> Layout | None:
    """The layout of a pipeline's models. None unless some view holds a denoiser, or nothing but a text encoder."""
    if all(_is_language_gguf(view) for view in views):
        return None
    # A file given for one part comes before the same part of an all-in-one file, as in stable-diffusion.cpp.
    contents = {view.role: find_parts(view) for view in sorted(views, key=lambda view: view.role == MAIN_ROLE)}
    parts = [part for found in contents.values() for part in found.parts]
    if not parts:
        return None
    denoisers = sorted((part for part in parts if part.slot is None), key=lambda part: part.role == HIGH_NOISE_ROLE)
    family = (denoisers or parts)[0].family
    expected = [SLOTS[key] for key in (family.encoders if denoisers else SLOT_BY_ROLE.values())]
    by_role = {view.role: view for view in views}
    # A language model in a file of its own may be in any of the forms that `language` knows, with its vision tower.
    has_own_llm = any(part.role == LLM_ROLE and not part.prefix for part in parts)
    of_llm = [view for view in views if has_own_llm and view.role in (LLM_ROLE, MMPROJ_ROLE)]
    llm = language.build_layout(of_llm, hints) if of_llm else Layout("", [])
    others = {role: found for role, found in contents.items() if role not in (view.role for view in of_llm)}
    present = [
        *(components.denoiser_component(part, by_role[part.role], hints) for part in denoisers),
        *(components.language_encoder(component, SLOTS["llm"]) for component in llm.components),
        *_encoder_components([part for part in parts if part.role in others], expected),
        *(components.rest_component(role, found.rest) for role, found in others.items() if found.rest),
    ]
    held = {SLOTS[part.slot].role for part in parts if part.slot}
    absent = [components.absent_encoder(slot) for slot in expected if slot.role not in held]
    if not denoisers:
        absent.append(components.absent_denoiser([name for part in parts for name in part.shapes]))
    is_only_high_noise = [part.role for part in denoisers] == [HIGH_NOISE_ROLE]
    return replace(
        llm,
        family=family.name,
        components=[*present, *absent],
        architecture=views[0].llama_cpp_architecture if len(views) == 1 else None,
        has_denoiser=bool(denoisers),
        is_generic=family.name == UNKNOWN.name,
        mismatch_advice=_ONLY_HIGH_NOISE if is_only_high_noise else llm.mismatch_advice,
        warnings=_shadowing_warnings(views, parts),
    )


def as_text_encoder(layout: Layout, views: Sequence[ModelView]) -> Layout:
    """Lets a whole T5 or CLIP model take the adapters of pipelines that use its text encoder. Others stay as is."""
    if len(views) != 1 or views[0].llama_cpp_architecture not in (None, WHOLE_T5):
        return layout
    shapes = {name: tensor.shape for name, tensor in views[0].tensors.items()}
    key = encoder_slot(shapes)
    if key is None:
        return layout
    slot = SLOTS[key]
    encoder = components.encoder_component(Part(views[0].role, key, slot.family, "", shapes), slot)
    absent = [components.absent_encoder(SLOTS[other]) for other in SLOT_BY_ROLE.values() if other != key]
    return replace(layout, components=[*layout.components, encoder, *absent, components.absent_denoiser(list(shapes))])


def _is_language_gguf(view: ModelView) -> bool:
    return view.role == MAIN_ROLE and view.llama_cpp_architecture not in (None, LONE_T5_ENCODER)


def _encoder_components(parts: Sequence[Part], expected: Sequence[Slot]) -> list[Component]:
    """The encoders' components, each in the family's own slot, which knows the number that its trainers give it."""
    own = {slot.role: slot for slot in expected}
    return [components.encoder_component(part, own.get(part.slot, SLOTS[part.slot])) for part in parts if part.slot]


def _shadowing_warnings(views: Sequence[ModelView], parts: Sequence[Part]) -> list[str]:
    labels = {view.role: view.label for view in views}
    separate = {part.slot: part.role for part in parts if part.role not in (MAIN_ROLE, HIGH_NOISE_ROLE)}
    return [
        f"{labels[MAIN_ROLE]} and {labels[separate[part.slot]]} both hold a "
        f"{SLOTS[part.slot].name if part.slot else 'denoiser'}; adapters go into the latter."
        for part in parts
        if part.role == MAIN_ROLE and part.slot in separate
    ]
