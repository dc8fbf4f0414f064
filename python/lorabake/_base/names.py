"""Other programs' names for tensors, metadata keys and files, where more than one of our layers must know them."""

PEFT_PREFIX = "base_model.model."
# Of the denoiser in an all-in-one checkpoint. Converters add it or strip it.
DENOISER_PREFIX = "model.diffusion_model."

GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"
TOKEN_TABLES = (GGUF_EMBEDDING, GGUF_HEAD)

# The layers that are `Conv1D`, and so `[in, out]`, in GPT-2 and its kin. Other models use the names for ordinary ones.
CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc", "c_fc2")

# The start of a metadata key.
ORIGINAL_SHAPE_KEY = "comfy.gguf.orig_shape."
# Whole metadata keys.
ARCHITECTURE_KEY = "general.architecture"
DIFFUSERS_CONFIG_KEY = "lora_adapter_metadata"
# Our own, in the header of an adapter that `lorabake convert` wrote. The core checks it.
ADAPTER_VERSION_KEY, ADAPTER_VERSION = "lorabake.adapter_version", "1"

# The fields of config.json under which a multimodal model nests its language model's own.
TEXT_CONFIGS = ("text_config", "llm_config", "lm_config", "decoder")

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
