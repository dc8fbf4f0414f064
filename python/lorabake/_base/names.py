"""Other programs' names for tensors, metadata keys and files, where more than one of our layers must know them."""

# Of the denoiser in an all-in-one checkpoint. Converters add it or strip it.
DENOISER_PREFIX = "model.diffusion_model."

GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"
TOKEN_TABLES = (GGUF_EMBEDDING, GGUF_HEAD)

# The start of a metadata key.
ORIGINAL_SHAPE_KEY = "comfy.gguf.orig_shape."
# Whole metadata keys.
ARCHITECTURE_KEY = "general.architecture"
DIFFUSERS_CONFIG_KEY = "lora_adapter_metadata"
# Our own, in the header of an adapter that `lorabake convert` wrote. The core checks it.
ADAPTER_VERSION_KEY, ADAPTER_VERSION = "lorabake.adapter_version", "1"

# The files that show what a folder holds.
ADAPTER_CONFIGS = ("adapter_config.json", "lora_config.json")
MODEL_CONFIGS = ("config.json", "model_index.json")
# Patterns for the files of a tokenizer, and for the configs that hold its special ids.
TOKENIZER_PATTERNS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "*.model", "*.tiktoken"),
    *(
        "vocab.*",
        "merges.txt",
        "chat_template.*",
        "additional_chat_templates/*",
        "config.json",
        "generation_config.json",
    ),
)
