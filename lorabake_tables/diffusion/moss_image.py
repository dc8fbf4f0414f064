"""MOSS-Image, whose q, k and v are separate in the original and fused in ComfyUI's files."""

from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, fused

MOSS_IMAGE = Family(
    "MOSS-Image",
    markers=[Marker(r"shared_block_modulation$|layers_\d+_proj_(qkv|[qkvo]|ffn_up_gate|ffn_down)$")],
    scopes=[Scope("layers.#", [fused("proj.qkv", "proj.q", "proj.k", "proj.v")])],
    encoders=["llm"],
    gguf=Gguf("lumina2"),
)
