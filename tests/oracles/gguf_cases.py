"""A tiny model for each architecture that lorabake knows in a GGUF, and for each kind of mmproj file."""

from typing import NamedTuple

from support import shrunk
from support.stand_ins import below


class Case(NamedTuple):
    architecture: str
    model: str | dict  # a class of transformers, or the shapes of a stand-in
    config: dict = {}  # noqa: RUF012
    saved: dict = {}  # noqa: RUF012  # fields of published configs that transformers does not write
    skip: tuple = ()  # modules that the converter drops or scales, or that cannot be adapted while they are tied
    flags: tuple = ()
    renamed: dict = {}  # noqa: RUF012  # from the names that transformers saves to the published ones
    frozen: str = "^$"  # matrices of a GGUF's layers that no layer of PEFT's reaches, or that llama.cpp never reads
    one_way: str = "^$"  # tensors of the GGUF whose conversion is not undone for a folder

    @property
    def classes(self):
        """The names that the converter may choose its class by."""
        configs = (self.config, self.saved, self.config.get("text_config", {}))
        return [name for config in configs for name in config.get("architectures", ())] or [str(self.model)]

    @property
    def is_stand_in(self):
        """Whether the model is not transformers' own for the converter's class."""
        return not isinstance(self.model, str) or "model_type" in self.saved


def like(architecture, model, converter_class, model_type, config={}, saved={}, **fields):  # noqa: B006
    """A model that has the names and shapes of one of transformers' classes."""
    return Case(
        architecture, model, config, {"architectures": [converter_class], "model_type": model_type, **saved}, **fields
    )


def ones(*names):
    return dict.fromkeys(names, 1)


LAYERS = shrunk.LAYERS
BIASED = {"attention_bias": True}
SQUARE = {"head_dim": 12}
TIED = {"tie_word_embeddings": True}
VOCABULARY = ("embed_tokens", "lm_head")
LATENT = {"num_key_value_heads": 4}
INDEXED = LATENT | {"index_head_dim": 8}
NO_MTP = ("--no-mtp",)
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
MAMBA_LAYERS = {"layer_types": ["mamba", "attention"] * 2}
MAMBA = {**MAMBA_LAYERS, "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_head": 12, "mamba_d_state": 6}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 8}
PER_LAYER = {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 6}
GEMMA4 = PER_LAYER | {"global_head_dim": 24}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 20}
T5 = {"decoder_start_token_id": 0}
T5_VOCABULARY = ("shared", *VOCABULARY)
LLAMA4 = {"interleave_moe_layer_step": 2}
DELTA_ATTENTION = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "full_attn_layers": [4]}
DELTA_LAYERS = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
NEMOTRON_H = {
    "ssm_state_size": 6,
    "n_groups": 2,
    "mamba_head_dim": 16,
    "layers_block_type": ["mamba", "moe", "attention", "mlp"],
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
GLM4V = {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}}
NOMIC = {
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False),
    **{"n_positions": 2048, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
}
NOMIC_BIASES = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")

