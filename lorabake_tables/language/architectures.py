"""What is known of each architecture: the tables of its conversion to GGUF, and its quirks.

A GGUF does not record its row orders, so `ARCHITECTURES` is an allow-list: add only what the converter's source shows.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from lorabake_tables.language import encoders, layers, recurrent
from lorabake_tables.language.schema import Rule, Table, per_layer, with_norm_offset

# Qwen3-Next's linear attention, whose names vLLM also gives to Qwen3.5's stacked layers.
_LINEAR_ATTENTION = ("in_proj_qkvz", "in_proj_ba")


class Architecture(NamedTuple):
    """The defaults describe a model without quirks, and stand for any that is not listed."""

    table: Table = MappingProxyType({})
    model_types: list[str] | tuple[()] = ()  # the values of `model_type` in config.json
    other_names: Table | None = None  # of a second kind of checkpoint that converts to the same tensors

    # In a GGUF
    # Files that are arranged otherwise, by a metadata key below the architecture's name. The first found counts.
    variants: Mapping[str, "Architecture"] = MappingProxyType({})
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


_PLAIN = layers.decoder()
_WITH_ROPE = layers.decoder(layers.ROPE)
_QWEN_MOE = layers.decoder(layers.QWEN_EXPERTS)
_GEMMA2 = with_norm_offset(layers.decoder(layers.FOUR_NORMS))
_QWEN35_TABLE = with_norm_offset(layers.decoder(recurrent.QWEN35), but="blk.#.ssm_norm")
_MOE = layers.decoder(layers.DEEPSEEK_EXPERTS)
_LATENT = layers.decoder(layers.DEEPSEEK_EXPERTS, layers.LATENT_ATTENTION)
_SPARSE = layers.decoder(layers.DEEPSEEK_EXPERTS, layers.LATENT_ATTENTION, layers.INDEXER, layers.GATED_ATTENTION)
_HUNYUAN = layers.decoder(layers.HUNYUAN)
_LFM2 = layers.decoder(recurrent.LFM2, outer=recurrent.LFM2_OUTER)
_INKLING2 = layers.decoder(layers.INKLING2, outer=layers.INKLING2_OUTER, under="model.llm.layers.#")
_PLAMO_OUTER: Table = {"output_norm": Rule("model.norm", added=1.0)}
_BY_RANK = "its checkpoints interleave q, k and v by device, and conversion may have sorted them. Merge into the folder"
_WHOSE = (
    "llama.cpp's converter and Ollama's order its rows differently, and the model's metadata is that of neither. Give "
    "the whole of it, or merge into the model's folder"
)
_BERT_HEADS = {
    "BERT's pooler": ("pooler.", "bert.pooler.", "roberta.pooler."),
    "BERT's pre-training heads": ("cls.predictions.", "cls.seq_relationship"),
}
# Its attention has no rotation, so either order of rows runs. llama.cpp's converter interleaves, and Ollama's does not.
_NEMOTRON_H = Architecture(
    recurrent.backbone(
        recurrent.NEMOTRON_H, {f"attn_{part}": Rule(f"mixer.{part}_proj", refusal=_WHOSE) for part in "qk"}
    ),
    variants={
        "rope.scaling.finetuned": Architecture(
            recurrent.backbone(recurrent.NEMOTRON_H, recurrent.NEMOTRON_H_ROPE), ["nemotron_h"]
        ),
        "attention.layer_norm_epsilon": Architecture(recurrent.backbone(recurrent.NEMOTRON_H)),
    },
)

ARCHITECTURES = {
    "llama": Architecture(
        layers.decoder(layers.ROPE, layers.MIXTRAL_EXPERTS),
        ["llama", "mistral", "mixtral", "internlm3"],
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
        layers.decoder(
            layers.ROPE,
            layers.GRANITE_EXPERTS,
            recurrent.GRANITE,
            outer={"output_norm": ("model.norm", "model.final_layernorm")},
        ),
        ["granitemoehybrid", "bamba"],
        per_layer("blk.#", "model.layers.#", layers.GRANITE_DENSE),
    ),
    "deepseek": Architecture(layers.decoder(layers.ROPE, layers.DEEPSEEK_EXPERTS), ["deepseek"]),
    "deepseek2": Architecture(
        _LATENT, ["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "youtu", "sarvam_mla"]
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
        with_norm_offset(layers.decoder(recurrent.QWEN3_NEXT), but="blk.#.ssm_norm"),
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
    "phi3": Architecture(layers.decoder(layers.FUSED_UP, {"attn_qkv": "self_attn.qkv_proj"}), ["phi3"]),
    "chatglm": Architecture(layers.decoder(layers.FUSED_UP), ["glm", "chatglm"], layers.CHATGLM_ORIGINAL),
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
        encoders.BERT,
        ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"],
        encoders.DISTILBERT,
        has_head=False,
        dropped=_BERT_HEADS,
    ),
    "t5": Architecture(
        {"token_embd": "shared", "output": "lm_head", **encoders.T5_ENCODER, **encoders.T5_DECODER},
        ["t5", "mt5", "umt5"],
    ),
    "t5encoder": Architecture(
        {"token_embd": ("shared", "encoder.embed_tokens"), **encoders.T5_ENCODER}, [], has_head=False
    ),
    "afmoe": Architecture(layers.decoder(layers.AFMOE), ["afmoe"]),
    "apertus": Architecture(
        layers.decoder({"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"}), ["apertus"]
    ),
    "arctic": Architecture(layers.decoder(layers.ROPE, layers.MIXTRAL_EXPERTS, layers.ARCTIC), ["arctic"]),
    "bailingmoe": Architecture(
        layers.decoder(
            layers.BAILING,
            layers.BAILING_ROPE,
            outer={**layers.BAILING_OUTER, "output": layers.SCALED._replace(names="lm_head")},
        ),
    ),
    "bailingmoe2": Architecture(layers.decoder(layers.BAILING, outer=layers.BAILING_OUTER), ["sarvam_moe"]),
    "bailingmoe3": Architecture(
        layers.decoder(recurrent.BAILING_HYBRID, outer=layers.BAILING_OUTER), ["bailing_hybrid"]
    ),
    "beam": Architecture(layers.decoder(layers.DEEPSEEK_EXPERTS, layers.FOUR_NORMS, layers.GATED_ATTENTION), ["beam"]),
    "chameleon": Architecture(layers.decoder(layers.ROPE, {"attn_q_norm": (), "attn_k_norm": ()}), ["chameleon"]),
    "cohere2": Architecture(_PLAIN, ["cohere2"], can_untie=False),
    "cohere2moe": Architecture(_MOE, ["cohere2_moe"]),
    "dbrx": Architecture(layers.decoder(layers.DBRX, outer=layers.MPT_OUTER, under="transformer.blocks.#"), ["dbrx"]),
    "deci": Architecture(
        layers.decoder({f"attn_{part}": Rule(f"self_attn.{part}_proj", rows="rope_by_head_size") for part in "qk"}),
        ["deci", "nemotron-nas"],
    ),
    "deepseek2-ocr": Architecture(_MOE, ["deepseek_ocr2_text", "unlimited_ocr_text"]),
    "deepseek32": Architecture(_SPARSE, ["deepseek_v32"]),
    "domynedge": Architecture(layers.decoder(layers.DOMYN_EDGE)),
    "dots1": Architecture(_MOE, ["dots1"]),
    "dots3note": Architecture(
        layers.decoder(
            layers.DEEPSEEK_EXPERTS,
            layers.LATENT_ATTENTION,
            layers.INDEXER,
            layers.GATED_ATTENTION,
            {"attn_k_norm": "self_attn.k_rope_only_layernorm"},
            {
                f"attn_{part}_a_norm": layers.SCALED._replace(names=f"self_attn.{part}_a_layernorm")
                for part in ("q", "kv")
            },
        ),
        ["dots3_note_text"],
    ),
    "dream": Architecture(_PLAIN, ["Dream"]),
    "ernie4_5": Architecture(_PLAIN, ["ernie4_5"]),
    "ernie4_5-moe": Architecture(_MOE, ["ernie4_5_moe"]),
    "exaone": Architecture(layers.gpt(layers.EXAONE), ["exaone"]),
    "exaone4": Architecture(layers.decoder(layers.FOUR_NORMS), ["exaone4"]),
    "exaone-moe": Architecture(_MOE, ["exaone_moe"]),
    "flint": Architecture(_QWEN_MOE, ["flint"]),
    "glm4": Architecture(
        layers.decoder(layers.GLM4),
        ["glm4"],
        variants={
            "rope.dimension_sections": Architecture(
                layers.decoder(layers.GLM4, layers.GLM4V), ["glm4v", "glm4v_text", "glm_ocr", "glm_ocr_text"]
            )
        },
    ),
    "glm4moe": Architecture(
        layers.decoder(layers.DEEPSEEK_EXPERTS, layers.POST_NORM),
        ["glm4_moe", "glm4v_moe", "glm4v_moe_text", "solar_open"],
    ),
    "glm-dsa": Architecture(_SPARSE, ["glm_moe_dsa"]),
    "glm5-next": Architecture(
        layers.decoder(layers.DEEPSEEK_EXPERTS, layers.INDEXER, recurrent.GLM5_NEXT), ["glm5_next", "glm5_next_text"]
    ),
    "granite_swa": Architecture(
        layers.decoder(
            layers.ROPE,
            layers.SINKS,
            layers.experts("block_sparse_moe.", ("router", "router.layer")),
            {"ffn_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"},
        ),
        ["granite_swa", "granitemoe_swa"],
    ),
    "grovemoe": Architecture(
        layers.decoder(
            layers.QWEN_EXPERTS,
            layers.listed_experts("mlp.chunk_experts", "gate_proj", "up_proj", "down_proj", "chexps"),
        )
    ),
    "hunyuan-dense": Architecture(_HUNYUAN, ["hunyuan_v1_dense"]),
    "hunyuan-moe": Architecture(_HUNYUAN, ["hunyuan_v1_moe"]),
    "hunyuan_vl": Architecture(_HUNYUAN, ["hunyuan_vl", "hunyuan_vl_text"]),
    "hy_v3": Architecture(layers.decoder(layers.experts("mlp.", "router.gate", "shared_mlp")), ["hy_v3"]),
    "hy_v4": Architecture(
        layers.decoder(
            layers.DEEPSEEK_EXPERTS, layers.LATENT_ATTENTION, layers.INDEXER, {"attn_gate": "self_attn.linear_gate"}
        ),
        ["hy_v4"],
    ),
    "inkling2": Architecture(_INKLING2, ["inkling2", "inkling2_text"]),
    "inkling2_loop": Architecture(_INKLING2, ["inkling2_loop", "inkling2_loop_text"]),
    "internlm2": Architecture(
        layers.decoder(layers.INTERNLM2, outer={"token_embd": "model.tok_embeddings", "output": "output"}),
        ["internlm2"],
    ),
    "jais": Architecture(
        {
            **layers.gpt({**layers.GPT2, "ffn_gate": "mlp.c_fc2"}),
            "token_embd": layers.SCALED._replace(names="transformer.wte"),
            "output": layers.SCALED._replace(names="lm_head"),
        },
        ["jais"],
        has_conv1d=True,
    ),
    "kolibri1": Architecture(
        layers.decoder(
            layers.DEEPSEEK_EXPERTS, {"post_attention_norm": "post_attn_norm", "post_ffw_norm": "post_ffn_norm"}
        ),
        ["kolibri1"],
    ),
    "laguna": Architecture(layers.decoder(layers.QWEN_EXPERTS, layers.GATED_ATTENTION), ["laguna"]),
    "llada": Architecture(layers.decoder(layers.LLADA, outer=layers.LLADA_OUTER, under="model.transformer.blocks.#")),
    "llada-moe": Architecture(_QWEN_MOE),
    "maincoder": Architecture(_PLAIN, ["maincoder"]),
    "maple": Architecture(
        layers.decoder(layers.QWEN_EXPERTS, outer={"token_embd": ("model.embed_tokens", "model.word_embeddings")})
    ),
    "mellum": Architecture(_QWEN_MOE, ["mellum"]),
    "mimo2": Architecture(
        layers.decoder(layers.DEEPSEEK_EXPERTS, {"attn_qkv": Rule("self_attn.qkv_proj", refusal=_BY_RANK)}),
        ["mimo_v2_flash"],
    ),
    "minicpm3": Architecture(_LATENT, ["minicpm3"]),
    "minimax-m2": Architecture(layers.decoder(layers.MIXTRAL_EXPERTS), ["minimax_m2"]),
    "minimax-m3": Architecture(with_norm_offset(layers.decoder(layers.MINIMAX_M3)), ["minimax_m3_vl_text"]),
    "mistral4": Architecture(_LATENT, ["mistral4"]),
    "mpt": Architecture(layers.decoder(layers.MPT, outer=layers.MPT_OUTER, under="transformer.blocks.#"), ["mpt"]),
    "muse-glimmer": Architecture(
        with_norm_offset(layers.decoder(layers.MUSE), but="output_norm"), ["muse_glimmer_text"]
    ),
    "muse-spark": Architecture(
        with_norm_offset(layers.decoder(layers.MUSE, layers.MUSE_SPARK), but="output_norm"), ["muse_spark_text"]
    ),
    "nanbeige": Architecture(_WITH_ROPE, ["nanbeige"]),
    "nemotron": Architecture(with_norm_offset(_PLAIN), ["nemotron"]),
    "openelm": Architecture(
        layers.decoder(layers.OPENELM, outer=layers.OPENELM_OUTER, under="transformer.layers.#"),
        ["openelm"],
        can_untie=False,
    ),
    "paddleocr": Architecture(_PLAIN, ["paddleocr_vl", "paddleocr_vl_text"]),
    "pangu-embedded": Architecture(_PLAIN, ["PanguEmbedded"]),
    "phimoe": Architecture(layers.decoder(layers.MIXTRAL_EXPERTS), ["phimoe"]),
    "plamo3": Architecture(layers.decoder(layers.PLAMO, outer=_PLAMO_OUTER, under="model.layers.layers.#"), ["plamo3"]),
    "plm": Architecture(_LATENT, ["plm"]),
    "refact": Architecture({**layers.gpt(layers.REFACT), "output_norm": "ln_f"}, ["gpt_refact"]),
    "rnd1": Architecture(_QWEN_MOE, ["rnd1"]),
    "smallthinker": Architecture(layers.decoder(layers.SMALLTHINKER)),
    "spark2_5": Architecture(layers.decoder(layers.GATED_ATTENTION, {"attn_qkv": "self_attn.q_k_v_proj"})),
    "stablelm": Architecture(layers.decoder({"attn_q_norm": (), "attn_k_norm": ()}), ["stablelm", "stablelm_epoch"]),
    "step35": Architecture(with_norm_offset(layers.decoder(layers.STEP35)), ["step3p5"]),
    "xverse": Architecture(
        layers.decoder(layers.ROPE, {"attn_k": Rule("self_attn.k_proj", rows="rope_by_group_size")}), ["xverse"]
    ),
    "zaya1": Architecture(layers.decoder(layers.ZAYA), ["zaya"]),
    # State-space and hybrid models
    "mamba": Architecture(recurrent.backbone(), ["mamba", "falcon_mamba"]),
    "mamba2": Architecture(recurrent.backbone(), ["mamba2"]),
    "jamba": Architecture(layers.decoder(recurrent.JAMBA, outer={"output_norm": "model.final_layernorm"}), ["jamba"]),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "plamo2": Architecture(
        layers.decoder(layers.PLAMO, recurrent.PLAMO2, outer=_PLAMO_OUTER, under="model.layers.layers.#"), ["plamo2"]
    ),
    "lfm2": Architecture(_LFM2, ["lfm2"]),
    "lfm2moe": Architecture(_LFM2, ["lfm2_moe"]),
    "lfm3": Architecture(layers.decoder(recurrent.LFM3, outer=recurrent.LFM2_OUTER), ["lfm3"]),
    "kimi-linear": Architecture(layers.decoder(recurrent.KIMI_LINEAR), ["kimi_linear"]),
    "minimax-01": Architecture(
        layers.decoder(recurrent.MINIMAX), ["minimax", "minimax_text_01", "minimax_m1"], interleaved=("qkv_proj",)
    ),
    "qwen4exp": Architecture(
        with_norm_offset(
            layers.decoder(recurrent.QWEN35, recurrent.QWEN4, outer=recurrent.QWEN4_OUTER), but="blk.#.ssm_norm"
        ),
        ["qwen4_exp", "qwen4_exp_text"],
        has_gated_queries=True,
        interleaved=(),
    ),
    "rwkv7": Architecture(recurrent.RWKV7, ["rwkv7"]),
    # Embedding models
    "eurobert": Architecture(_PLAIN, ["eurobert"], has_head=False),
    "gemma-embedding": Architecture(_GEMMA2, has_head=False, padded_vocabulary=262208),
    "gemma-embedding2": Architecture(encoders.EMBEDDING_GEMMA2, ["embedding_gemma2_text"], has_head=False),
    "jina-bert-v2": Architecture(encoders.JINA_V2, has_head=False, dropped=_BERT_HEADS),
    "jina-bert-v3": Architecture(encoders.JINA_V3, ["jina_embeddings_v3"], has_head=False, dropped=_BERT_HEADS),
    "llama-embed": Architecture(_WITH_ROPE, ["llama_bidirec"], has_head=False),
    "modern-bert": Architecture(encoders.MODERN_BERT, ["modernbert"], has_head=False),
    "neo-bert": Architecture(encoders.NEO_BERT, ["neobert"], has_head=False),
    "nomic-bert": Architecture(encoders.NOMIC, ["nomic_bert"], has_head=False),
    "nomic-bert-moe": Architecture(encoders.NOMIC_MOE, has_head=False),
}

# Architectures whose converter does more to a layer than move its weights, so that no name map can describe them.
RESCALED = {
    "falcon-h1": "multiplies them by numbers that the file does not record",
    "limite": "multiplies them by numbers that the file does not record",
    "bitnet": "rounds them to three values",
    "talkie": "changes the sign of some rows",
    **dict.fromkeys(("rwkv6", "rwkv6qwen2"), "divides those of deeper layers by powers of two"),
}

_CLIP_KIN = ("clip", "siglip", "siglip2", "altclip", "chinese_clip", "clipseg", "metaclip_2", "mlcd", "xclip")
# Models with a quirk, whose conversion to GGUF is not known.
_CHECKPOINTS_ONLY = (
    Architecture(model_types=["openai-gpt", "imagegpt", "decision_transformer", "btlm"], has_conv1d=True),
    Architecture(
        model_types=["codegen", "moss", "mimo_v2"],
        interleaved=("qkv_proj", *_LINEAR_ATTENTION),
    ),
    Architecture(model_types=["aria", "aria_text"], has_transposed_experts=True, flags_experts=True),
    Architecture(model_types=["ergo", "openai_privacy_filter"], flags_experts=True),
    *(
        Architecture(model_types=[f"{name}_{side}_model" for name in _CLIP_KIN], optional_root=f"{side}_model.")
        for side in ("vision", "text")
    ),
    Architecture(model_types=["whisper"], head="proj_out"),
)

# Every entry that a config's `model_type` can name, with its name in `ARCHITECTURES` if it has one.
ENTRIES: list[tuple[str | None, Architecture]] = [
    *((name, entry) for name, row in ARCHITECTURES.items() for entry in (row, *row.variants.values())),
    *((None, entry) for entry in _CHECKPOINTS_ONLY),
]
