"""What holds for denoisers of any family: their prefixes, their joint attention, and the table of an unlisted one."""

from lorabake_tables.diffusion.schema import Family, Layer, Marker, Scope, fused

# ComfyUI-GGUF's `general.architecture` of a denoiser. It names no family: Chroma and Flux.2 are "flux" too.
DENOISER_ARCHITECTURES = frozenset(
    ["flux", "sd1", "sdxl", "sd3", "aura", "hidream", "cosmos", "ltxv", "hyvid", "wan", "lumina2", "qwen_image"]
)

# Under these, whatever a file holds is a denoiser.
CERTAIN_STORED_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
STORED_PREFIXES = (*CERTAIN_STORED_PREFIXES, "model.model.", "unet.", "")

# Adapters' prefixes that name the denoiser.
NAMED_DENOISER_PREFIXES = (
    *CERTAIN_STORED_PREFIXES,
    "unet.",
    "transformer.",
    "lora_unet_",
    "lora_unet__",  # Wan Fun
    "lora_transformer_",  # OneTrainer
    "oft_unet_",
    "base_model.model.diffusion_model.",
    "base_model.model.transformer.",
    "base_model.model.unet.",
    "transformer.base_model.model.",
    "unet.base_model.model.",
)

# Those that stand for whichever model the trainer wrapped.
ANONYMOUS_PREFIXES = ("", "base_model.model.", "lycoris_")

DENOISER_PREFIXES = (*NAMED_DENOISER_PREFIXES, *ANONYMOUS_PREFIXES)

# How a denoiser's keys begin where they have no prefix at all.
DENOISER_ROOTS = (
    "double_blocks.",
    "single_blocks.",
    "joint_blocks.",
    "transformer_blocks.",
    "single_transformer_blocks.",
    "down_blocks.",
    "mid_block.",
    "up_blocks.",
)


def image_qkv(*original: str) -> Layer:
    """The image's projections in joint attention. diffusers and vLLM spell them alike in every family."""
    return fused((*original, "attn.to_qkv"), "attn.to_q", "attn.to_k", "attn.to_v")


def text_qkv(*original: str) -> Layer:
    """The text's projections. vLLM's `add_kv_proj` holds all three, despite its name."""
    whole = (*original, "attn.to_added_qkv", "attn.add_kv_proj")
    return fused(whole, "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")


# A denoiser without a table of its own, which adapters reach by the stored names.
UNKNOWN = Family(
    "diffusion model",
    markers=[Marker(r"transformer_blocks_\d+_attn\d?_to_", only_in="model")],
    scopes=[Scope("transformer_blocks.#", [image_qkv(), text_qkv()])],
    encoders=["clip_l", "clip_g", "t5xxl", "llm"],
)

# These share markers with a known family, but not all of its layers.
UNKNOWN_RELATIVE = UNKNOWN._replace(
    markers=[
        Marker(r"double_blocks_\d+_img_mlp_gate_proj"),  # Ovis-Image
        Marker("ref_image_refiner_"),  # OmniGen2
    ]
)
