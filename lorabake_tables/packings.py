"""Packed modules: several layers stacked by rows in one tensor, where the model and the adapter disagree on which.

A name matches a module when the two are equal, or when the module's path ends with a dot and that name.
"""

from typing import Literal, NamedTuple

# What is known of the parts' sizes where their proportions are not. In "qkv", keys and values have one size, of which
# the queries' is a multiple.
PartSizes = Literal["qkv", "first two equal", "any"]


class Packing(NamedTuple):
    """A packed module and the layers that it stacks."""

    packed: str
    parts: tuple[str, ...]  # in row order
    sizes: tuple[int, ...] | PartSizes  # a tuple gives their proportions
    # Layers beside the packed one whose input is one of the parts: their width is that part's size.
    consumers: tuple[str, ...] = ()
    consumed_part: int = 0


PACKINGS = (
    Packing("qkv_proj", ("q_proj", "k_proj", "v_proj"), "qkv", ("o_proj", "out_proj")),
    Packing("gate_up_proj", ("gate_proj", "up_proj"), (1, 1)),
    Packing("gate_up_proj", ("w1", "w3"), (1, 1)),
    Packing("w13", ("w1", "w3"), (1, 1)),
    Packing("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa"), "any", ("q_b_proj",)),
    Packing("in_proj_qkvz", ("in_proj_qkv", "in_proj_z"), "any", ("out_proj",), consumed_part=1),
    Packing("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v"), "first two equal", ("out_proj",), 2),
    Packing(
        "mixer.in_proj",
        ("mixer.gate_proj", "mixer.x_proj", "mixer.bc_dt_proj"),
        "first two equal",
        ("mixer.out_proj",),
    ),
    Packing("in_proj_ba", ("in_proj_b", "in_proj_a"), (1, 1)),
    Packing("to_qkv", ("to_q", "to_k", "to_v"), "qkv", ("to_out.0", "to_out")),
    Packing("add_kv_proj", ("add_q_proj", "add_k_proj", "add_v_proj"), "qkv", ("to_add_out",)),
    Packing("attention.self.qkv", ("attention.self.query", "attention.self.key", "attention.self.value"), (1, 1, 1)),
)

# llama.cpp's converter fuses these or not, by option or by version, and only the tensor list tells. Attention is first.
GGUF_FUSIONS = (
    Packing("attn_qkv", ("attn_q", "attn_k", "attn_v"), "qkv", ("attn_output", "attn_out")),
    Packing("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), (1, 1)),
    Packing("attn_qkv_gate", ("attn_qkv", "attn_gate"), "any", ("ssm_out",), consumed_part=1),
    Packing("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), (1, 1)),
    *(
        Packing(f"{side}_down_inject", (f"{side}_down", f"{side}_inject"), "any", (f"{side}_up",))
        for side in ("hc_attn", "hc_ffn")
    ),
)
