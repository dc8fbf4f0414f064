"""Families whose original names are also ComfyUI's and diffusers': HiDream, ERNIE-Image, Kandinsky 5 and Lens."""

from lorabake_tables.diffusion.generic import image_qkv, text_qkv
from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, fused

_HIDREAM_BLOCK = [fused("block.attn1.to_qkv", "block.attn1.to_q", "block.attn1.to_k", "block.attn1.to_v")]

HIDREAM = Family(
    "HiDream",
    markers=[Marker(r"(double|single)_stream_blocks_\d+_block_")],
    scopes=[Scope("double_stream_blocks.#", _HIDREAM_BLOCK), Scope("single_stream_blocks.#", _HIDREAM_BLOCK)],
    encoders=["clip_l", "clip_g", "t5xxl", "llm"],
    gguf=Gguf("hidream", floats=r"\.ff_i\.gate\."),
)

ERNIE_IMAGE = Family(
    "ERNIE-Image",
    markers=[Marker(r"layers_\d+_(adaLN_sa_ln|self_attention_to_(q|k|v|qkv))$")],
    scopes=[Scope("layers.#", [fused("self_attention.to_qkv", *(f"self_attention.to_{part}" for part in "qkv"))])],
    encoders=["llm"],
    gguf=Gguf("wan"),
)

_KANDINSKY_BLOCK = [
    fused("self_attention.to_qkv", "self_attention.to_query", "self_attention.to_key", "self_attention.to_value")
]

KANDINSKY5 = Family(
    "Kandinsky 5",
    # The bias is that of Kandinsky 6's upscaler.
    markers=[Marker(r"visual_transformer_blocks_\d+_(self|cross)_attention_", unless="pooled_bias")],
    scopes=[
        Scope("visual_transformer_blocks.#", _KANDINSKY_BLOCK),
        Scope("text_transformer_blocks.#", _KANDINSKY_BLOCK),
    ],
    encoders=["llm", "second_clip_l"],
    gguf=Gguf("wan"),
)

LENS = Family(
    "Lens",
    markers=[Marker(r"transformer_blocks_\d+_attn_(img|txt)_qkv$")],
    scopes=[Scope("transformer_blocks.#", [image_qkv("attn.img_qkv"), text_qkv("attn.txt_qkv")])],
    encoders=["llm"],
    gguf=Gguf("qwen_image"),
)