CASES = {
    "llama": Case("llama", "LlamaForCausalLM", BIASED | {"mlp_bias": True}),
    "llama, fused qkv": Case("llama", "LlamaForCausalLM", BIASED, flags=("--fuse-qkv",)),
    "llama, internlm3": like("llama", "LlamaForCausalLM", "InternLM3ForCausalLM", "internlm3", BIASED),
    "mistral": Case("llama", "MistralForCausalLM"),
    "mixtral": Case("llama", "MixtralForCausalLM"),
    "mistral3": Case("mistral3", "Ministral3ForCausalLM"),
    "arcee": Case("arcee", "ArceeForCausalLM", BIASED),
    "smollm3": Case("smollm3", "SmolLM3ForCausalLM"),
    "olmo": Case("olmo", "OlmoForCausalLM"),
    "olmo2": Case("olmo2", "Olmo2ForCausalLM"),
    "olmo3": Case("olmo2", "Olmo3ForCausalLM"),
    "olmoe": Case("olmoe", "OlmoeForCausalLM"),
    "granite": Case("granite", "GraniteForCausalLM", BIASED),
    "granitemoe": Case("granitemoe", "GraniteMoeSharedForCausalLM", {"shared_intermediate_size": 28}),
    "granitehybrid": Case("granitehybrid", "GraniteMoeHybridForCausalLM", MAMBA, MAMBA_LAYERS),
    "granitehybrid, dense": Case(
        "granitehybrid", "GraniteMoeHybridForCausalLM", MAMBA | {"num_local_experts": 0}, MAMBA_LAYERS
    ),
    "bamba": Case(
        "granitehybrid", "BambaForCausalLM", {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 12}
    ),
    "granite_swa": Case("granite_swa", "GraniteSWAForCausalLM"),
    "granite_swa, experts": Case("granite_swa", "GraniteMoeSWAForCausalLM", {"shared_intermediate_size": 28}),
    "deepseek2": Case("deepseek2", "DeepseekV3ForCausalLM", LATENT),
    "deepseek2, V2": Case("deepseek2", "DeepseekV2ForCausalLM", LATENT),
    "deepseek2, GLM": Case("deepseek2", "Glm4MoeLiteForCausalLM", LATENT),
    "deepseek2, Youtu": Case("deepseek2", "YoutuForCausalLM", LATENT),
    "deepseek32": Case("deepseek32", "DeepseekV32ForCausalLM", INDEXED),
    "qwen2": Case("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Case("qwen3", "Qwen3ForCausalLM"),
    "qwen2moe": Case("qwen2moe", "Qwen2MoeForCausalLM"),
    "qwen3moe": Case("qwen3moe", "Qwen3MoeForCausalLM"),
    "qwen3next": Case("qwen3next", "Qwen3NextForCausalLM", LINEAR, flags=NO_MTP),
    "qwen35": Case("qwen35", "Qwen3_5ForCausalLM", LINEAR, flags=NO_MTP),
    "qwen35, fused qkv": Case("qwen35", "Qwen3_5ForCausalLM", LINEAR, flags=(*NO_MTP, "--fuse-qkv")),
    "qwen35moe": Case("qwen35moe", "Qwen3_5MoeForCausalLM", LINEAR, flags=NO_MTP),
    "qwen35moe, fused experts": Case(
        "qwen35moe", "Qwen3_5MoeForCausalLM", LINEAR, flags=(*NO_MTP, "--fuse-gate-up-exps")
    ),
    "qwen4exp": Case(
        "qwen4exp",
        "Qwen4ExpForCausalLM",
        LINEAR
        | shrunk.QWEN4_INDEXER
        | {"ple_layer_ids": [1], "ngram_vocab_size_base": 8, "split_ngram_parts": 2, "eos_token_id": 2},
        skip=("ngram",),
        flags=NO_MTP,
        one_way="indexer",
    ),
    "gemma": Case("gemma", "GemmaForCausalLM", TIED, skip=VOCABULARY),
    "gemma2": Case("gemma2", "Gemma2ForCausalLM", TIED, skip=VOCABULARY),
    "gemma3": Case("gemma3", "Gemma3ForCausalLM"),
    "gemma3n": Case("gemma3n", "Gemma3nForCausalLM", PER_LAYER | {"activation_sparsity_pattern": [0.0] * LAYERS}),
    "gemma4": Case("gemma4", "Gemma4ForCausalLM", GEMMA4 | GEMMA4_EXPERTS),
    "phi2": Case("phi2", "PhiForCausalLM"),
    "phi3": Case("phi3", "Phi3ForCausalLM"),
    "phimoe": Case(
        "phimoe",
        "PhimoeForCausalLM",
        BIASED,
        {"architectures": ["PhiMoEForCausalLM"], "original_max_position_embeddings": 8},
    ),
    "chatglm": Case("chatglm", "GlmForCausalLM"),
    "glm4": Case("glm4", "Glm4ForCausalLM"),
    "glm4moe": Case("glm4moe", "Glm4MoeForCausalLM", BIASED | {"use_qk_norm": True}),
    "glm4moe, Solar": Case("glm4moe", "SolarOpenForCausalLM"),
    "glm-dsa": Case("glm-dsa", "GlmMoeDsaForCausalLM", INDEXED),
    "glm5-next": Case(
        "glm5-next",
        "Glm5NextForConditionalGeneration",
        {"text_config": LATENT | {"qk_rope_head_dim": 0}},
        {"linear_attn_config": DELTA_ATTENTION, "mla_use_nope": True, "first_k_dense_replace": 1},
        ("visual",),
    ),
    "command-r": Case("command-r", "CohereForCausalLM", TIED | {"use_qk_norm": True}, skip=VOCABULARY),
    "cohere2": Case("cohere2", "Cohere2ForCausalLM", TIED, {"rotary_pct": 1.0}, VOCABULARY),
    "cohere2moe": Case("cohere2moe", "Cohere2MoeForCausalLM", {"num_shared_experts": 1}),
    "jais2": Case("jais2", "Jais2ForCausalLM"),
    "seed_oss": Case("seed_oss", "SeedOssForCausalLM"),
    "starcoder": Case("starcoder", "GPTBigCodeForCausalLM"),
    "starcoder2": Case("starcoder2", "Starcoder2ForCausalLM"),
    "gpt-oss": Case("gpt-oss", "GptOssForCausalLM", {"intermediate_size": 48}, one_way="(gate|up)_exps"),
    "llama4": Case("llama4", "Llama4ForCausalLM", LLAMA4),
    "gpt2": Case("gpt2", "GPT2LMHeadModel", saved={"n_ctx": 24}),
    "gptneox": Case("gptneox", "GPTNeoXForCausalLM", saved={"rotary_pct": 0.25}),
    "bloom": Case("bloom", "BloomForCausalLM"),
    "falcon": Case("falcon", "FalconForCausalLM", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon, one key head": Case("falcon", "FalconForCausalLM", {"num_kv_heads": 1}),
    "afmoe": Case("afmoe", "AfmoeForCausalLM"),
    "apertus": Case("apertus", "ApertusForCausalLM"),
    "bailingmoe3": Case(
        "bailingmoe3",
        "BailingHybridForCausalLM",
        LATENT | DELTA_LAYERS,
        {
            "architectures": ["BailingMoeV3ForCausalLM"],
            "layer_group_size": 4,
            "kda_safe_gate": True,
            "no_kda_lora": True,
            "norm_topk_prob": True,
            "gated_attention_proj_granularity_type": "head_wise",
            "kda_lower_bound": -5.0,
            **ones(
                "moe_shared_expert_intermediate_size",
                "short_conv_kernel_size",
                "num_shared_experts",
                "first_k_dense_replace",
            ),
        },
    ),
    "beam": Case("beam", "BeamForCausalLM"),
    "chameleon": Case(
        "chameleon",
        "ChameleonForConditionalGeneration",
        LATENT | {"vocabulary_map": {}},
        skip=("vqmodel", "q_norm", "k_norm"),
    ),
    "dbrx": Case("dbrx", "DbrxForCausalLM", {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}}, frozen="_exps"),
    "dots1": Case("dots1", "Dots1ForCausalLM"),
    "dots3note": Case(
        "dots3note",
        "Dots3NoteForCausalLM",
        INDEXED | {"per_layer_config": {}, "q_lora_rank": 24, "layer_types": ["full_attention"] * LAYERS},
        {
            "scoring_func": "sigmoid",
            "swa_head_dim": 5,
            "swa_q_lora_rank": 24,
            "swa_qk_rope_head_dim": 4,
            **ones(
                "sliding_window_size",
                *(f"swa_{name}" for name in ("qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "num_attention_heads")),
            ),
        },
        skip=("_a_layernorm",),
    ),
    "ernie4_5": Case("ernie4_5", "Ernie4_5ForCausalLM"),
    "ernie4_5-moe": Case("ernie4_5-moe", "Ernie4_5_MoeForCausalLM"),
    "exaone4": Case("exaone4", "Exaone4ForCausalLM"),
    "exaone-moe": Case("exaone-moe", "ExaoneMoeForCausalLM"),
    "flint": Case("flint", "FlintForCausalLM", saved={"no_rope_layer_indices": [], "router_expert_bias": True}),
    "hunyuan-dense": Case("hunyuan-dense", "HunYuanDenseV1ForCausalLM"),
    "hunyuan-moe": Case(
        "hunyuan-moe",
        "HunYuanMoEV1ForCausalLM",
        saved={name: [2] * LAYERS for name in ("moe_intermediate_size", "moe_topk", "num_shared_expert")},
    ),
    "hy_v3": Case("hy_v3", "HYV3ForCausalLM"),
    "hy_v4": Case(
        "hy_v4",
        "HYV4ForCausalLM",
        INDEXED,
        renamed={
            r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
            r"hc_pre\.hc_head": "hc_head",
            r"(mlp|experts)\.linear_gate": r"\1.gate_proj",
        },
    ),
    "inkling2": Case("inkling2", "Inkling2ForCausalLM", frozen="rel_bias", one_way="_exps"),
    "inkling2_loop": Case(
        "inkling2_loop",
        "Inkling2LoopForCausalLM",
        {"n_layers_per_attn_res_block": 1},
        {"loop_config": {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 1, "is_varloop": False}},
        renamed={".*cross_pass.*": ""},
        skip=("message_input",),
        frozen="rel_bias",
        one_way="_exps",
    ),
    "kolibri1": Case("kolibri1", "Kolibri1ForCausalLM"),
    "laguna": Case("laguna", "LagunaForCausalLM"),
    "mellum": Case("mellum", "MellumForCausalLM"),
    "mimo2": Case(
        "mimo2",
        "MiMoV2FlashForCausalLM",
        {"v_head_dim": 8},
        {
            "hybrid_layer_pattern": [0] * LAYERS,
            "swa_head_dim": 16,
            "swa_v_head_dim": 8,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "topk_method": "noaux_tc",
            "rope_parameters": {"partial_rotary_factor": 0.5},
        },
        flags=NO_MTP,
    ),
    "minicpm3": Case("minicpm3", "MiniCPM3ForCausalLM", LATENT),
    "minimax-m2": Case("minimax-m2", "MiniMaxM2ForCausalLM", saved=ones("rotary_dim")),
    "mistral4": Case(
        "mistral4",
        "Mistral3ForConditionalGeneration",
        {"text_config": LATENT | {"model_type": "mistral4"}},
        skip=("vision", "projector"),
    ),
    "mpt": Case("mpt", "MptForCausalLM", saved={"architectures": ["MPTForCausalLM"]}),
    "nemotron": Case("nemotron", "NemotronForCausalLM", {"num_key_value_heads": 2}),
    "stablelm": Case("stablelm", "StableLmForCausalLM", {"use_qkv_bias": True}),
    "minimax-m3": Case(
        "minimax-m3",
        "MiniMaxM3SparseForConditionalGeneration",
        {"text_config": {"layer_types": ["minimax_m3_sparse"] * LAYERS}},
        {
            "n_shared_experts": 1,
            "moe_layer_freq": [1] * LAYERS,
            "sparse_attention_config": ones(
                "sparse_num_index_heads",
                "sparse_index_dim",
                "sparse_topk_blocks",
                "sparse_block_size",
                "sparse_local_block",
            )
            | {"sparse_attention_freq": [1] * LAYERS},
        },
        ("vision", "projector"),
    ),
    "muse-spark": Case(
        "muse-spark", "MuseSparkForConditionalGeneration", skip=("vision", "audio", "mlp.gate"), frozen="gate_inp"
    ),
    "step35": Case(
        "step35",
        "Step3p7ForConditionalGeneration",
        {
            "text_config": {"sliding_window": 4, "mlp_layer_types": ["dense", "sparse"] * 2},
            "vision_config": {"image_size": 16, "patch_size": 4},
        },
        {"num_attention_groups": 2, "moe_num_experts": 4, "moe_top_k": 2, "share_expert_dim": 8},
        ("vision", "projector"),
        NO_MTP,
    ),
    "zaya1": Case("zaya1", "ZayaForCausalLM", TIED, skip=VOCABULARY, one_way="attn_v"),
    # State-space and hybrid models
    "mamba": Case("mamba", "MambaForCausalLM"),
    "mamba, Falcon": Case("mamba", "FalconMambaForCausalLM"),
    "mamba2": Case("mamba2", "Mamba2ForCausalLM", {"n_groups": 2, "head_dim": 24}),
    "jamba": Case("jamba", "JambaForCausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "nemotron_h": Case(
        "nemotron_h",
        "NemotronHForCausalLM",
        NEMOTRON_H | {"layers_block_type": ["mamba", "attention", "mlp"]},
        {"num_experts_per_tok": ...},
    ),
    "nemotron_h_moe": Case("nemotron_h_moe", "NemotronHForCausalLM", NEMOTRON_H | {"moe_latent_size": 24}),
    "lfm2": Case("lfm2", "Lfm2ForCausalLM", {"full_attn_idxs": [1]}),
    "lfm2moe": Case(
        "lfm2moe", "Lfm2MoeForCausalLM", TIED | {"layer_types": ["conv", "full_attention"] * 2}, skip=VOCABULARY
    ),
    "lfm3": Case("lfm3", "Lfm3ForCausalLM"),
    "kimi-linear": Case(
        "kimi-linear",
        "KimiLinearForCausalLM",
        LATENT | DELTA_LAYERS,
        {"linear_attn_config": DELTA_ATTENTION, **ones("num_shared_experts", "first_k_dense_replace")},
        renamed={r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
    ),
    "minimax-01": Case(
        "minimax-01",
        "MiniMaxForCausalLM",
        saved={
            "architectures": ["MiniMaxText01ForCausalLM"],
            "rotary_dim": 8,
            "attn_type_list": [1, 0] * 2,
            **{
                f"layernorm_{part}_{factor}": 1.0
                for part in ("full_attention", "linear_attention", "mlp")
                for factor in ("alpha", "beta")
            },
        },
        renamed={".*(_decay|slope_rate)": ""},
    ),
    # Encoders
    "bert": Case("bert", "BertModel", skip=("pooler",)),
    "bert, classifier": Case("bert", "BertForSequenceClassification", LABELS, skip=("pooler",)),
    "bert, DistilBERT": Case("bert", "DistilBertForSequenceClassification", LABELS),
    "bert, XLM-RoBERTa": Case("bert", "XLMRobertaForSequenceClassification", LABELS, skip=("position",)),
    "eurobert": Case("eurobert", "EuroBertModel", {"classifier_pooling": "mean"}),
    "gemma-embedding": Case("gemma-embedding", "Gemma3TextModel"),
    "gemma-embedding2": Case("gemma-embedding2", "EmbeddingGemma2Model"),
    "jina-bert-v3": Case(
        "jina-bert-v3",
        "JinaEmbeddingsV3Model",
        saved={
            "architectures": ["XLMRobertaModel"],
            "lora_adaptations": ["retrieval"],
            "task_instructions": {"retrieval": ""},
        },
        skip=("pooler",),
    ),
    "modern-bert": Case("modern-bert", "ModernBertForSequenceClassification", LABELS),
    "nomic-bert": Case(
        "nomic-bert",
        "NomicBertModel",
        saved=NOMIC | dict.fromkeys(NOMIC_BIASES, False) | {"activation_function": "swiglu"},
    ),
    "t5": Case("t5", "T5ForConditionalGeneration", T5, skip=T5_VOCABULARY),
    "t5, gated": Case("t5", "T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}, skip=T5_VOCABULARY),
    "t5encoder": Case("t5encoder", "T5EncoderModel", skip=T5_VOCABULARY),
    # Models with the names and shapes of another
    "deci": like(
        "deci", "LlamaForCausalLM", "DeciLMForCausalLM", "deci", SQUARE, {"num_key_value_heads_per_layer": [2] * LAYERS}
    ),
    "deepseek": like("deepseek", "Glm4MoeForCausalLM", "DeepseekForCausalLM", "deepseek", renamed={".*e_score.*": ""}),
    "deepseek2-ocr": like(
        "deepseek2-ocr",
        "Glm4MoeForCausalLM",
        "DeepseekOCRForCausalLM",
        "deepseek_ocr2_text",
        saved=ones("q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
        renamed={".*e_score.*": ""},
    ),
    "dream": like("dream", "Qwen2ForCausalLM", "DreamModel", "Dream"),
    "llada-moe": like("llada-moe", "OlmoeForCausalLM", "LLaDAMoEModel", "llada"),
    "llama-embed": like("llama-embed", "LlamaModel", "LlamaBidirectionalModel", "llama_bidirec"),
    "maincoder": like("maincoder", "Qwen3ForCausalLM", "MaincoderForCausalLM", "maincoder"),
    "maple": like(
        "maple",
        "Qwen3MoeForCausalLM",
        "MapleForCausalLM",
        "maple",
        saved={
            "num_experts": 4,
            "sliding_window": 4,
            "layer_types": ["full_attention"] * LAYERS,
            "norm_topk_prob": True,
            "nope_on_global_attention": True,
        },
    ),
    "minicpm": like(
        "minicpm",
        "LlamaForCausalLM",
        "MiniCPMForCausalLM",
        "minicpm",
        saved=ones("scale_emb", "scale_depth", "dim_model_base"),
    ),
    "nanbeige": like("nanbeige", "LlamaForCausalLM", "NanbeigeForCausalLM", "nanbeige"),
    "orion": like("orion", "StableLmForCausalLM", "OrionForCausalLM", "orion", saved={"rms_norm_eps": 1e-5}),
    "pangu-embedded": like("pangu-embedded", "LlamaForCausalLM", "PanguEmbeddedForCausalLM", "PanguEmbedded", BIASED),
    "plm": like(
        "plm",
        "YoutuForCausalLM",
        "PLMForCausalLM",
        "plm",
        LATENT | {"q_lora_rank": None},
        skip=("gate_proj",),
        renamed={".*gate_proj.*": ""},
    ),
    "rnd1": like("rnd1", "Qwen3MoeForCausalLM", "RND1", "rnd1"),
    "xverse": like("xverse", "LlamaForCausalLM", "XverseForCausalLM", "xverse", {"num_key_value_heads": 1}),
    "xverse, as published": like("xverse", "LlamaForCausalLM", "XverseForCausalLM", "xverse", LATENT),
    "codeshell": like(
        "codeshell", "GPTBigCodeForCausalLM", "CodeShellForCausalLM", "codeshell", saved=ones("num_query_groups")
    ),
    "jais": like(
        "jais",
        "GPT2LMHeadModel",
        "JAISLMHeadModel",
        "jais",
        saved={
            "activation_function": "swiglu",
            "position_embedding_type": "alibi",
            "embeddings_scale": 3.0,
            "width_scale": 0.5,
            "n_inner": 1,
        },
        skip=("wte", "wpe", "lm_head"),
        renamed={".*wpe.*": ""},
    ),
}

# ---- Stand-ins: 4 heads of 12 rows, 2 of them for keys, and 4 experts

V, D, F, KV, E, EF = 72, 48, 56, 24, 4, 20
QKV = D + 2 * KV
FIELDS = {
    **{"vocab_size": V, "hidden_size": D, "intermediate_size": F, "num_hidden_layers": 2, "head_dim": 12},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5},
    "tie_word_embeddings": False,
}
MOE_FIELDS = {"num_experts": E, "num_experts_per_tok": 2, "moe_intermediate_size": EF}
GPT_FIELDS = {"n_embd": D, "n_head": 4, "n_layer": 2, "n_positions": 64, "layer_norm_epsilon": 1e-5}
LAYER = "model.layers.#"
OUTER = {"model.embed_tokens": (V, D), "model.norm": D, "lm_head": (V, D)}
BAILING_OUTER = {"model.word_embeddings": (V, D), "model.norm": D, "lm_head": (V, D)}
NORMS = below(LAYER, input_layernorm=D, post_attention_layernorm=D)
BERT_EMBEDDINGS = below("embeddings", word_embeddings=(V, D), token_type_embeddings=(2, D))


def attention(parent, output="o_proj"):
    return below(parent, q_proj=(D, D), k_proj=(KV, D), v_proj=(KV, D), **{output: (D, D)})


def mlp(parent, gate="gate_proj", up="up_proj", down="down_proj", size=F):
    return below(parent, **{gate: (size, D), up: (size, D), down: (D, size)})


def stand_in(architecture, converter_class, model_type, *shapes, saved={}, **fields):  # noqa: B006
    config = FIELDS | {"architectures": [converter_class], "model_type": model_type, **saved}
    return Case(architecture, {name: shape for part in shapes for name, shape in part.items()}, config, **fields)


ATTENTION = attention(f"{LAYER}.self_attn")
QK_NORMS = below(f"{LAYER}.self_attn", q_norm=12, k_norm=12)
EXPERTS = {f"{LAYER}.mlp.gate": (E, D), **mlp(f"{LAYER}.mlp.experts.*", size=EF)}
BAILING = {
    **BAILING_OUTER,
    **NORMS,
    **EXPERTS,
    **mlp(f"{LAYER}.mlp.shared_experts", size=EF),
    **below(f"{LAYER}.attention", query_key_value=(QKV, D), dense=(D, D)),
}
BAILING_FIELDS = MOE_FIELDS | {
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
    **ones("num_shared_experts", "routed_scaling_factor"),
}
PLAMO = "model.layers.layers.#"
PLAMO_LAYER = {
    **below(PLAMO, pre_mixer_norm=D, post_mixer_norm=D, pre_mlp_norm=D, post_mlp_norm=D),
    **below(f"{PLAMO}.mlp", gate_up_proj=(2 * F, D), down_proj=(D, F)),
}

CASES |= {
    "arctic": stand_in(
        "arctic",
        "ArcticForCausalLM",
        "arctic",
        OUTER,
        NORMS,
        ATTENTION,
        mlp(f"{LAYER}.residual_mlp", "w1", "w3", "w2"),
        mlp(f"{LAYER}.block_sparse_moe.experts.*", "w1", "w3", "w2", EF),
        below(LAYER, residual_layernorm=D, block_sparse_moe__gate=(E, D)),
        saved={"num_local_experts": E},
    ),
    "bailingmoe": stand_in(
        "bailingmoe",
        "BailingMoeForCausalLM",
        "bailing_moe",
        BAILING,
        saved=BAILING_FIELDS | {"norm_head": True},
        skip=("lm_head",),
    ),
    "bailingmoe2": stand_in(
        "bailingmoe2",
        "BailingMoeV2ForCausalLM",
        "bailing_moe",
        BAILING,
        below(f"{LAYER}.attention", query_layernorm=12, key_layernorm=12),
        saved=BAILING_FIELDS,
    ),
    "domynedge": stand_in(
        "domynedge",
        "DomynEdgeForCausalLM",
        "domynedge",
        {"model.embed_tokens": (V, D), "model.norm": D},
        attention(f"{LAYER}.attention"),
        below(
            LAYER,
            attention__k_norm=12,
            feedforward__up_proj=(F, D),
            feedforward__down_proj=(D, F),
            **{f"{side}_{part}_norm": D for side in ("pre", "post") for part in ("attention", "feedforward")},
        ),
        saved={"position_layers": ["rope", "nope"], "head_sizes": [12] * 2, "sliding_window": 4},
        skip=VOCABULARY,
    ),
    "exaone": stand_in(
        "exaone",
        "ExaoneForCausalLM",
        "exaone",
        {"transformer.wte": (V, D), "transformer.ln_f": D, "lm_head": (V, D)},
        below("transformer.h.#", ln_1=D, ln_2=D),
        attention("transformer.h.#.attn.attention", "out_proj"),
        mlp("transformer.h.#.mlp", "c_fc_0", "c_fc_1", "c_proj"),
        saved={"activation_function": "silu"},
    ),
    "grovemoe": stand_in(
        "grovemoe",
        "GroveMoeForCausalLM",
        "grove_moe",
        OUTER,
        NORMS,
        ATTENTION,
        QK_NORMS,
        EXPERTS,
        *(mlp(f"{LAYER}.mlp.chunk_experts.{index}", size=8) for index in range(E // 2)),
        saved=MOE_FIELDS,
    ),
    "internlm2": stand_in(
        "internlm2",
        "InternLM2ForCausalLM",
        "internlm2",
        {"model.tok_embeddings": (V, D), "model.norm": D, "output": (V, D)},
        below(LAYER, attention_norm=D, ffn_norm=D, attention__wqkv=(QKV, D), attention__wo=(D, D)),
        mlp(f"{LAYER}.feed_forward", "w1", "w3", "w2"),
    ),
    "jina-bert-v2": stand_in(
        "jina-bert-v2",
        "JinaBertModel",
        "jina_bert",
        BERT_EMBEDDINGS,
        {"embeddings.LayerNorm": D},
        below(
            "encoder.layer.#.attention",
            self__query=(D, D, 1),
            self__key=(D, D, 1),
            self__value=(D, D, 1),
            output__dense=(D, D, 1),
            output__LayerNorm=D,
        ),
        below("encoder.layer.#.mlp", gated_layers=(2 * F, D), wo=(D, F, 1), layernorm=D),
    ),
    "llada": stand_in(
        "llada",
        "LLaDAModelLM",
        "llada",
        below("model.transformer", wte=(V, D), ln_f=D, ff_out=(V, D)),
        below("model.transformer.blocks.#", attn_norm=D, ff_norm=D),
        attention("model.transformer.blocks.#", "attn_out"),
        mlp("model.transformer.blocks.#", "ff_proj", "up_proj", "ff_out"),
    ),
    "neo-bert": stand_in(
        "neo-bert",
        "NeoBERT",
        "neobert",
        {"model.encoder": (V, D), "model.layer_norm": D},
        below(
            "model.transformer_encoder.#",
            attention_norm=D,
            ffn_norm=D,
            qkv=(3 * D, D),
            wo=(D, D),
            ffn__w12=(2 * F, D),
            ffn__w3=(D, F),
        ),
    ),
    "nomic-bert-moe": stand_in(
        "nomic-bert-moe",
        "NomicBertModel",
        "nomic_bert",
        BERT_EMBEDDINGS,
        {"emb_ln": D},
        below("encoder.layers.#", norm1=D, norm2=D, attn__Wqkv=(3 * D, D, 1), attn__out_proj=(D, D, 1)),
        below("encoder.layers.0.mlp", fc1=(F, D, 1), fc2=(D, F, 1)),
        below("encoder.layers.1.mlp", router__layer=(E, D), experts__mlp__w1=[E * F, D], experts__mlp__w2=[E * F, D]),
        saved=NOMIC
        | dict.fromkeys(NOMIC_BIASES, True)
        | {
            "activation_function": "gelu",
            "moe_every_n_layers": 2,
            "moe_top_k": 2,
            "num_experts": E,
            "n_inner": F,
            "n_embd": D,
        },
        frozen="_exps",
    ),
    "openelm": stand_in(
        "openelm",
        "OpenELMForCausalLM",
        "openelm",
        {"transformer.token_embeddings": (V, D), "transformer.norm": D},
        below("transformer.layers.#", attn_norm=D, ffn_norm=D, ffn__proj_1=(2 * D, D), ffn__proj_2=(D, D)),
        below("transformer.layers.#.attn", qkv_proj=(QKV, D), out_proj=(D, D), q_norm=12, k_norm=12),
        saved={
            "ffn_multipliers": [1.0] * 2,
            "num_kv_heads": [2] * 2,
            "num_query_heads": [4] * 2,
            "model_dim": D,
            "num_transformer_layers": 2,
            **ones("ffn_dim_divisor", "max_context_length", "rope_freq_constant"),
        },
        skip=("token_embeddings",),
    ),
    "plamo2": stand_in(
        "plamo2",
        "Plamo2ForCausalLM",
        "plamo2",
        OUTER,
        PLAMO_LAYER,
        below(
            "model.layers.layers.0.mixer",
            in_proj=(2 * F, D),
            bcdt_proj=(20, F),
            dt_proj=(4, 8),
            out_proj=(D, F),
            dt_bias=[4],
            A_log=[4],
            D=[4],
        ),
        below("model.layers.layers.1.mixer", qkv_proj=(QKV, D), o_proj=(D, D), q_weight=[4, 12], k_weight=[2, 12]),
        frozen="_norm",
    ),
    "plamo3": stand_in(
        "plamo3",
        "Plamo3ForCausalLM",
        "plamo3",
        OUTER,
        PLAMO_LAYER,
        below(f"{PLAMO}.mixer", qkv_proj=(QKV, D), o_proj=(D, D), q_norm=12, k_norm=12),
    ),
    "qwen": stand_in(
        "qwen",
        "QWenLMHeadModel",
        "qwen",
        {"transformer.wte": (V, D), "transformer.ln_f": D, "lm_head": (V, D)},
        below("transformer.h.#", ln_1=D, ln_2=D, attn__c_attn=(3 * D, D, 1), attn__c_proj=(D, D)),
        mlp("transformer.h.#.mlp", "w2", "w1", "c_proj"),
    ),
    "refact": stand_in(
        "refact",
        "GPTRefactForCausalLM",
        "gpt_refact",
        {"transformer.wte": (V, D), "ln_f": D, "lm_head": (V, D)},
        below("transformer.h.#", ln_1=D, ln_2=D, mlp__gate_up_proj=(512, D), mlp__c_proj=(D, 256)),
        below("transformer.h.#.attn", q=(D, D), kv=(24, D), c_proj=(D, D)),
        saved=GPT_FIELDS,
    ),
    "rwkv7": stand_in(
        "rwkv7",
        "RWKV7ForCausalLM",
        "rwkv7",
        {"model.embeddings": (V, D), "model.norm": D, "lm_head": (V, D), "model.layers.0.pre_norm": D},
        below(LAYER, attn_norm=D, ffn_norm=D, attn__g_norm=D, ffn__key=(F, D), ffn__value=(D, F)),
        {f"{LAYER}.attn.{part}_proj": (D, D) for part in "rkvo"},
        *(
            {f"{parent}_lora.lora.0": (8, D), f"{parent}_lora.lora.2": (D, 8) if parent[-1] == "g" else (D, 8, 1)}
            for parent in (*(f"{LAYER}.attn.{part}" for part in "wag"), "model.layers.1.attn.v")
        ),
        saved={"norm_eps": 1e-5, **{f"{part}_low_rank_dim": 8 for part in ("decay", "a", "v", "gate")}},
        frozen=r"blk\.0\.time_mix_v\d",
    ),
    "smallthinker": stand_in(
        "smallthinker",
        "SmallThinkerForCausalLM",
        "smallthinker",
        OUTER,
        NORMS,
        ATTENTION,
        {f"{LAYER}.block_sparse_moe.primary_router": (E, D)},
        mlp(f"{LAYER}.block_sparse_moe.experts.*", "gate", "up", "down", EF),
        saved={"moe_num_primary_experts": E},
    ),
    "spark2_5": stand_in(
        "spark2_5",
        "Spark2_5ForCausalLM",
        "spark2_5",
        OUTER,
        NORMS,
        mlp(f"{LAYER}.mlp"),
        below(f"{LAYER}.self_attn", q_k_v_proj=(QKV, D), g_proj=(4, D), o_proj=(D, D)),
        saved={
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 4,
            "gate_attn_act_mode": "sigmoid",
            "headwise_attn_output_gate": True,
            "hidden_act": "gelu",
            "rope_parameters": {
                kind: {"partial_rotary_factor": 0.5, "rope_theta": 1e4}
                for kind in ("full_attention", "sliding_attention")
            },
        },
    ),
}

# ---- Models with towers, by the projector type of their mmproj file

IMAGES = {"hidden_size": 24, "intermediate_size": 40, "image_size": 16, "patch_size": 4}
QWEN_TOWER = {"depth": 3, "patch_size": 2}
QWEN25_TOWER = QWEN_TOWER | {"hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 48}
QWEN3_TOWER = QWEN25_TOWER | {"deepstack_visual_indexes": [1, 2], "num_position_embeddings": 16}
SIGLIP = IMAGES | {"vision_use_head": False}
PIXTRAL = IMAGES | {"model_type": "pixtral", "hidden_act": "silu"}
WITH_VISION_MODEL = {"vision_tower": "vision_tower.vision_model"}  # a level that transformers no longer writes
CONVOLUTIONS = ("conv1", "conv2", "embed_positions")


def multimodal(architecture, model, text, vision, fields={}, **case):  # noqa: B006
    config = {"text_config": text, "vision_config": vision, **fields}
    return Case(architecture, f"{model}ForConditionalGeneration", config, **case)


def with_audio(architecture, model, **case):
    return Case(
        architecture,
        f"{model}ForConditionalGeneration",
        {"audio_config": {"max_source_positions": 8, "encoder_layers": 3}},
        **case,
    )


NEMOTRON_VL = Case(
    "nemotron_h_moe",
    "NemotronH_Omni_Reasoning_V3",
    {"text_config": NEMOTRON_H | {"architectures": ["NemotronHForCausalLM"]}, "vision_config": {"patch_size": 4}},
    skip=("vision_model.embeddings", "layer_scale"),
    renamed={".*(patch_generator|layer_scale).*": ""},
)
TOWER_CASES = {
    "gemma3": multimodal("gemma3", "Gemma3", {}, SIGLIP, {"mm_tokens_per_image": 4}),
    "idefics3": multimodal("llama", "Idefics3", {"architectures": ["VLlama3ForCausalLM"]}, IMAGES),
    # The converter copies one row of the embedding into the mmproj file.
    "pixtral": multimodal("mistral3", "Mistral3", {"model_type": "ministral3"}, PIXTRAL, skip=("embed_tokens",)),
    "gemma4v": multimodal(
        "gemma4", "Gemma4", GEMMA4 | TIED, {"model_type": "gemma4_vision", "patch_size": 4}, TIED, skip=VOCABULARY
    ),
    "llama4": multimodal(
        "llama4",
        "Llama4",
        LLAMA4,
        IMAGES | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 20),
    ),
    "qwen2vl_merger": multimodal("qwen2vl", "Qwen2VL", MROPE, QWEN_TOWER | {"embed_dim": 24}),
    "qwen2.5vl_merger": multimodal("qwen2vl", "Qwen2_5_VL", MROPE, QWEN25_TOWER | {"fullatt_block_indexes": [2]}),
    "qwen3vl_merger": multimodal("qwen3vl", "Qwen3VL", MROPE, QWEN3_TOWER),
    "qwen3vl_merger, experts": multimodal("qwen3vlmoe", "Qwen3VLMoe", MROPE, QWEN3_TOWER),
    "cohere2v": multimodal(
        "cohere2",
        "Cohere2Vision",
        TIED | {"rotary_pct": 1.0, "architectures": ["Cohere2ForCausalLM"]},
        SIGLIP,
        TIED,
        skip=VOCABULARY,
        renamed=WITH_VISION_MODEL,
    ),
    "exaone4_5": multimodal("exaone4", "Exaone4_5_", {}, QWEN25_TOWER | {"fullatt_block_indexes": [2]}),
    "glm4v": multimodal("glm4", "Glm4v", GLM4V, IMAGES),
    "glm4v, experts": multimodal("glm4moe", "Glm4vMoe", GLM4V, IMAGES),
    "glm4v, OCR": multimodal("glm4", "GlmOcr", GLM4V | {"head_dim": 16}, IMAGES),
    "glm5v": CASES["glm5-next"]._replace(skip=()),
    "hunyuanvl": multimodal("hunyuan_vl", "HunYuanVL", {}, IMAGES | LATENT, skip=("position_embedding",)),
    "internvl": multimodal(
        "qwen2",
        "InternVL",
        {"architectures": ["Qwen2ForCausalLM"]},
        {"architectures": ["InternVisionModel"], "image_size": [16, 16], "patch_size": [4, 4], "use_qk_norm": True},
        renamed={"^(vision_tower|multi_modal)": r"model.\1"},
    ),
    "internvl, original": stand_in(
        "qwen2",
        "InternVLChatModel",
        "internvl_chat",
        {f"language_model.{name}": shape for name, shape in (OUTER | NORMS | ATTENTION | mlp(f"{LAYER}.mlp")).items()},
        below(
            "vision_model.encoder.layers.#",
            norm1=KV,
            norm2=KV,
            attn__qkv=(3 * KV, KV, 1),
            attn__proj=(KV, KV, 1),
            mlp__fc1=(40, KV, 1),
            mlp__fc2=(KV, 40, 1),
        ),
        {"mlp1.0": 96, "mlp1.1": (D, 96, 1), "mlp1.3": (D, D, 1)},
        saved={
            "llm_config": FIELDS | {"architectures": ["Qwen2ForCausalLM"]},
            "downsample_ratio": 0.5,
            "vision_config": FIELDS
            | IMAGES
            | {
                "num_hidden_layers": 4,
                "architectures": ["InternVisionModel"],
                "layer_norm_eps": 1e-6,
                "hidden_act": "gelu",
            },
        },
    ),
    "janus_pro": multimodal("llama", "Janus", {}, IMAGES | {"depth": 2}, skip=("vqmodel", "generation_")),
    "lfm2": multimodal(
        "lfm2",
        "Lfm2Vl",
        TIED | {"architectures": ["Lfm2ForCausalLM"]},
        SIGLIP | {"patch_size": 16},
        TIED,
        skip=VOCABULARY,
        renamed=WITH_VISION_MODEL,
    ),
    "lightonocr": multimodal(
        "qwen3",
        "LightOnOcr",
        {"architectures": ["Qwen3ForCausalLM"]},
        PIXTRAL,
        saved={"architectures": ["LightOnOCRForConditionalGeneration"]},
    ),
    "minicpmv4_6": multimodal("qwen35", "MiniCPMV4_6", LINEAR, IMAGES, {"insert_layer_id": 1}, flags=NO_MTP),
    "muse-glimmer": multimodal("muse-glimmer", "MuseGlimmer", {}, {}, skip=("patch_embedding",)),
    "paddleocr": multimodal("paddleocr", "PaddleOCRVL", MROPE, IMAGES | {"architectures": ["PaddleOCRVisionModel"]}),
    "minicpm_ocr_1_0": multimodal("qwen35", "MiniCPMOcr", LINEAR, IMAGES, {"insert_layer_id": 1}, flags=NO_MTP),
    "lfm3vl": multimodal(
        "lfm3",
        "Lfm3Vl",
        {},
        IMAGES,
        skip=("patch_embed", "spatial_conv"),
        saved={"projector_layer_norm_eps": 1e-6, "downsample_factor": 2},
    ),
    "nemotron_omni": NEMOTRON_VL,
    "nemotron_v2_vl": NEMOTRON_VL._replace(
        saved=NEMOTRON_VL.saved | {"architectures": ["NemotronH_Nano_VL_V2"], "force_image_size": 16}
    ),
    "qwen2a": with_audio("qwen2", "Qwen2Audio", skip=CONVOLUTIONS),
    "voxtral": with_audio("llama", "Voxtral", skip=CONVOLUTIONS),
}
