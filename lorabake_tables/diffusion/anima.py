"""Anima, which is Cosmos-Predict2 with a small network between its text encoder and the blocks."""

from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, fused, renamed

_TOP = renamed(
    ("x_embedder.proj.1", "patch_embed.proj"),
    ("t_embedder.1.linear_1", "time_embed.t_embedder.linear_1"),
    ("t_embedder.1.linear_2", "time_embed.t_embedder.linear_2"),
    ("t_embedding_norm", "time_embed.norm"),
    ("final_layer.adaln_modulation.1", "norm_out.linear_1"),
    ("final_layer.adaln_modulation.2", "norm_out.linear_2"),
    ("final_layer.linear", "proj_out"),
)

_BLOCK = [
    fused("attn1.to_qkv", *((f"self_attn.{part}_proj", f"attn1.to_{part}") for part in "qkv")),
    fused("attn2.to_kv", *((f"cross_attn.{part}_proj", f"attn2.to_{part}") for part in "kv")),
    *renamed(
        ("self_attn.output_proj", "attn1.to_out.0"),
        ("self_attn.q_norm", "attn1.norm_q"),
        ("self_attn.k_norm", "attn1.norm_k"),
        ("cross_attn.q_proj", "attn2.to_q"),
        ("cross_attn.output_proj", "attn2.to_out.0"),
        ("cross_attn.q_norm", "attn2.norm_q"),
        ("cross_attn.k_norm", "attn2.norm_k"),
        ("mlp.layer1", "ff.net.0.proj"),
        ("mlp.layer2", "ff.net.2"),
        ("adaln_modulation_self_attn.1", "norm1.linear_1"),
        ("adaln_modulation_self_attn.2", "norm1.linear_2"),
        ("adaln_modulation_cross_attn.1", "norm2.linear_1"),
        ("adaln_modulation_cross_attn.2", "norm2.linear_2"),
        ("adaln_modulation_mlp.1", "norm3.linear_1"),
        ("adaln_modulation_mlp.2", "norm3.linear_2"),
    ),
]

# Without that network, which diffusers keeps apart and most adapters leave alone, nothing tells the two apart.
ANIMA_OR_COSMOS = Family(
    "Anima or Cosmos",
    markers=[
        Marker(r"blocks_\d+_(adaln_modulation_self_attn_1|mlp_layer1|self_attn_output_proj)$"),
        Marker(r"transformer_blocks_\d+_norm3_linear_1$"),
        Marker(r"blocks_\d+_(self|cross)_attn_q_proj$", columns_in(2048), only_in="adapter"),
    ],
    scopes=[
        Scope("", _TOP),
        Scope(("blocks.#", "transformer_blocks.#"), _BLOCK),
        Scope(("llm_adapter", "text_conditioner")),
    ],
    encoders=["llm", "t5xxl"],
    stored_prefixes=["net.", "model.diffusion_model.net."],
    stands_for=["Anima"],
    gguf=Gguf("cosmos", original="x_embedder"),
)

ANIMA = ANIMA_OR_COSMOS._replace(
    name="Anima",
    markers=[Marker(r"(llm_adapter|text_conditioner)_blocks_\d+_cross_attn_")],
    encoders=["llm"],
    stands_for=[ANIMA_OR_COSMOS.name],
)
