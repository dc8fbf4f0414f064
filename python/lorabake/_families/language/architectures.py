"""The GGUF architectures whose conversion is known. A file does not record its row orders, so this is an allow-list."""

from typing import NamedTuple

from lorabake._families.language import layers
from lorabake._families.language.rules import Table, per_layer, with_norm_offset


class Architecture(NamedTuple):
    table: Table
    model_types: str  # the values of `model_type` in config.json that convert to it
    other_names: Table | None = None  # of a second kind of checkpoint that converts to the same tensors
    has_head: bool = True
    can_untie: bool = True  # llama.cpp loads `output.weight` if the file has one
    has_gated_queries: bool = False  # `attn_q` has two rows for each input of `attn_output`
    has_alternating_experts: bool = False  # a fused expert's rows are gate, up, gate, up
    has_transposed_experts: bool = False
    padded_vocabulary: int | None = None  # the checkpoint's embedding rows, of which the converter may cut the padding

    @property
    def tables(self) -> list[Table]:
        return [self.table, self.other_names] if self.other_names else [self.table]


_PLAIN = layers.decoder()
_WITH_ROPE = layers.decoder(layers.ROPE)
_QWEN_MOE = layers.decoder(layers.QWEN_EXPERTS)
_GEMMA2 = with_norm_offset(layers.decoder(layers.FOUR_NORMS))
_QWEN35_TABLE = with_norm_offset(layers.decoder(layers.QWEN35), but="blk.#.ssm_norm")

ARCHITECTURES = {
    "llama": Architecture(
        layers.decoder(layers.ROPE, layers.experts("block_sparse_moe.", "gate")),
        "llama mistral mixtral",
        layers.LLAMA_ORIGINAL,
    ),
    "mistral3": Architecture(_WITH_ROPE, "ministral3", layers.LLAMA_ORIGINAL),
    "arcee": Architecture(_WITH_ROPE, "arcee"),
    "smollm3": Architecture(_WITH_ROPE, "smollm3"),
    "olmo": Architecture(_WITH_ROPE, "olmo"),
    "minicpm": Architecture(_WITH_ROPE, "minicpm", layers.VOXCPM_LM),
    "granite": Architecture(_WITH_ROPE, "granite"),
    "granitemoe": Architecture(layers.decoder(layers.ROPE, layers.GRANITE_EXPERTS), "granitemoe granitemoeshared"),
    "granitehybrid": Architecture(
        layers.decoder(layers.ROPE, layers.GRANITE_EXPERTS, layers.MAMBA),
        "granitemoehybrid bamba",
        per_layer("blk.#", "model.layers.#", layers.GRANITE_DENSE),
    ),
    "deepseek": Architecture(layers.decoder(layers.ROPE, layers.DEEPSEEK_EXPERTS), "deepseek"),
    "deepseek2": Architecture(
        layers.decoder(layers.DEEPSEEK_EXPERTS, layers.LATENT_ATTENTION), "deepseek_v2 deepseek_v3 kimi_k2"
    ),
    "qwen": Architecture(layers.gpt({**layers.GPT2, "ffn_up": "mlp.w1", "ffn_gate": "mlp.w2"}), "qwen"),
    "qwen2": Architecture(_PLAIN, "qwen2"),
    "qwen3": Architecture(_PLAIN, "qwen3"),
    "qwen2vl": Architecture(_PLAIN, "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text"),
    "qwen3vl": Architecture(_PLAIN, "qwen3_vl qwen3_vl_text"),
    "qwen2moe": Architecture(_QWEN_MOE, "qwen2_moe"),
    "qwen3moe": Architecture(_QWEN_MOE, "qwen3_moe"),
    "qwen3vlmoe": Architecture(_QWEN_MOE, "qwen3_vl_moe qwen3_vl_moe_text"),
    "qwen3next": Architecture(
        with_norm_offset(layers.decoder(layers.QWEN3_NEXT), but="blk.#.ssm_norm"), "qwen3_next", has_gated_queries=True
    ),
    "qwen35": Architecture(_QWEN35_TABLE, "qwen3_5 qwen3_5_text", has_gated_queries=True),
    "qwen35moe": Architecture(_QWEN35_TABLE, "qwen3_5_moe qwen3_5_moe_text", has_gated_queries=True),
    "gemma": Architecture(with_norm_offset(_PLAIN), "gemma", can_untie=False),
    "gemma2": Architecture(_GEMMA2, "gemma2", can_untie=False),
    "gemma3": Architecture(_GEMMA2, "gemma3 gemma3_text", padded_vocabulary=262208),
    "gemma3n": Architecture(
        layers.decoder(layers.PER_LAYER_GATE, layers.GEMMA3N, outer=layers.PER_LAYER_INPUTS | layers.ALTUP_STACKS),
        "gemma3n gemma3n_text",
    ),
    "gemma4": Architecture(
        layers.decoder(layers.PER_LAYER_GATE, layers.GEMMA4, outer=layers.PER_LAYER_INPUTS), "gemma4 gemma4_text"
    ),
    "phi2": Architecture(layers.decoder(layers.PHI2, outer={"output_norm": "model.final_layernorm"}), "phi"),
    "phi3": Architecture(
        layers.decoder({"attn_qkv": "self_attn.qkv_proj", "ffn_gate": "", "ffn_up": "mlp.gate_up_proj"}), "phi3"
    ),
    "chatglm": Architecture(
        layers.decoder({"ffn_gate": "", "ffn_up": "mlp.gate_up_proj"}), "glm chatglm", layers.CHATGLM_ORIGINAL
    ),
    "command-r": Architecture(_PLAIN, "cohere", can_untie=False),
    "jais2": Architecture(_PLAIN, "jais2"),
    "orion": Architecture(_PLAIN, "orion"),
    "olmo2": Architecture(layers.decoder(layers.FOUR_NORMS), "olmo2 olmo3"),
    "olmoe": Architecture(_QWEN_MOE, "olmoe"),
    "seed_oss": Architecture(layers.decoder(layers.POST_NORM), "seed_oss"),
    "starcoder2": Architecture(layers.decoder({"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}), "starcoder2"),
    "gpt-oss": Architecture(
        layers.decoder(layers.GPT_OSS), "gpt_oss", has_alternating_experts=True, has_transposed_experts=True
    ),
    "llama4": Architecture(layers.decoder(layers.LLAMA4), "llama4 llama4_text", has_transposed_experts=True),
    "gpt2": Architecture(layers.gpt(layers.GPT2), "gpt2"),
    "starcoder": Architecture(layers.gpt(layers.GPT2), "gpt_bigcode"),
    "codeshell": Architecture(layers.gpt(layers.GPT2), "codeshell"),
    "gptneox": Architecture(layers.NEOX, "gpt_neox"),
    "bloom": Architecture(
        layers.gpt(layers.BLOOM, token_embd="word_embeddings", token_embd_norm="word_embeddings_layernorm"), "bloom"
    ),
    "falcon": Architecture(layers.gpt(layers.FALCON, token_embd="word_embeddings"), "falcon"),
    "bert": Architecture(layers.BERT, "bert roberta xlm-roberta camembert", has_head=False),
    "t5": Architecture(
        {"token_embd": "shared", "output": "lm_head", **layers.T5_ENCODER, **layers.T5_DECODER}, "t5 mt5 umt5"
    ),
    "t5encoder": Architecture({"token_embd": "shared encoder.embed_tokens", **layers.T5_ENCODER}, "", has_head=False),
}

BY_MODEL_TYPE = {kind: name for name, entry in ARCHITECTURES.items() for kind in entry.model_types.split()}
