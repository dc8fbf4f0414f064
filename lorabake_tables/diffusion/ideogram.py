"""Ideogram 4."""

from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, fused, renamed

_BLOCK = [
    fused(("attention.qkv", "attention.to_qkv"), "attention.to_q", "attention.to_k", "attention.to_v"),
    *renamed(("attention.o", "attention.to_out.0")),
]

IDEOGRAM4 = Family(
    "Ideogram 4",
    markers=[
        Marker("embed_image_indicator$|llm_cond_proj$"),
        Marker(r"layers_\d+_(adaln_modulation|attention_o)$", only_in="adapter"),
        Marker(r"layers_\d+_(attention_(qkv|to_[qkv])|feed_forward_w1)$", columns_in(4608), only_in="adapter"),
    ],
    scopes=[Scope("layers.#", _BLOCK)],
    encoders=["llm"],
    adapter_prefixes=["conditional_transformer."],
    gguf=Gguf("lumina2", original=r"attention\.qkv"),
)
