"""Denoisers without a table of their own, which adapters reach by the stored names."""

from lorabake._families.diffusion.schema import Family, Marker, Scope
from lorabake._families.diffusion.tables.joint_attention import image_qkv, text_qkv

UNKNOWN = Family(
    "diffusion model",
    markers=[Marker(r"transformer_blocks_\d+_attn\d?_to_", only_in="model")],
    scopes=[Scope("transformer_blocks.#", [image_qkv(), text_qkv()])],
    encoders=["clip_l", "clip_g", "t5xxl", "llm"],
)

# These share markers with a known family, but not all of its layers.
LOOKALIKE = UNKNOWN._replace(
    markers=[
        Marker(r"double_blocks_\d+_img_mlp_gate_proj"),  # Ovis-Image
        Marker("joint_transformer_blocks_"),  # AuraFlow
        Marker("ref_image_refiner_"),  # OmniGen2
        Marker("double_stream_blocks_"),  # HiDream
    ]
)
