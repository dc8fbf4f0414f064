"""AuraFlow. In a double block's original names, 1 and C are the text's, and 2 and X the image's."""

from lorabake_tables.diffusion.schema import Family, Form, Gguf, Layer, Marker, Scope, fused, renamed, swapped

_TOP = [
    Layer([Form(("positional_encoding", "pos_embed.pos_embed"))], axes=3),
    Layer([Form("register_tokens")], axes=3),
    swapped("modF.1", "norm_out.linear"),
    *renamed(
        ("init_x_linear", "pos_embed.proj"),
        ("cond_seq_linear", "context_embedder"),
        ("t_embedder.mlp.0", "time_step_proj.linear_1"),
        ("t_embedder.mlp.2", "time_step_proj.linear_2"),
        ("final_linear", "proj_out"),
    ),
]


def _mlp(original: str, diffusers: str) -> list[Layer]:
    leaves = {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}
    return renamed(*((f"{original}.{old}", f"{diffusers}.{new}") for old, new in leaves.items()))


_DOUBLE_BLOCK = [
    fused("attn.to_qkv", *((f"attn.w2{part}", f"attn.to_{part}") for part in "qkv")),
    fused("attn.to_added_qkv", *((f"attn.w1{part}", f"attn.add_{part}_proj") for part in "qkv")),
    *_mlp("mlpX", "ff"),
    *_mlp("mlpC", "ff_context"),
    *renamed(
        ("attn.w2o", "attn.to_out.0"),
        ("attn.w1o", "attn.to_add_out"),
        ("modX.1", "norm1.linear"),
        ("modC.1", "norm1_context.linear"),
    ),
]

_SINGLE_BLOCK = [
    fused("attn.to_qkv", *((f"attn.w1{part}", f"attn.to_{part}") for part in "qkv")),
    *_mlp("mlp", "ff"),
    *renamed(("attn.w1o", "attn.to_out.0"), ("modCX.1", "norm1.linear")),
]

AURA_FLOW = Family(
    "AuraFlow",
    markers=[Marker(r"(double|single)_layers_\d+_attn_w[12][qkvo]$|joint_transformer_blocks_")],
    scopes=[
        Scope("", _TOP),
        Scope(("double_layers.#", "joint_transformer_blocks.#"), _DOUBLE_BLOCK),
        Scope(("single_layers.#", "single_transformer_blocks.#"), _SINGLE_BLOCK),
    ],
    encoders=["t5xxl"],
    stored_prefixes=["model."],
    lookalike="Flux.1",
    gguf=Gguf("aura", original="double_layers"),
)
