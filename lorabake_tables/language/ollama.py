"""The GGUF files of Ollama's own converter, where they differ from llama.cpp's.

It has other names for some architectures and tensors, and it keeps a vision tower in the model's file.
"""

import re
from collections.abc import Mapping

from lorabake_tables.language import layers
from lorabake_tables.language.architectures import ARCHITECTURES
from lorabake_tables.language.schema import Table, entries, per_layer
from lorabake_tables.language.towers import TOWERS


def _renamed(table: Table, names: Mapping[str, str]) -> Table:
    """A tower's table with these parts of its tensors' names replaced. Ollama reorders no rows in one."""

    def own(tensor: str) -> str:
        part = next((part for part in names if f".{part}." in f".{tensor}."), None)
        return tensor.replace(part, names[part]) if part else tensor

    return {tuple(map(own, tensors)): rule._replace(rows=None) for tensors, rule in entries(table)}


_GPT_OSS: Table = {
    **ARCHITECTURES["gpt-oss"].table,
    **per_layer(
        "blk.#",
        "model.layers.#",
        {"attn_out": "self_attn.o_proj", "attn_sinks": "self_attn.sinks", "ffn_norm": layers.LAYER["ffn_norm"]},
    ),
}
# Its first files keep gate and up in one stack, whose rows alternate as the checkpoint's do.
_FUSED_GPT_OSS: Table = {
    **{tensors: rule for tensors, rule in entries(_GPT_OSS) if not re.search("(gate|up)_exps", tensors[0])},
    "blk.#.ffn_gate_up_exps.weight": "model.layers.#.mlp.experts.gate_up_proj",
    "blk.#.ffn_gate_up_exps.bias": "model.layers.#.mlp.experts.gate_up_proj_bias",
}
FUSED_GPT_OSS = ARCHITECTURES["gpt-oss"]._replace(table=_FUSED_GPT_OSS)
OWN_NAMES = {
    "gptoss": ARCHITECTURES["gpt-oss"]._replace(table=_GPT_OSS),
    "qwen25vl": ARCHITECTURES["qwen2vl"],
    "olmo3": ARCHITECTURES["olmo2"],
    "glm4moelite": ARCHITECTURES["deepseek2"],
}

_TWO_LINEAR = {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "attn_out": "attn_output", "patch_embd": "patch_embedding"}
_NORMS = {"ln1": "attn_norm", "ln2": "ffn_norm"}
_QWEN3: Table = {
    **_renamed(
        TOWERS["qwen3vl_merger"],
        {
            **{"ln1": "norm1", "ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
            **{"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2", "post_ln": "merger.norm"},
            **{"position_embd": "pos_embed", "patch_embd.bias": "patch_embed.bias"},
        },
    ),
    **per_layer(
        "v.deepstack_merger.#",
        "visual.deepstack_merger_list.#",
        {name: name for name in ("norm", "linear_fc1", "linear_fc2")},
    ),
}
INNER_TOWERS: dict[str, Table] = {
    "gemma3": _renamed(
        TOWERS["gemma3"],
        {
            **_TWO_LINEAR,
            **{"ln1": "layer_norm1", "ln2": "layer_norm2", "post_ln": "post_layernorm"},
            **{"input_projection": "mm_input_projection", "soft_emb_norm": "mm_soft_emb_norm"},
            "position_embd": "position_embedding",
        },
    ),
    "gemma4": TOWERS["gemma4v"],
    "llama4": _renamed(
        TOWERS["llama4"],
        {
            **_TWO_LINEAR,
            **_NORMS,
            **{"mm.model.mlp.1": "v.vision_adapter.mlp.fc1", "mm.model.mlp.2": "v.vision_adapter.mlp.fc2"},
            **{"pre_ln": "layernorm_pre", "post_ln": "layernorm_post", "mm.model.fc": "mm.linear_1"},
        },
    ),
    "mistral3": _renamed(
        TOWERS["pixtral"],
        {
            **_NORMS,
            **{"attn_out": "attn_output", "patch_embd": "patch_conv", "pre_ln": "encoder_norm", "input_norm": "norm"},
            **{"mm.1": "mm.linear_1", "mm.2": "mm.linear_2", "patch_merger": "patch_merger.merging_layer"},
        },
    ),
    "qwen25vl": _renamed(
        TOWERS["qwen2.5vl_merger"],
        {
            **{"patch_embd.weight.1": "patch_embd_1.weight", "patch_embd.weight": "patch_embd_0.weight"},
            **{"mm.0": "v.merger.mlp.0", "mm.2": "v.merger.mlp.2", "post_ln": "merger.ln_q"},
        },
    ),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _QWEN3),
}
