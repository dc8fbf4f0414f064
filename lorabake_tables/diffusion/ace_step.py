"""ACE-Step 1.5, whose `decoder` is what its trainer wraps and what diffusers calls the transformer; and ACE-Step 1."""

from lorabake_tables.diffusion.generic import image_qkv
from lorabake_tables.diffusion.schema import Family, Form, Gguf, Layer, Marker, Scope, fused, renamed

_TABLE = Layer([Form("scale_shift_table")], axes=3)

_BLOCK = [
    _TABLE,
    fused(
        "self_attn.to_qkv",
        *((f"self_attn.{part}_proj", f"self_attn.to_{part}") for part in "qkv"),
        square_pieces=(0,),
    ),
    fused("cross_attn.to_kv", *((f"cross_attn.{part}_proj", f"cross_attn.to_{part}") for part in "kv")),
    *renamed(
        ("self_attn.o_proj", "self_attn.to_out.0"),
        ("self_attn.q_norm", "self_attn.norm_q"),
        ("self_attn.k_norm", "self_attn.norm_k"),
        ("cross_attn.q_proj", "cross_attn.to_q"),
        ("cross_attn.o_proj", "cross_attn.to_out.0"),
        ("cross_attn.q_norm", "cross_attn.norm_q"),
        ("cross_attn.k_norm", "cross_attn.norm_k"),
    ),
]

ACE_STEP_15 = Family(
    "ACE-Step 1.5",
    markers=[
        Marker("(decoder_)?time_embed_r_"),
        Marker(r"(decoder_)?layers_\d+_cross_attn_(q_proj|to_q)$", only_in="adapter"),
    ],
    scopes=[
        Scope(("decoder", ""), [_TABLE, *renamed(("proj_in.1", "proj_in_conv"), ("proj_out.1", "proj_out_conv"))]),
        Scope(("decoder.layers.#", "layers.#"), _BLOCK),
        # These have layers of the same names, and must not answer to the decoder's.
        Scope("encoder"),
        Scope("tokenizer"),
        Scope("detokenizer"),
    ],
    encoders=["llm"],
    gguf=Gguf("sd3", original="decoder"),
)

ACE_STEP = Family(
    "ACE-Step",
    markers=[Marker("genre_embedder$", also="lyric_")],
    scopes=[Scope("transformer_blocks.#", [image_qkv()])],
    encoders=["t5xxl"],
    gguf=Gguf("sd3"),
)
