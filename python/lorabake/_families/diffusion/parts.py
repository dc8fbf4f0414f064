"""Finds the denoiser and the text encoders in a file, which may hold one of them or a whole pipeline."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._families.diffusion.recognition import model_family
from lorabake._families.diffusion.schema import Family, Shape, SlotName
from lorabake._families.diffusion.tables import FAMILIES
from lorabake._families.diffusion.tables.generic import (
    CERTAIN_STORED_PREFIXES,
    DENOISER_ARCHITECTURES,
    STORED_PREFIXES,
    UNKNOWN,
)
from lorabake._families.diffusion.tables.text_encoders import CLIP, SLOT_BY_ROLE, SLOTS, T5
from lorabake._models.view import DENOISER_ROLE, ENCODER_ROLES, HIGH_NOISE_ROLE, LLM_ROLE, MAIN_ROLE, ModelView

_CLIP_G_WIDTH = 1280
_STORED_ENCODERS = {prefix: key for key, slot in SLOTS.items() if key == slot.role for prefix in slot.stored}
_OWN_PREFIXES = {
    prefix: [family for family in FAMILIES if prefix in family.stored_prefixes]
    for any_family in FAMILIES
    for prefix in any_family.stored_prefixes
}
# With one of these, T5 or CLIP is more than a text encoder.
_BEYOND_THE_ENCODER = ("decoder.", "dec.", "lm_head.", "vision_model.", "visual.", "audio_model.")


class Part(NamedTuple):
    """A denoiser or a text encoder, as one file holds it."""

    role: str
    slot: SlotName | None  # None for a denoiser
    family: Family
    prefix: str
    shapes: Mapping[str, Shape]  # by name without the prefix


class ModelParts(NamedTuple):
    parts: list[Part]
    rest: Mapping[str, Shape]  # the VAE and whatever else belongs to no part


def find_parts(view: ModelView) -> ModelParts:
    """The parts of one model. Raises if it is given as a text encoder of another kind than it is."""
    rest = _trained_shapes(view)
    parts = []
    # Longest first, since `te.` begins `te.1.`.
    for prefix in sorted(_STORED_ENCODERS, key=len, reverse=True):
        if shapes := _under(prefix, rest):
            slot = _STORED_ENCODERS[prefix]
            parts.append(Part(view.role, slot, SLOTS[slot].family, prefix, shapes))
            rest = _outside(prefix, rest)
    if view.role in (*ENCODER_ROLES, LLM_ROLE):
        part = None if parts else _encoder_in_role(view, rest)
    else:
        part = _denoiser(view, rest) or _lone_encoder(view.role, rest)
    return ModelParts(parts, rest) if part is None else ModelParts([part, *parts], _outside(part.prefix, rest))


def encoder_slot(shapes: Mapping[str, Shape]) -> SlotName | None:
    """The place that a T5 or CLIP model, in a file of its own, would take in a pipeline."""
    family = model_family(shapes, [T5, CLIP])
    if family is None:
        return None
    if family is T5:
        return "t5xxl"
    queries = (name for name in shapes if name.endswith(("q_proj.weight", "in_proj_weight", "in_proj.weight")))
    widths = (shapes[name][-1:] for name in queries if not name.startswith(_BEYOND_THE_ENCODER))
    return "clip_g" if (_CLIP_G_WIDTH,) in widths else "clip_l"


def _trained_shapes(view: ModelView) -> dict[str, Shape]:
    """The shapes that the parameters had in training, which GGUF writers change while keeping the elements in order."""
    shapes = {name: view.original_shape(name) for name in view.tensors}
    return {name: _before_folding(name, shapes) for name in shapes}


def _before_folding(name: str, shapes: Mapping[str, Shape]) -> Shape:
    """`[out, in, t, y, x]` where stable-diffusion.cpp stores `[out·in, t, y, x]`. The bias tells `out`."""
    shape = shapes[name]
    if len(shape) != 4 or not name.endswith(".weight"):
        return shape
    bias = shapes.get(name.removesuffix("weight") + "bias", ())
    # A transposed convolution is `[in, out, y, x]`, and its bias as long as its second axis.
    if len(bias) != 1 or bias[0] in (0, shape[0], shape[1]) or shape[0] % bias[0]:
        return shape
    return (bias[0], shape[0] // bias[0], *shape[1:])


def _under(prefix: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}


def _outside(prefix: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefix)}


def _denoiser(view: ModelView, shapes: Mapping[str, Shape]) -> Part | None:
    is_declared = view.role in (DENOISER_ROLE, HIGH_NOISE_ROLE) or view.gguf_architecture in DENOISER_ARCHITECTURES
    for prefix, families in _OWN_PREFIXES.items():
        if (inner := _under(prefix, shapes)) and (family := model_family(inner, families)):
            return Part(view.role, None, family, prefix, inner)
    for prefix in STORED_PREFIXES:
        if inner := _under(prefix, shapes):
            is_certain = prefix in CERTAIN_STORED_PREFIXES or (is_declared and not prefix)
            if family := model_family(inner) or (UNKNOWN if is_certain else None):
                return Part(view.role, None, family, prefix, inner)
    return None


def _lone_encoder(role: str, shapes: Mapping[str, Shape]) -> Part | None:
    slot = encoder_slot(shapes) if role == MAIN_ROLE else None
    if slot is None or _any_starts_with(shapes, _BEYOND_THE_ENCODER):
        return None
    return Part(role, slot, SLOTS[slot].family, "", shapes)


def _any_starts_with(names: Iterable[str], prefixes: tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) for name in names)


def _encoder_in_role(view: ModelView, shapes: Mapping[str, Shape]) -> Part:
    key = SLOT_BY_ROLE.get(view.role, "llm")
    slot = SLOTS[key]
    found = model_family(shapes, [T5, CLIP]) or model_family(shapes)
    if found is not None and found is not slot.family:
        kind = "language-model" if view.role == LLM_ROLE else slot.name
        problem = f"{view.label} is given as the {kind} text encoder, but its tensors are those of {found.name}"
        raise LorabakeError(
            "invalid_file", advise(problem, Remedy("give_model", encoder_slot(shapes) or DENOISER_ROLE))
        )
    return Part(view.role, key, slot.family, "", shapes)
