"""Wan 2.1 and 2.2, with the image-to-video and VACE layers."""

from lorabake_tables.diffusion.schema import Family, Form, Gguf, Layer, Marker, Scope, columns_in, fused, renamed

_TOP = [
    Layer([Form(("head.modulation", "scale_shift_table"))], axes=3),
    Layer([Form(("img_emb.emb_pos", "condition_embedder.image_embedder.pos_embed"))], axes=3),
    *renamed(
        ("head.head", "proj_out"),
        ("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
        ("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
        ("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
        ("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
        ("time_projection.1", "condition_embedder.time_proj"),
        ("img_emb.proj.0", "condition_embedder.image_embedder.norm1"),
        ("img_emb.proj.1", "condition_embedder.image_embedder.ff.net.0.proj"),
        ("img_emb.proj.3", "condition_embedder.image_embedder.ff.net.2"),
        ("img_emb.proj.4", "condition_embedder.image_embedder.norm2"),
    ),
]

_BLOCK = [
    Layer([Form(("modulation", "scale_shift_table"))], axes=3),
    fused("attn1.to_qkv", ("self_attn.q", "attn1.to_q"), ("self_attn.k", "attn1.to_k"), ("self_attn.v", "attn1.to_v")),
    fused("attn2.to_kv", ("cross_attn.k", "attn2.to_k"), ("cross_attn.v", "attn2.to_v")),
    fused("attn2.to_added_kv", ("cross_attn.k_img", "attn2.add_k_proj"), ("cross_attn.v_img", "attn2.add_v_proj")),
    *renamed(
        ("self_attn.o", "attn1.to_out.0"),
        ("self_attn.norm_q", "attn1.norm_q"),
        ("self_attn.norm_k", "attn1.norm_k"),
        ("cross_attn.q", "attn2.to_q"),
        ("cross_attn.o", "attn2.to_out.0"),
        ("cross_attn.norm_q", "attn2.norm_q"),
        ("cross_attn.norm_k", "attn2.norm_k"),
        ("cross_attn.norm_k_img", "attn2.norm_added_k"),
        ("ffn.0", "ffn.net.0.proj"),
        ("ffn.2", "ffn.net.2"),
        # The two namings exchange these numbers, and only this one of the two norms has parameters.
        ("norm3", "norm2"),
    ),
]

WAN = Family(
    "Wan",
    markers=[
        Marker(r"(vace_)?blocks_\d+_((self|cross)_attn_[qkvo]|modulation|ffn_net_0_proj)$|head_modulation$"),
        Marker(r"blocks_\d+_attn[12]_to_q$", columns_in(1536, 3072, 5120), only_in="adapter"),
    ],
    scopes=[
        Scope("", _TOP),
        Scope("blocks.#", _BLOCK),
        Scope("vace_blocks.#", [*_BLOCK, *renamed(("before_proj", "proj_in"), ("after_proj", "proj_out"))]),
    ],
    encoders=["t5xxl"],
    has_noise_experts=True,
    gguf=Gguf("wan", original="self_attn"),
)
