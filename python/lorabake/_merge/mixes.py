"""llama-quantize's mixes, such as Q4_K_M: which tensors it quantizes, and the type that it gives each.

The rules are those of `src/llama-quant.cpp` in the pinned llama.cpp. `tests/oracles/test_mixes.py` holds them to the
program's own choices.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lorabake._base.dtypes import fits_rows
from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING, GGUF_HEAD
from lorabake._models.view import ModelView

# Where a mix has the name of a type, that name means the type, and the mix is the name with this after it.
SUFFIX = "_MIX"


class Mix(NamedTuple):
    name: str  # llama-quantize's
    type: str  # of the tensors that no rule gives another
    file_type: int  # `general.file_type`


_MIXES = {
    name: Mix(name, type_name, file_type)
    for type_name, names in {
        "Q1_0": {"Q1_0": 40},
        "Q2_0": {"Q2_0": 41},
        "Q4_0": {"Q4_0": 2},
        "Q4_1": {"Q4_1": 3},
        "Q5_0": {"Q5_0": 8},
        "Q5_1": {"Q5_1": 9},
        "Q8_0": {"Q8_0": 7},
        "Q2_K": {"Q2_K": 10, "Q2_K_S": 21},
        "Q3_K": {"Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13},
        "Q4_K": {"Q4_K_S": 14, "Q4_K_M": 15},
        "Q5_K": {"Q5_K_S": 16, "Q5_K_M": 17},
        "Q6_K": {"Q6_K": 18},
        "IQ1_S": {"IQ1_S": 24},
        "IQ1_M": {"IQ1_M": 31},
        "IQ2_XXS": {"IQ2_XXS": 19},
        "IQ2_XS": {"IQ2_XS": 20, "IQ2_S": 28},
        "IQ2_S": {"IQ2_M": 29},
        "IQ3_XXS": {"IQ3_XXS": 23},
        "IQ3_S": {"IQ3_XS": 22, "IQ3_S": 26, "IQ3_M": 27},
        "IQ4_NL": {"IQ4_NL": 25},
        "IQ4_XS": {"IQ4_XS": 30},
        "TQ1_0": {"TQ1_0": 36},
        "TQ2_0": {"TQ2_0": 37},
        "MXFP4": {"MXFP4_MOE": 38},
    }.items()
    for name, file_type in names.items()
}
MIXES = _MIXES | {name: _MIXES[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}

_SPARED = re.compile(
    r"(?<!weight)$|altup|laurel|per_layer_model_proj|ssm_conv1d|conv_dw|^a\.(conv1d|gen\.wav\.quant)\."
    r"|^(position_embd|token_types)\.|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
    r"|a\.rvq\.codebook|mm\.a\.code_embd"
    r"|(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|shortconv\.conv|conv2d_spatial|indexer\.[kq]_proj|attn_rel_b"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused))\.weight"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_SPARED_BY_ARCHITECTURE = {
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"),
    "zaya1": "ffn_router_|cca_conv_grp",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "kimi-k31": _INDEXER,
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "xing4_0": "hc_",
    "vllm-decision2": r"^decision\.",
}
_ALWAYS_8_BITS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\.weight"}

_EMBEDDINGS = (GGUF_EMBEDDING, "per_layer_token_embd.weight")
TABLES = (*_EMBEDDINGS, GGUF_HEAD)
# A tensor's role is the first of these that its name holds. Packed projections count as the values in them.
_ROLES = {
    "value": re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight"),
    "key": re.compile(r"attn_k\.weight"),
    "query": re.compile(r"attn_q\.weight"),
    "output": re.compile(r"attn_output\.weight"),
    "up": re.compile("ffn_up"),
    "gate": re.compile("ffn_gate"),
    "down": re.compile("ffn_down"),
}
_LAYER = re.compile(r"blk\.(\d{1,9})")

# The mixes of under three bits, and the type that each gives the tensors that matter most.
_NARROW = {**dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K"), "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}
_EMBEDDING_TYPES = {**_NARROW, "IQ3_XXS": "IQ3_S", **dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_0"), "Q4_K")}
_QUERY_AND_KEY_TYPES = {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}
_OUTPUT_TYPES = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K"}
_NARROW_OUTPUT_TYPES = {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}
_WIDER_OUTPUT_WITH_8_EXPERTS = re.compile(r"Q2_K|Q[34]_K_[SM]|IQ[34]_\w+")
# llama.cpp takes these for 70B models, by their number of layers.
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def is_spared(name: str, architecture: str | None) -> bool:
    """Whether llama-quantize leaves a matrix of this name as it is."""
    return bool(_SPARED.search(name)) or _is_listed(_SPARED_BY_ARCHITECTURE, architecture, name)


def mix_of_type(type_name: str) -> Mix:
    """The mix that llama-quantize makes under a quantized type's name, or one like it."""
    return MIXES.get(type_name) or MIXES.get(f"{type_name}_MOE") or MIXES["Q4_0"]._replace(type=type_name)


