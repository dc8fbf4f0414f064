"""Language, vision and speech models, and any model of no known family.

`layers`, `recurrent`, `encoders`, `architectures` and `towers` are tables of `rules`, which say what llama.cpp's
converter does to each parameter.
`gguf_model` reads them against a GGUF, and `checkpoint` against a model in its trainer's names.
`renamings` is the table of what transformers does to a checkpoint on loading, and `loading` reads it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lorabake._families.direct import wrapped
from lorabake._families.hints import Hints
from lorabake._families.language import checkpoint, gguf_model, ollama
from lorabake._families.language.architectures import ARCHITECTURES
from lorabake._families.language.towers import LANGUAGE_ROOTS, TOWER_ROOTS
from lorabake._families.layout import Component, Layout
from lorabake._models.view import MAIN_ROLE, MMPROJ_ROLE, ModelView

__all__ = ["adapter_family", "build_layout"]

# The first whose pattern some key holds.
_ADAPTER_FAMILIES = {
    "VoxCPM": r"^(base_lm|residual_lm|feat_decoder)\.",
    "llama.cpp model": r"^(\w+\.)?blk\.\d",
    "Donut": r"decoder\.model\.decoder\.layers\.|encoder\.encoder\.layers\.\d+\.blocks\.",
    "vision-language model": r"(^|\.)(language_model|vision_tower|visual)\.",
    "T5": r"\.block\.\d+\.layer\.\d",
    "BERT": r"encoder\.layer\.\d+\.(attention|intermediate|output)\.",
    "language model": r"(^|\.)(h|layers)\.\d+\.(self_attn|self_attention|linear_attn|attn|mlp)\.",
}


def build_layout(views: Sequence[ModelView], hints: Hints) -> Layout:
    """The layout of a model, its mmproj file, or both."""
    layouts = [_layout_of(view, hints) for view in views]
    layouts.sort(key=lambda layout: layout.architecture == gguf_model.MMPROJ_ARCHITECTURE)
    return replace(
        layouts[0],
        components=[*(component for layout in layouts for component in layout.components), *_absent_halves(views)],
        ties=[tie for layout in layouts for tie in layout.ties],
        mismatch_advice=next((layout.mismatch_advice for layout in layouts if layout.mismatch_advice), None),
    )


def adapter_family(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """The sort of model that these adapter keys are for, in words for people; None if they do not show it."""
    keys = "\n".join(shapes)
    return next((name for name, pattern in _ADAPTER_FAMILIES.items() if re.search(pattern, keys, re.MULTILINE)), None)


def _layout_of(view: ModelView, hints: Hints) -> Layout:
    name = view.llama_cpp_architecture
    return gguf_model.build_layout(view, name, hints) if name else checkpoint.build_layout(view, hints)


def _absent_halves(views: Sequence[ModelView]) -> list[Component]:
    """The half of a multimodal GGUF that was not given. llama.cpp keeps towers apart, and an adapter can span both."""
    name = views[0].llama_cpp_architecture if len(views) == 1 else None
    if name == gguf_model.MMPROJ_ARCHITECTURE:
        return [_absent("language model", MAIN_ROLE, LANGUAGE_ROOTS)]
    if name not in ARCHITECTURES and name not in ollama.OWN_NAMES:
        return []
    if ollama.has_inner_tower(views[0]):
        return [_absent("audio tower", MMPROJ_ROLE, [root for root in TOWER_ROOTS if "audio" in root])]
    return [_absent("vision or audio tower", MMPROJ_ROLE, TOWER_ROOTS)]


def _absent(name: str, role: str, roots: Sequence[str]) -> Component:
    return Component(name, role, wrapped(model + root for root in roots for model in ("", "model.")), is_absent=True)
