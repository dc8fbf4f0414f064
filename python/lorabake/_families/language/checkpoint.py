"""A model in its trainer's own names: a safetensors file or folder, or arrays in memory."""

import re
from collections.abc import Mapping
from typing import Any

from lorabake._families import direct
from lorabake._families.hints import Hints
from lorabake._families.language import experts
from lorabake._families.language.architectures import ARCHITECTURES, BY_MODEL_TYPE
from lorabake._families.language.description import Description
from lorabake._families.language.gguf_model import FUSIONS
from lorabake._families.language.orders import Sizes
from lorabake._families.language.rules import converted_parameters
from lorabake._families.language.spellings import add_spellings
from lorabake._families.language.ties import add_vocabulary
from lorabake._families.packed import packed_targets
from lorabake._families.placements import Parameters, add_aliases, transpose
from lorabake._models.view import ModelView

# GPT-2's Conv1D layers are stored [in, out]. Other models have ordinary layers of the same names.
_CONV1D = re.compile(r"(^|\.)h\.\d+\.(attn|crossattention|mlp)\.(c_attn|q_attn|c_proj|c_fc|c_fc2)\.weight$")
_CONV1D_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "jais", "btlm")
# A lone tower's tensors lose this level in memory.
_LONE_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_GGUF_KEY = r"blk[._]\d|token_embd|output\.weight|output_norm|position_embd|token_types|cls\."

_NO_ARCHITECTURE = (
    "An adapter in llama.cpp's GGUF format can be merged into safetensors only if the model is a folder whose "
    "config.json names an architecture that lorabake knows."
)


def describe(view: ModelView, hints: Hints) -> Description:
    config = view.text_config
    model_type = str(config.get("model_type", ""))
    name = BY_MODEL_TYPE.get(model_type)
    parameters = direct.own_parameters(view)
    has_conv1d = _transpose_conv1d(parameters, model_type)
    is_alternating, is_transposed = _orient_experts(parameters, name, model_type)
    ties = add_vocabulary(view, parameters, hints)
    if model_type in _LONE_TOWERS:
        add_aliases(parameters, [(key.removeprefix("vision_model."), one) for key, one in parameters.items()])
    add_spellings(parameters, config, hints, is_alternating)
    if name and hints.may_reach(_GGUF_KEY):
        _add_gguf_names(parameters, name, config)

    # A checkpoint of the bare trunk lacks the attribute that holds it, which is mostly the model's type.
    roots = [*direct.ROOTS, f"{model_type}."] if model_type else direct.ROOTS
    has_gguf_adapter = any(key.startswith("blk.") for key in hints.shapes)
    return Description(
        model_type or str(view.config.get("architecture", "unknown")),
        direct.component(view, parameters, roots),
        name,
        ties,
        is_generic=name is None and not has_conv1d,
        has_transposed_experts=is_transposed,
        mismatch_advice=_NO_ARCHITECTURE if has_gguf_adapter and name is None else None,
    )


def _transpose_conv1d(parameters: Parameters, model_type: str) -> bool:
    """Shapes tell, where there is a layer that widens its input: `[d, 3·d]` or `[d, 4·d]` is Conv1D."""
    layers = {name: one for name, one in parameters.items() if len(one.shape) == 2 and _CONV1D.search(name)}
    widening = [one.shape for name, one in layers.items() if name.endswith((".attn.c_attn.weight", ".c_fc.weight"))]
    if model_type in _CONV1D_MODEL_TYPES:
        is_conv1d = bool(layers)
    else:
        is_conv1d = any(columns in (3 * rows, 4 * rows) for rows, columns in widening[:1])
    if is_conv1d:
        parameters.update((name, transpose(target)) for name, target in layers.items())
    return is_conv1d


def _orient_experts(parameters: Parameters, name: str | None, model_type: str) -> tuple[bool, bool]:
    """Turns stacks to `[experts, out, in]`. Says whether they alternate, and whether transformers transposes them."""
    architecture = ARCHITECTURES.get(name or "")
    is_transposed = architecture.has_transposed_experts if architecture else model_type.startswith("aria")
    stored = experts.are_stored_transposed(parameters)
    if stored is None:
        stored = is_transposed and not any("switch_mlp" in key or "experts.gate_proj" in key for key in parameters)
    if stored:
        experts.transpose_stacks(parameters)
    if architecture:
        return architecture.has_alternating_experts, is_transposed
    # Without a config, only gpt-oss has these biases. Qwen3-VL is transposed on disk but not in memory.
    is_alternating = stored and any(key.endswith("experts.gate_up_proj_bias") for key in parameters)
    return is_alternating, stored and not any("visual." in key for key in parameters)


def _add_gguf_names(parameters: Parameters, name: str, config: Mapping[str, Any]) -> None:
    """So that adapters in llama.cpp's format, which are converted already, are turned back."""
    converted: Parameters = {}
    for table in ARCHITECTURES[name].tables:
        converted = dict(converted_parameters(parameters, table, Sizes(config))) | converted
    converted |= packed_targets(converted, FUSIONS, config)
    add_aliases(parameters, converted.items())
