"""A model in its trainer's own names: a safetensors file or folder, or arrays in memory."""

import re
from collections.abc import Mapping
from typing import Any

from lorabake._base.names import CONV1D_LAYERS
from lorabake._families import direct
from lorabake._families.hints import Hints
from lorabake._families.language import experts
from lorabake._families.language.architectures import Architecture, of_model_type
from lorabake._families.language.gguf_model import FUSIONS
from lorabake._families.language.loading import add_loaded_names, nested_configs
from lorabake._families.language.orders import Sizes
from lorabake._families.language.rules import converted_parameters
from lorabake._families.language.spellings import add_spellings
from lorabake._families.language.ties import add_vocabulary
from lorabake._families.layout import Layout
from lorabake._families.packed import packed_targets
from lorabake._families.placements import Parameters, add_aliases, transpose
from lorabake._models.view import ModelView

_CONV1D = re.compile(rf"(^|\.)h\.\d+\.(attn|crossattention|mlp)\.({'|'.join(CONV1D_LAYERS)})\.weight$")
_GGUF_KEY = r"blk[._]\d|token_embd|output\.weight|output_norm|position_embd|token_types|cls\."

_NO_ARCHITECTURE = (
    "An adapter in llama.cpp's GGUF format can be merged into safetensors only if the model is a folder whose "
    "config.json names an architecture that lorabake knows."
)


def build_layout(view: ModelView, hints: Hints) -> Layout:
    """The layout of one checkpoint. Its config tells its quirks; without one, names and shapes tell what they can."""
    config = view.text_config
    model_type = str(config.get("model_type") or "")
    name, architecture = of_model_type(model_type)
    parameters = direct.own_parameters(view)
    has_conv1d = _transpose_conv1d(parameters, architecture)
    ties = add_vocabulary(view, parameters, hints, architecture.head)
    add_loaded_names(parameters, nested_configs(view.config))
    architecture = _orient_experts(parameters, architecture, is_known=name is not None)
    if root := architecture.optional_root:
        add_aliases(parameters, [(key.removeprefix(root), one) for key, one in parameters.items()])
    add_spellings(parameters, config, hints, architecture)
    if name and hints.may_reach(_GGUF_KEY):
        _add_gguf_names(parameters, architecture, config)

    # A checkpoint of the bare trunk lacks the attribute that holds it, which is mostly the model's type.
    roots = [*direct.ROOTS, f"{model_type}."] if model_type else direct.ROOTS
    has_gguf_adapter = any(key.startswith("blk.") for key in hints.shapes)
    return Layout(
        model_type or str(view.config.get("architecture", "unknown")),
        [direct.component(view, parameters, roots)],
        name,
        ties,
        is_generic=name is None and not has_conv1d,
        has_transposed_experts=architecture.has_transposed_experts,
        flags_experts=architecture.flags_experts or of_model_type(view.model_type)[1].flags_experts,
        mismatch_advice=_NO_ARCHITECTURE if has_gguf_adapter and name is None else None,
    )


def _transpose_conv1d(parameters: Parameters, architecture: Architecture) -> bool:
    """Turns `Conv1D` layers to `[out, in]`, and says whether there are any.

    Where the architecture does not tell, a layer that widens its input does: `[d, 3·d]` or `[d, 4·d]` is `Conv1D`.
    """
    layers = {name: one for name, one in parameters.items() if len(one.shape) == 2 and _CONV1D.search(name)}
    widening = [one.shape for name, one in layers.items() if name.endswith((".attn.c_attn.weight", ".c_fc.weight"))]
    if architecture.has_conv1d:
        is_conv1d = bool(layers)
    else:
        is_conv1d = any(columns in (3 * rows, 4 * rows) for rows, columns in widening[:1])
    if is_conv1d:
        parameters.update((name, transpose(target)) for name, target in layers.items())
    return is_conv1d


def _orient_experts(parameters: Parameters, architecture: Architecture, is_known: bool) -> Architecture:
    """Turns stacks to `[experts, out, in]`. Returns the architecture, with what the tensors show of an unknown one."""
    is_transposed = experts.are_stored_transposed(parameters)
    if is_transposed is None:
        is_from_mlx = any("switch_mlp" in key or "experts.gate_proj" in key for key in parameters)
        is_transposed = architecture.has_transposed_experts and not is_from_mlx
    if is_transposed:
        experts.transpose_stacks(parameters)
    if is_known:
        return architecture
    # Without a config, only gpt-oss has these biases. Qwen3-VL is transposed on disk but not in memory.
    return architecture._replace(
        has_alternating_experts=is_transposed and any(key.endswith("experts.gate_up_proj_bias") for key in parameters),
        has_transposed_experts=is_transposed and not any("visual." in key for key in parameters),
    )


def _add_gguf_names(parameters: Parameters, architecture: Architecture, config: Mapping[str, Any]) -> None:
    """Adds the tensors that conversion would give, so that an adapter in llama.cpp's format is converted back."""
    converted: Parameters = {}
    for table in architecture.tables:
        converted = dict(converted_parameters(parameters, table, Sizes(config))) | converted
    converted |= packed_targets(converted, FUSIONS, config)
    add_aliases(parameters, converted.items())
