"""Qwen-Image, whose original names are diffusers' own."""

from lorabake_tables.diffusion.generic import image_qkv, text_qkv
from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, fused

_BLOCK = [image_qkv(), text_qkv(), fused("img_mlp.gate_up", "img_mlp.gate_layer", "img_mlp.proj")]

QWEN_IMAGE = Family(
    "Qwen-Image",
    markers=[
        Marker(r"transformer_blocks_\d+_(img|txt)_(mod|mlp)_"),
        Marker("transformer_blocks_59_attn_", columns_in(3072), only_in="adapter"),
    ],
    scopes=[Scope("transformer_blocks.#", _BLOCK)],
    encoders=["llm"],
    lookalike="Flux.1",
    gguf=Gguf("qwen_image"),
)
