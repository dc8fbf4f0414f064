"""Stable Diffusion 3 and 3.5."""

from lorabake_tables.diffusion.generic import image_qkv, text_qkv
from lorabake_tables.diffusion.schema import (
    Family,
    Form,
    Gguf,
    Layer,
    Marker,
    Scope,
    columns_in,
    fused,
    in_ratio,
    renamed,
    swapped,
)

_TOP = [
    Layer([Form(("pos_embed", "pos_embed.pos_embed"))], axes=3),
    swapped("final_layer.adaLN_modulation.1", "norm_out.linear"),
    *renamed(
        ("x_embedder.proj", "pos_embed.proj"),
        ("t_embedder.mlp.0", "time_text_embed.timestep_embedder.linear_1"),
        ("t_embedder.mlp.2", "time_text_embed.timestep_embedder.linear_2"),
        ("y_embedder.mlp.0", "time_text_embed.text_embedder.linear_1"),
        ("y_embedder.mlp.2", "time_text_embed.text_embedder.linear_2"),
        ("final_layer.linear", "proj_out"),
    ),
]

_BLOCK = [
    image_qkv("x_block.attn.qkv"),
    text_qkv("context_block.attn.qkv"),
    fused(("x_block.attn2.qkv", "attn2.to_qkv"), "attn2.to_q", "attn2.to_k", "attn2.to_v"),
    # Only the last block, which has just a shift and a scale for the text, has them the other way round.
    swapped("context_block.adaLN_modulation.1", "norm1_context.linear")._replace(only_for=in_ratio(2, 1)),
    *renamed(
        ("x_block.adaLN_modulation.1", "norm1.linear"),
        ("x_block.attn.proj", "attn.to_out.0"),
        ("x_block.attn.ln_q", "attn.norm_q"),
        ("x_block.attn.ln_k", "attn.norm_k"),
        ("x_block.attn2.proj", "attn2.to_out.0"),
        ("x_block.attn2.ln_q", "attn2.norm_q"),
        ("x_block.attn2.ln_k", "attn2.norm_k"),
        ("x_block.mlp.fc1", "ff.net.0.proj"),
        ("x_block.mlp.fc2", "ff.net.2"),
        ("context_block.attn.proj", "attn.to_add_out"),
        ("context_block.attn.ln_q", "attn.norm_added_q"),
        ("context_block.attn.ln_k", "attn.norm_added_k"),
        ("context_block.mlp.fc1", "ff_context.net.0.proj"),
        ("context_block.mlp.fc2", "ff_context.net.2"),
    ),
]

SD3 = Family(
    "SD3",
    markers=[
        Marker("joint_blocks_"),
        Marker("pos_embed_proj$", also=r"transformer_blocks_\d+_attn_add_q_proj"),
        Marker(r"transformer_blocks_\d+_attn_(to_q|add_q_proj)$", columns_in(1536, 2432), only_in="adapter"),
    ],
    scopes=[Scope("", _TOP), Scope(("joint_blocks.#", "transformer_blocks.#"), _BLOCK)],
    encoders=["clip_l", "clip_g", "t5xxl"],
    gguf=Gguf("sd3", original="joint_blocks"),
)
