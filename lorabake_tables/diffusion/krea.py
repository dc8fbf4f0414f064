"""Krea 2."""

from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, fused, renamed

_TOP = renamed(
    ("first", "img_in"),
    ("tmlp.0", "time_embed.linear_1"),
    ("tmlp.2", "time_embed.linear_2"),
    ("tproj.1", "time_mod_proj"),
    ("txtmlp.0", "txt_in.norm"),
    ("txtmlp.1", "txt_in.linear_1"),
    ("txtmlp.3", "txt_in.linear_2"),
    ("txtfusion.projector", "text_fusion.projector"),
    ("last.norm", "final_layer.norm"),
    ("last.linear", "final_layer.linear"),
    ("last.modulation.lin", "final_layer.scale_shift_table"),
)

# `mod.lin` is left out: it is a vector, where diffusers' `scale_shift_table` has six rows.
_BLOCK = [
    fused("attn.to_qkv", *((f"attn.w{part}", f"attn.to_{part}") for part in "qkv"), square_pieces=(0,)),
    *renamed(
        ("attn.wo", "attn.to_out.0"),
        ("attn.gate", "attn.to_gate"),
        ("attn.qknorm.qnorm", "attn.norm_q"),
        ("attn.qknorm.knorm", "attn.norm_k"),
        ("mlp.gate", "ff.gate"),
        ("mlp.up", "ff.up"),
        ("mlp.down", "ff.down"),
        ("prenorm", "norm1"),
        ("postnorm", "norm2"),
    ),
]

KREA2 = Family(
    "Krea 2",
    markers=[
        Marker("(txtfusion|text_fusion)_(projector|layerwise_blocks_|refiner_blocks_)"),
        Marker(r"blocks_\d+_attn_w[qkv]$|transformer_blocks_\d+_attn_to_gate$", columns_in(6144)),
    ],
    scopes=[
        Scope("", _TOP),
        Scope(("blocks.#", "transformer_blocks.#"), _BLOCK),
        Scope(("txtfusion.layerwise_blocks.#", "text_fusion.layerwise_blocks.#"), _BLOCK),
        Scope(("txtfusion.refiner_blocks.#", "text_fusion.refiner_blocks.#"), _BLOCK),
    ],
    encoders=["llm"],
    has_scale_norms=True,
    gguf=Gguf("qwen_image", original="txtfusion"),
)
