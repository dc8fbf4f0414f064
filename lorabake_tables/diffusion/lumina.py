"""Lumina2 and its descendant Z-Image."""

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
)

_BLOCKS = r"(layers|noise_refiner|context_refiner)_\d+_"
_GGUF = Gguf("lumina2", original=r"attention\.qkv")


def _attention(path: str) -> list[Layer]:
    """With grouped queries k and v are smaller than q, which is as wide as the model."""
    parts = (f"{path}.to_q", f"{path}.to_k", f"{path}.to_v")
    return [
        fused(("attention.qkv", f"{path}.to_qkv"), *parts, square_pieces=(0,)),
        *renamed(
            ("attention.out", f"{path}.to_out.0"),
            ("attention.q_norm", f"{path}.norm_q"),
            ("attention.k_norm", f"{path}.norm_k"),
        ),
    ]


_Z_IMAGE_BLOCK = [*_attention("attention"), fused("feed_forward.w13", "feed_forward.w1", "feed_forward.w3")]

Z_IMAGE = Family(
    "Z-Image",
    markers=[
        Marker("cap_pad_token|x_pad_token|all_x_embedder_|all_final_layer_"),
        Marker(_BLOCKS + "(adaLN_modulation_0|attention_to_q|attention_to_qkv)$"),
        Marker(_BLOCKS + "attention_qkv$", in_ratio(3, 1)),
        Marker(_BLOCKS + "feed_forward_w1$", columns_in(3840), only_in="adapter"),
    ],
    scopes=[
        Scope("", [Layer([Form("cap_pad_token")], axes=2), Layer([Form("x_pad_token")], axes=2)]),
        Scope(("x_embedder", "all_x_embedder.2-1")),
        Scope(("final_layer", "all_final_layer.2-1")),
        Scope("layers.#", _Z_IMAGE_BLOCK),
        Scope("noise_refiner.#", _Z_IMAGE_BLOCK),
        Scope("context_refiner.#", _Z_IMAGE_BLOCK),
    ],
    encoders=["llm"],
    gguf=_GGUF,
)

_LUMINA2_TOP = renamed(
    ("t_embedder.mlp.0", "time_caption_embed.timestep_embedder.linear_1"),
    ("t_embedder.mlp.2", "time_caption_embed.timestep_embedder.linear_2"),
    ("final_layer.adaLN_modulation.1", "norm_out.linear_1"),
    ("final_layer.linear", "norm_out.linear_2"),
)
_LUMINA2_BLOCK = [
    *_attention("attn"),
    *renamed(
        ("feed_forward.w1", "feed_forward.linear_1"),
        ("feed_forward.w2", "feed_forward.linear_2"),
        ("feed_forward.w3", "feed_forward.linear_3"),
        ("attention_norm2", "norm2"),
    ),
]
_LUMINA2_MODULATED_BLOCK = [
    *_LUMINA2_BLOCK,
    *renamed(("attention_norm1", "norm1.norm"), ("adaLN_modulation.1", "norm1.linear")),
]

LUMINA2 = Family(
    "Lumina2",
    markers=[
        Marker("time_caption_embed_caption_embedder_"),
        Marker(_BLOCKS + "adaLN_modulation_1$"),
        Marker(_BLOCKS + "(attention_qkv|attn_to_q)$", columns_in(2304)),
        Marker(r"(noise|context)_refiner_\d+_|layers_\d+_attention_qkv$", only_in="model"),
    ],
    scopes=[
        Scope("", _LUMINA2_TOP),
        Scope(("cap_embedder", "time_caption_embed.caption_embedder")),
        Scope("layers.#", _LUMINA2_MODULATED_BLOCK),
        Scope("noise_refiner.#", _LUMINA2_MODULATED_BLOCK),
        Scope("context_refiner.#", [*_LUMINA2_BLOCK, *renamed(("attention_norm1", "norm1"))]),
    ],
    encoders=["llm"],
    gguf=_GGUF,
)
