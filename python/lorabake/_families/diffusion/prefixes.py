"""What files and adapters put before a denoiser's names."""

# Under these, whatever a file holds is a denoiser.
CERTAIN_STORED_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
STORED_PREFIXES = (*CERTAIN_STORED_PREFIXES, "model.model.", "unet.", "")

# These say "the denoiser".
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

# These say "the model that was wrapped", whichever that was.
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
