"""Language, vision and speech models, and any model of no known family.

`layers`, `architectures` and `towers` are tables of `rules`, which say what llama.cpp's converter does to each
parameter. `gguf_model` reads them against a GGUF, and `checkpoint` against a model in its trainer's names.
"""

import re
from collections.abc import Mapping, Sequence

from lorabake._families.direct import wrapped
from lorabake._families.hints import Hints
from lorabake._families.language import checkpoint, gguf_model
from lorabake._families.language.architectures import ARCHITECTURES
from lorabake._families.language.description import Description
from lorabake._families.language.towers import LANGUAGE_ROOTS, TOWER_ROOTS
from lorabake._families.layout import Component, Layout
from lorabake._models.view import MAIN_ROLE, ModelView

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
    models = [_describe(view, hints) for view in views]
    models.sort(key=lambda model: model.architecture == gguf_model.MMPROJ_ARCHITECTURE)
    main = models[0]
    advice = [model.mismatch_advice for model in models if model.mismatch_advice]
    return Layout(
        main.family,
        [*(model.component for model in models), *_absent_halves(views, models)],
        main.architecture,
        ties=[tie for model in models for tie in model.ties],
        is_generic=main.is_generic,
        has_transposed_experts=main.has_transposed_experts,
        mismatch_advice=" ".join(advice) or None,
    )


def adapter_family(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    keys = "\n".join(shapes)
    return next((name for name, pattern in _ADAPTER_FAMILIES.items() if re.search(pattern, keys, re.MULTILINE)), None)


def _describe(view: ModelView, hints: Hints) -> Description:
    name = view.llama_cpp_architecture
    return gguf_model.describe(view, name, hints) if name else checkpoint.describe(view, hints)


def _absent_halves(views: Sequence[ModelView], models: Sequence[Description]) -> list[Component]:
    """llama.cpp keeps a model's towers in a file of their own, and one adapter can span both files."""
    name = views[0].llama_cpp_architecture
    if len(models) > 1 or name is None:
        return []
    if name == gguf_model.MMPROJ_ARCHITECTURE:
        return [_absent("language model", MAIN_ROLE, LANGUAGE_ROOTS, "-m")]
    return [_absent("vision or audio tower", "mmproj", TOWER_ROOTS, "--mmproj")] if name in ARCHITECTURES else []


def _absent(name: str, role: str, roots: Sequence[str], flag: str) -> Component:
    return Component(name, role, wrapped(model + root for root in roots for model in ("", "model.")), absent_flag=flag)
