"""The rules for the layers of decoders, which `architectures` puts together. Names are those on disk."""

from lorabake_tables.language.schema import Rule, Table, per_layer
from lorabake_tables.names import Names, as_tuple


def decoder(*layer_tables: Table, outer: Table | None = None, under: str = "model.layers.#") -> Table:
    """The names that most decoders share, amended by each table in turn."""
    layer: Table = {key: rule for table in (LAYER, *layer_tables) for key, rule in table.items()}
    return {**_OUTER, **(outer or {}), **per_layer("blk.#", under, layer)}


def experts(parent: str, router: Names, shared: str | None = None) -> Table:
    """A layer's router and experts, in MLX's names, whose stacks are GGUF's. The core derives the others."""
    table: dict[Names, Names] = {"ffn_gate_inp": tuple(parent + name for name in as_tuple(router))}
    for part in ("gate", "up", "down"):
        table[f"ffn_{part}_exps"] = f"{parent}switch_mlp.{part}_proj"
        if shared:
            table[f"ffn_{part}_shexp"] = f"{parent}{shared}.{part}_proj"
    return table


def feed_forward(parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Table:
    return {"ffn_gate": parent + gate, "ffn_up": parent + up, "ffn_down": parent + down}


def listed_experts(parent: str, gate: str, up: str, down: str, stacks: str = "exps") -> Table:
    """Experts that are a list of modules, in names that the core does not derive."""
    parts = {"gate": gate, "up": up, "down": down}
    return {f"ffn_{part}_{stacks}": f"{parent}.*.{name}" for part, name in parts.items()}


def latent_attention(parent: str) -> Table:
    return {
        "attn_q_a": f"{parent}.q_a_proj",
        "attn_q_a_norm": f"{parent}.q_a_layernorm",
        "attn_q_b": f"{parent}.q_b_proj",
        "attn_kv_a_mqa": f"{parent}.kv_a_proj_with_mqa",
        "attn_kv_a_norm": f"{parent}.kv_a_layernorm",
        "attn_kv_b": f"{parent}.kv_b_proj",
        ("attn_k_b", "attn_v_b"): Rule(f"{parent}.kv_b_proj", build="kv_b"),
    }


def gpt(layer: Table, **outer: str) -> Table:
    """A model in the names of GPT-2. `outer` replaces those of the tensors outside the layers."""
    names = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", **outer}
    rooted: Table = {key: f"transformer.{name}" for key, name in names.items()}
    return {**rooted, "output": "lm_head", **per_layer("blk.#", "transformer.h.#", layer)}


_OUTER: Table = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER: Table = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
ROPE: Table = {
    "attn_q": Rule("self_attn.q_proj", rows="rope_queries"),
    "attn_k": Rule("self_attn.k_proj", rows="rope_keys"),
}
POST_NORM: Table = {"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
FOUR_NORMS: Table = {**POST_NORM, "post_ffw_norm": "post_feedforward_layernorm"}
FUSED_UP: Table = {"ffn_gate": (), "ffn_up": "mlp.gate_up_proj"}
GATED_ATTENTION: Table = {"attn_gate": ("self_attn.g_proj", "self_attn.gate_proj")}
SINKS: Table = {"attn_sinks.weight": "self_attn.sinks"}
QK_LAYERNORMS: Table = {"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"}
MIXTRAL_EXPERTS = experts("block_sparse_moe.", "gate", "shared_experts")
# The tensors that the converter multiplies by a number which the file does not record.
SCALED = Rule((), refusal="conversion to GGUF scales it. Merge into the model's folder and convert that")

# Meta's and Mistral's own checkpoints are in GGUF's row order already.
LLAMA_ORIGINAL: Table = {
    "token_embd": "tok_embeddings",
    **per_layer(
        "blk.#",
        "layers.#",
        {
            "attn_norm": "attention_norm",
            "attn_q": "attention.wq",
            "attn_k": "attention.wk",
            "attn_v": "attention.wv",
            "attn_output": "attention.wo",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
        },
    ),
}

QWEN_EXPERTS: Table = {**experts("mlp.", "gate", "shared_expert"), "ffn_gate_inp_shexp": "mlp.shared_expert_gate"}

PER_LAYER_INPUTS: Table = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
PER_LAYER_GATE: Table = {
    **FOUR_NORMS,
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
GEMMA3N: Table = {
    "altup_correct_coef": "altup.correction_coefs",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
GEMMA3N_OUTER: Table = {
    **PER_LAYER_INPUTS,
    "altup_proj": "model.altup_projections.*",
    "altup_unembd_proj": "model.altup_unembed_projections.*",
}
GEMMA4: Table = {
    **experts("", "router.proj"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}

GRANITE_EXPERTS: Table = {
    **experts("block_sparse_moe.", ("router", "router.layer")),
    ("ffn_gate_shexp", "ffn_up_shexp"): "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
}
# Without experts, the shared layer is the dense one.
GRANITE_DENSE: Table = {
    ("ffn_gate", "ffn_up"): "shared_mlp.input_linear",
    **feed_forward("feed_forward."),
    "ffn_down": ("shared_mlp.output_linear", "feed_forward.down_proj"),
}

DEEPSEEK_EXPERTS: Table = {
    **experts("mlp.", "gate", "shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
LATENT_ATTENTION = latent_attention("self_attn")
INDEXER: Table = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
GPT_OSS: Table = {
    **POST_NORM,
    **experts("mlp.", "router"),
    **SINKS,
    ("ffn_gate_exps.bias", "ffn_up_exps.bias"): Rule("mlp.experts.gate_up_proj_bias", build="alternating_columns"),
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
LLAMA4: Table = {
    **experts("feed_forward.", "router", "shared_expert"),
    **feed_forward("feed_forward."),
}

GPT2: Table = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_DENSE_4H: Table = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attention.dense",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}
BLOOM: Table = {**_DENSE_4H, "attn_qkv": Rule("self_attention.query_key_value", rows="neox_qkv")}
FALCON: Table = {
    **_DENSE_4H,
    "attn_norm": ("input_layernorm", "ln_mlp"),
    "attn_norm_2": "ln_attn",
    "attn_qkv": Rule("self_attention.query_key_value", rows="falcon_qkv"),
}
NEOX: Table = {
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "output": ("embed_out", "lm_head"),
    **per_layer(
        "blk.#",
        "gpt_neox.layers.#",
        {
            **_DENSE_4H,
            "attn_qkv": Rule("attention.query_key_value", rows="neox_qkv"),
            "attn_output": "attention.dense",
        },
    ),
}
CHATGLM_ORIGINAL: Table = {
    "token_embd": "transformer.embedding.word_embeddings",
    "output_norm": "transformer.encoder.final_layernorm",
    "output": "transformer.output_layer",
    **per_layer("blk.#", "transformer.encoder.layers.#", {**_DENSE_4H, "attn_qkv": "self_attention.query_key_value"}),
}
PHI2: Table = {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}

VOXCPM_LM: Table = {
    "token_embd": "base_lm.embed_tokens",
    "output_norm": "base_lm.norm",
    **per_layer("blk.#", "base_lm.layers.#", {**LAYER, **ROPE}),
}

AFMOE: Table = {
    **experts("mlp.", "router.gate", "shared_experts"),
    **GATED_ATTENTION,
    **POST_NORM,
    "ffn_norm": "pre_mlp_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}
ARCTIC: Table = {
    **feed_forward("residual_mlp.", "w1", "w3", "w2"),
    "ffn_norm": "residual_layernorm",
    "ffn_norm_exps": "post_attention_layernorm",
}
BAILING_OUTER: Table = {"token_embd": "model.word_embeddings"}
BAILING: Table = {
    **experts("mlp.", "gate", "shared_experts"),
    "attn_qkv": "attention.query_key_value",
    "attn_output": "attention.dense",
    "attn_q_norm": "attention.query_layernorm",
    "attn_k_norm": "attention.key_layernorm",
}
BAILING_ROPE: Table = {
    **dict.fromkeys(("attn_qkv", "attn_q", "attn_k", "attn_v"), ()),
    ("attn_q", "attn_k", "attn_v"): Rule("attention.query_key_value", rows="rope_qkv", sizes="qkv_rows"),
}
DOMYN_EDGE: Table = {
    **feed_forward("feedforward."),
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    "attn_output": "attention.o_proj",
    "attn_k_norm": "attention.k_norm",
    "attn_norm": "pre_attention_norm",
    "post_attention_norm": "post_attention_norm",
    "ffn_norm": "pre_feedforward_norm",
    "post_ffw_norm": "post_feedforward_norm",
}
EXAONE: Table = {
    **GPT2,
    **feed_forward("mlp.", "c_fc_0", "c_fc_1", "c_proj"),
    **{f"attn_{part}": f"attn.attention.{part}_proj" for part in "qkv"},
    "attn_qkv": (),
    "attn_output": "attn.attention.out_proj",
}
GLM4: Table = {**FUSED_UP, "post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}
GLM4V: Table = {f"attn_{part}": Rule(f"self_attn.{part}_proj", rows="rotated_pairs_apart") for part in "qk"}
HUNYUAN: Table = {
    **experts("mlp.", "gate.wg", "shared_mlp"),
    "attn_q_norm": "self_attn.query_layernorm",
    "attn_k_norm": "self_attn.key_layernorm",
}
INKLING2_OUTER: Table = {
    "token_embd": "model.llm.embed",
    "token_embd_norm": "model.llm.embed_norm",
    "output_norm": "model.llm.norm",
    "output": "model.llm.unembed",
}
INKLING2: Table = {
    **experts("mlp.", "gate", "shared_experts"),
    **{"attn_q": "attn.wq_du", "attn_k": "attn.wk_dv", "attn_v": "attn.wv_dv", "attn_rel": "attn.wr_du"},
    **{"attn_output": "attn.wo_ud", "attn_gate": "attn.gate_attn", "attn_sink_proj": "attn.attn_sink_proj"},
    **{"attn_norm": "attn_norm", "ffn_norm": "mlp_norm"},
    **{f"attn_{part}_inp_norm": f"attn.{part}_input_norm" for part in "qkv"},
    **{f"attn_{part}_conv_proj.weight": f"attn.{part}_sconv.weight_proj" for part in "kv"},
    **{
        f"loop_{stored}_ctrl_{part}.weight": f"controllers.{trained}.{part}_weight"
        for stored, trained in (("q", "attn"), ("k", "k"), ("v", "v"), ("ffn", "mlp"))
        for part in ("down", "gain", "forget")
    },
}
INTERNLM2: Table = {
    **feed_forward("feed_forward.", "w1", "w3", "w2"),
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), ()),
    ("attn_q", "attn_k", "attn_v"): Rule("attention.wqkv", rows="grouped_rope_qkv", sizes="qkv_rows"),
    "attn_norm": "attention_norm",
    "attn_output": "attention.wo",
    "ffn_norm": "ffn_norm",
}
LLADA_OUTER: Table = {
    "token_embd": "model.transformer.wte",
    "output_norm": "model.transformer.ln_f",
    "output": "model.transformer.ff_out",
}
LLADA: Table = {
    **feed_forward("", "ff_proj", "up_proj", "ff_out"),
    "attn_norm": "attn_norm",
    "attn_q": Rule("q_proj", rows="rope_queries"),
    "attn_k": Rule("k_proj", rows="rope_keys"),
    "attn_v": "v_proj",
    "attn_output": "attn_out",
    "ffn_norm": "ff_norm",
}
MINIMAX_M3: Table = {
    **MIXTRAL_EXPERTS,
    **{f"indexer.{name}": f"self_attn.index_{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")},
}
MPT_OUTER: Table = {"token_embd": "transformer.wte", "output_norm": "transformer.norm_f"}
MPT: Table = {
    **feed_forward("ffn."),
    **{"attn_norm": "norm_1", "attn_qkv": "attn.Wqkv", "attn_output": "attn.out_proj", "ffn_norm": "norm_2"},
}
DBRX: Table = {
    "attn_norm": "norm_attn_norm.norm_1",
    "attn_qkv": "norm_attn_norm.attn.Wqkv",
    "attn_output": "norm_attn_norm.attn.out_proj",
    "attn_output_norm": "norm_attn_norm.norm_2",
    "ffn_gate_inp": "ffn.router.layer",
}
# The converter makes up the norms of queries and keys.
MUSE: Table = {**ROPE, **FOUR_NORMS, **GATED_ATTENTION, "attn_q_norm": (), "attn_k_norm": ()}
MUSE_SPARK: Table = {
    **experts("mlp.", ()),
    "ffn_gate_inp": SCALED._replace(names="mlp.gate"),
    "ffn_latent_down": "mlp.pre_expert_proj",
    "ffn_latent_up": "mlp.post_expert_proj",
    "ffn_pre_exp_norm": "mlp.pre_expert_norm",
    "ffn_post_exp_norm": "mlp.experts.post_expert_norm",
}
OPENELM_OUTER: Table = {"token_embd": "transformer.token_embeddings", "output_norm": "transformer.norm"}
OPENELM: Table = {
    **{"attn_norm": "attn_norm", "attn_qkv": "attn.qkv_proj", "attn_output": "attn.out_proj"},
    **{"attn_q_norm": "attn.q_norm", "attn_k_norm": "attn.k_norm", "ffn_norm": "ffn_norm"},
    ("ffn_gate", "ffn_up"): "ffn.proj_1",
    "ffn_down": "ffn.proj_2",
}
PLAMO: Table = {
    **FUSED_UP,
    "attn_qkv": "mixer.qkv_proj",
    "attn_output": "mixer.o_proj",
    "attn_norm": Rule("pre_mixer_norm", added=1.0),
    "attn_q_norm": Rule("mixer.q_norm", added=1.0),
    "attn_k_norm": Rule("mixer.k_norm", added=1.0),
    "ffn_norm": Rule("pre_mlp_norm", added=1.0),
    "post_attention_norm": Rule("post_mixer_norm.weight", added=1 / 5),  # stored without a suffix
    "post_ffw_norm": Rule("post_mlp_norm.weight", added=1 / 5**1.5),
}
REFACT: Table = {
    **GPT2,
    "attn_qkv": (),
    "attn_q": "attn.q",
    ("attn_k", "attn_v"): "attn.kv",
    ("ffn_gate", "ffn_up"): "mlp.gate_up_proj",
    "ffn_up": (),
}
SMALLTHINKER: Table = {
    **listed_experts("block_sparse_moe.experts", "gate", "up", "down"),
    "ffn_gate_inp": "block_sparse_moe.primary_router",
}
STEP35: Table = {
    **experts("mlp.", "gate"),
    **{f"ffn_{part}_shexp": f"share_expert.{part}_proj" for part in ("gate", "up", "down")},
    **GATED_ATTENTION,
    "ffn_gate_inp": "moe.gate",
}
ZAYA: Table = {
    **experts("mlp.", "gate.down_proj"),
    **{f"attn_{part}": f"self_attn.qkv_proj.{part}_proj" for part in "qk"},
    "attn_v": "self_attn.qkv_proj.v_proj",  # `renamings` cuts it into its two layers
    "cca_temp.weight": "self_attn.qk_norm.temp",
    "ffn_router_norm": "mlp.gate.router_mlp.norm",
    "ffn_router_fc1": "mlp.gate.router_mlp.fc1",
    "ffn_router_fc2": "mlp.gate.router_mlp.fc2",
    "ffn_router_out": "mlp.gate.router_mlp.out_proj",
}