def table_types(mix: Mix, view: ModelView, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The types of the token tables and the head. A table that serves as the head too gets the head's."""
    types = {}
    for name in filter(shapes.__contains__, TABLES):
        is_head = name == GGUF_HEAD or GGUF_HEAD not in shapes
        if mix.name in ("Q8_0", "MXFP4_MOE"):
            types[name] = "Q8_0"
        elif not is_head:
            types[name] = _EMBEDDING_TYPES.get(mix.name, mix.type)
        elif view.gguf_architecture == "falcon" or not fits_rows(mix.type, shapes[name]):
            types[name] = "Q8_0"
        else:
            types[name] = "Q5_K" if mix.name in _NARROW or mix.name == "IQ3_XXS" else "Q6_K"
    return types


def mix_types(mix: Mix, view: ModelView, shapes: Mapping[str, tuple[int, ...]], has_imatrix: bool) -> dict[str, str]:
    """The type of each tensor that the mix quantizes, whether or not its rows fit that type's blocks.

    Args:
        shapes: Of all the result's tensors, which has a head of its own if an adapter unties it.
    """
    model, types = _read_model(view, has_imatrix), table_types(mix, view, shapes)
    roles = {name: next((role for role, pattern in _ROLES.items() if pattern.search(name)), "") for name in shapes}
    value_count = Counter(roles.values())["value"]
    seen: Counter[str] = Counter()
    for name in sorted(shapes, key=lambda name: (_layer_of(name), name)):
        if name in types or math.prod(shapes[name][:-1]) == 1 or is_spared(name, model.architecture):
            continue
        role = roles[name]
        if role == "value":
            depth = _Depth(seen[role], value_count)
        elif model.experts > 1 and mix.name not in _NARROW:  # a layer may have several, for its shared experts
            depth = _Depth(_layer_of(name), model.layers)
        else:
            depth = _Depth(seen[role], model.layers)
        seen[role] += 1
        types[name] = _type_of(mix, model, name, role, depth)
    return types


@dataclass(frozen=True)
class _Model:
    """What the rules ask of a model."""

    architecture: str
    layers: int
    experts: int
    shares_values: bool  # four or more query heads to a key-value head, so that the values are few
    is_70b: bool
    has_imatrix: bool


class _Depth(NamedTuple):
    """A tensor's place among those of its role."""

    place: int
    places: int

    def in_first(self, fraction: int) -> bool:
        return self.place < self.places // fraction

    @property
    def is_outer(self) -> bool:
        return self.in_first(8) or self.place >= 7 * self.places // 8

    @property
    def gets_more_bits(self) -> bool:
        """About half do: the first and last eighth, and every third between."""
        return self.is_outer or (self.place - self.places // 8) % 3 == 2


def _read_model(view: ModelView, has_imatrix: bool) -> _Model:
    architecture = view.gguf_architecture or ""

    def count(key: str, default: int) -> int:
        value = view.metadata.get(f"{architecture}.{key}")
        first = value[0] if isinstance(value, list | tuple) and value else value  # a list has one for each layer
        return first if isinstance(first, int) else default

    layers, experts, heads = count("block_count", 0), count("expert_count", 0), count("attention.head_count", 0)
    if layers <= 0:
        problem = f"{view.label} does not state its architecture and number of layers, on which a mix depends"
        raise LorabakeError("invalid_file", f"{problem}. Use a single type, or convert the model again.")
    kv_heads = count("attention.head_count_kv", heads)
    is_other_llama = architecture.startswith("llama") and (heads == kv_heads or experts == 8)
    is_70b = _LAYERS_OF_70B.get(architecture) == layers and not is_other_llama
    return _Model(architecture, layers, experts, kv_heads > 0 and heads >= 4 * kv_heads, is_70b, has_imatrix)


def _type_of(mix: Mix, model: _Model, name: str, role: str, depth: _Depth) -> str:
    if _is_listed(_ALWAYS_8_BITS, model.architecture, name):
        return "Q8_0"
    if mix.name == "MXFP4_MOE":
        return mix.type if re.search(r"_(ch)?exps\.", name) else "Q8_0"
    if mix.name in _NARROW:
        return _narrow_type(mix, model, role, depth) or mix.type
    if role in ("key", "value") and model.experts == 8:
        return "Q8_0"
    match role:
        case "query" | "key":
            chosen = _QUERY_AND_KEY_TYPES.get(mix.name)
        case "value":
            chosen = _value_type(mix, model, depth) or mix.type
            chosen = "Q5_K" if model.is_70b and chosen in ("Q3_K", "Q4_K") else chosen
        case "output":
            chosen = _output_type(mix, model)
        case "down":
            chosen = _down_type(mix, model, depth)
        case "gate" | "up":
            chosen = "IQ3_XXS" if mix.name == "IQ3_XS" and not depth.is_outer else None
        case _:
            chosen = None
    return chosen or mix.type


def _narrow_type(mix: Mix, model: _Model, role: str, depth: _Depth) -> str | None:
    return {
        "value": "Q4_K" if model.shares_values or model.experts >= 4 else _NARROW[mix.name],
        "key": "Q4_K" if model.experts == 8 else None,
        "output": "Q5_K" if model.experts == 8 else _NARROW_OUTPUT_TYPES.get(mix.name),
        "down": _NARROW[mix.name] if depth.in_first(8) else None,
    }.get(role)


def _value_type(mix: Mix, model: _Model, depth: _Depth) -> str | None:
    if model.shares_values and mix.name in ("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"):
        return "Q4_K"
    return {
        "Q2_K": "Q3_K",
        "IQ3_XXS": None if model.has_imatrix else "IQ3_S",
        "IQ3_M": "Q4_K",
        "Q3_K_M": "Q5_K" if depth.place < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if depth.place < 4 else None,
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if model.shares_values else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if depth.gets_more_bits else None),
    }.get(mix.name)


def _output_type(mix: Mix, model: _Model) -> str | None:
    if model.architecture == "falcon":
        return "Q4_K" if mix.name == "Q3_K_L" else None
    if model.experts == 8:
        return "Q5_K" if _WIDER_OUTPUT_WITH_8_EXPERTS.fullmatch(mix.name) else None
    return _OUTPUT_TYPES.get(mix.name)


def _down_type(mix: Mix, model: _Model, depth: _Depth) -> str | None:
    is_early, is_earliest, more = depth.in_first(8), depth.in_first(16), depth.gets_more_bits
    types = {
        "Q2_K": "Q3_K",
        "Q2_K_S": "Q4_K" if is_early else None,
        "IQ3_M": "Q4_K" if is_early or (more and model.experts == 8) else None,
        "Q3_K_M": "Q5_K" if is_earliest else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if is_early else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if more else None),
    }
    if model.has_imatrix:
        types |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if is_early else {}
    else:
        types |= {"IQ3_XXS": "Q4_K", "IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"} if is_early else {"IQ3_XXS": "Q3_K"}
    if model.architecture == "falcon":
        types |= {
            "Q3_K_M": "Q5_K" if is_earliest else "Q4_K" if more else None,
            "Q3_K_L": "Q4_K",
            "Q4_K_S": None,
            "Q4_K_M": "Q6_K" if is_earliest else "Q5_K" if more else None,
        }
    return types.get(mix.name)


def _is_listed(patterns: Mapping[str, str], architecture: str | None, name: str) -> bool:
    pattern = patterns.get(architecture or "")
    return bool(pattern and re.search(pattern, name))


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.match(name)) else -1
