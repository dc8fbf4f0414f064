"""What is known of each architecture: the tables of its conversion to GGUF, and its quirks.

A GGUF does not record its row orders, so `ARCHITECTURES` is an allow-list: add only what the converter's source shows.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from lorabake._families.language import layers
from lorabake._families.language.rules import Table, per_layer, with_norm_offset

# Qwen3-Next's linear attention, whose names vLLM also gives to Qwen3.5's stacked layers.
_LINEAR_ATTENTION = ("in_proj_qkvz", "in_proj_ba")


class Architecture(NamedTuple):
    """The defaults describe a model without quirks, and stand for any that is not listed."""

    table: Table = MappingProxyType({})
    model_types: list[str] | tuple[()] = ()  # the values of `model_type` in config.json
    other_names: Table | None = None  # of a second kind of checkpoint that converts to the same tensors

    # In a GGUF
    has_head: bool = True
    can_untie: bool = True  # llama.cpp loads `output.weight` if the file has one
    may_store_only_head: bool = False  # llama.cpp then uses `output.weight` as the embedding too
    # What the converter leaves out, by its name for people, and how the names of its modules start.
    dropped: Mapping[str, Sequence[str]] = MappingProxyType({})
    has_gated_queries: bool = False  # `attn_q` has two rows for each input of `attn_output`
    padded_vocabulary: int | None = None  # the checkpoint's embedding rows, of which the converter may cut the padding

    # In transformers
    head: str | None = None  # the output head's module, where it is not the usual one for its embedding
    optional_root: str | None = None  # a level of the stored names that the model lacks in memory
    has_conv1d: bool = False  # its linear layers are GPT-2's `Conv1D`, held as `[in, out]`
    interleaved: tuple[str, ...] = _LINEAR_ATTENTION  # packed modules whose parts alternate head by head
    has_alternating_experts: bool = False  # a fused expert's rows are gate, up, gate, up
    has_transposed_experts: bool = False  # stacks are held as `[experts, in, out]`
    flags_experts: bool = False  # its expert modules set `is_transposed`, which PEFT reads from 0.19 on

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
        ["llama", "mistral", "mixtral"],
        layers.LLAMA_ORIGINAL,
    ),
    "mistral3": Architecture(_WITH_ROPE, ["ministral3"], layers.LLAMA_ORIGINAL),
    "arcee": Architecture(_WITH_ROPE, ["arcee"]),
    "smollm3": Architecture(_WITH_ROPE, ["smollm3"]),
    "olmo": Architecture(_WITH_ROPE, ["olmo"]),
    "minicpm": Architecture(_WITH_ROPE, ["minicpm"], layers.VOXCPM_LM),
    "granite": Architecture(_WITH_ROPE, ["granite"]),
    "granitemoe": Architecture(layers.decoder(layers.ROPE, layers.GRANITE_EXPERTS), ["granitemoe", "granitemoeshared"]),
    "granitehybrid": Architecture(
        layers.decoder(layers.ROPE, layers.GRANITE_EXPERTS, layers.MAMBA),
        ["granitemoehybrid", "bamba"],
        per_layer("blk.#", "model.layers.#", layers.GRANITE_DENSE),
    ),
    "deepseek": Architecture(layers.decoder(layers.ROPE, layers.DEEPSEEK_EXPERTS), ["deepseek"]),
    "deepseek2": Architecture(
        layers.decoder(layers.DEEPSEEK_EXPERTS, layers.LATENT_ATTENTION), ["deepseek_v2", "deepseek_v3", "kimi_k2"]
    ),
    "qwen": Architecture(layers.gpt({**layers.GPT2, "ffn_up": "mlp.w1", "ffn_gate": "mlp.w2"}), ["qwen"]),
    "qwen2": Architecture(_PLAIN, ["qwen2"]),
    "qwen3": Architecture(_PLAIN, ["qwen3"]),
    "qwen2vl": Architecture(_PLAIN, ["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"]),
    "qwen3vl": Architecture(_PLAIN, ["qwen3_vl", "qwen3_vl_text"]),
    "qwen2moe": Architecture(_QWEN_MOE, ["qwen2_moe"]),
    "qwen3moe": Architecture(_QWEN_MOE, ["qwen3_moe"]),
    "qwen3vlmoe": Architecture(_QWEN_MOE, ["qwen3_vl_moe", "qwen3_vl_moe_text"]),
    "qwen3next": Architecture(
        with_norm_offset(layers.decoder(layers.QWEN3_NEXT), but="blk.#.ssm_norm"),
        ["qwen3_next"],
        has_gated_queries=True,
    ),
    "qwen35": Architecture(_QWEN35_TABLE, ["qwen3_5", "qwen3_5_text"], has_gated_queries=True, interleaved=()),
    "qwen35moe": Architecture(
        _QWEN35_TABLE, ["qwen3_5_moe", "qwen3_5_moe_text"], has_gated_queries=True, interleaved=()
    ),
    "gemma": Architecture(with_norm_offset(_PLAIN), ["gemma"], can_untie=False),
    "gemma2": Architecture(_GEMMA2, ["gemma2"], can_untie=False),
    "gemma3": Architecture(_GEMMA2, ["gemma3", "gemma3_text"], padded_vocabulary=262208),
    "gemma3n": Architecture(
        layers.decoder(layers.PER_LAYER_GATE, layers.GEMMA3N, outer=layers.GEMMA3N_OUTER),
        ["gemma3n", "gemma3n_text"],
    ),
    "gemma4": Architecture(
        layers.decoder(layers.PER_LAYER_GATE, layers.GEMMA4, outer=layers.PER_LAYER_INPUTS), ["gemma4", "gemma4_text"]
    ),
    "phi2": Architecture(layers.decoder(layers.PHI2, outer={"output_norm": "model.final_layernorm"}), ["phi"]),
    "phi3": Architecture(
        layers.decoder({"attn_qkv": "self_attn.qkv_proj", "ffn_gate": (), "ffn_up": "mlp.gate_up_proj"}), ["phi3"]
    ),
    "chatglm": Architecture(
        layers.decoder({"ffn_gate": (), "ffn_up": "mlp.gate_up_proj"}), ["glm", "chatglm"], layers.CHATGLM_ORIGINAL
    ),
    "command-r": Architecture(_PLAIN, ["cohere"], can_untie=False),
    "jais2": Architecture(_PLAIN, ["jais2"]),
    "orion": Architecture(_PLAIN, ["orion"]),
    "olmo2": Architecture(layers.decoder(layers.FOUR_NORMS), ["olmo2", "olmo3"]),
    "olmoe": Architecture(_QWEN_MOE, ["olmoe"]),
    "seed_oss": Architecture(layers.decoder(layers.POST_NORM), ["seed_oss"]),
    "starcoder2": Architecture(layers.decoder({"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}), ["starcoder2"]),
    "gpt-oss": Architecture(
        layers.decoder(layers.GPT_OSS),
        ["gpt_oss"],
        has_alternating_experts=True,
        has_transposed_experts=True,
        flags_experts=True,
    ),
    "llama4": Architecture(layers.decoder(layers.LLAMA4), ["llama4", "llama4_text"], has_transposed_experts=True),
    "gpt2": Architecture(layers.gpt(layers.GPT2), ["gpt2"], has_conv1d=True),
    "starcoder": Architecture(layers.gpt(layers.GPT2), ["gpt_bigcode"]),
    "codeshell": Architecture(layers.gpt(layers.GPT2), ["codeshell"], may_store_only_head=True),
    "gptneox": Architecture(layers.NEOX, ["gpt_neox"]),
    "bloom": Architecture(
        layers.gpt(layers.BLOOM, token_embd="word_embeddings", token_embd_norm="word_embeddings_layernorm"), ["bloom"]
    ),
    "falcon": Architecture(layers.gpt(layers.FALCON, token_embd="word_embeddings"), ["falcon"]),
    "bert": Architecture(
        layers.BERT,
        ["bert", "roberta", "xlm-roberta", "camembert"],
        has_head=False,
        dropped={
            "BERT's pooler": ("pooler.", "bert.pooler.", "roberta.pooler."),
            "BERT's pre-training heads": ("cls.predictions.", "cls.seq_relationship"),
        },
    ),
    "t5": Architecture(
        {"token_embd": "shared", "output": "lm_head", **layers.T5_ENCODER, **layers.T5_DECODER}, ["t5", "mt5", "umt5"]
    ),
    "t5encoder": Architecture(
        {"token_embd": ("shared", "encoder.embed_tokens"), **layers.T5_ENCODER}, [], has_head=False
    ),
}

# Models with a quirk, whose conversion to GGUF is not known.
_CHECKPOINTS_ONLY = (
    Architecture(model_types=["openai-gpt", "imagegpt", "decision_transformer", "jais", "btlm"], has_conv1d=True),
    Architecture(
        model_types=["codegen", "moss", "minimax", "minimax_text_01", "mimo_v2"],
        interleaved=("qkv_proj", *_LINEAR_ATTENTION),
    ),
    Architecture(model_types=["aria", "aria_text"], has_transposed_experts=True, flags_experts=True),
    Architecture(model_types=["ergo", "openai_privacy_filter"], flags_experts=True),
    Architecture(
        model_types=["clip_vision_model", "siglip_vision_model", "siglip2_vision_model"], optional_root="vision_model."
    ),
    Architecture(model_types=["whisper"], head="proj_out"),
)


def of_model_type(model_type: object) -> tuple[str | None, Architecture]:
    """The architecture of a config's `model_type`, and its name in `ARCHITECTURES` if it has one."""
    entries = [*ARCHITECTURES.items(), *((None, entry) for entry in _CHECKPOINTS_ONLY)]
    return next(((name, entry) for name, entry in entries if model_type in entry.model_types), (None, Architecture()))
