"""The rules for each kind of layer, which `architectures` puts together."""

from collections.abc import Sequence

from lorabake._families.language import orders
from lorabake._families.language.orders import SizeError
from lorabake._families.language.rules import Rule, Table, per_layer
from lorabake._families.layout import Target
from lorabake._families.placements import (
    Names,
    as_tuple,
    concatenate,
    inverse,
    side_by_side,
    take_columns,
    transpose,
    unstack,
)


def _kv_b(parts: Sequence[Target]) -> Target:
    """Each head's keys, which GGUF stores transposed, and then its values."""
    keys, values = parts
    if not (keys.stacked and values.stacked and keys.shape[:2] == values.shape[::2]):
        raise SizeError("attn_k_b and attn_v_b do not have the same heads and rank")
    heads = zip(unstack(keys), unstack(values), strict=True)
    return concatenate([part for key, value in heads for part in (transpose(key), value)])


def _depthwise(parts: Sequence[Target]) -> Target:
    return parts[0]._replace(shape=(*parts[0].shape[:1], 1, *parts[0].shape[1:]))


def _flat(parts: Sequence[Target]) -> Target:
    size = parts[0].shape[0] * parts[0].shape[-1] if len(parts[0].shape) == 2 else None
    return parts[0]._replace(shape=(size,)) if size else parts[0]


def _alternating_columns(parts: Sequence[Target]) -> Target:
    both = side_by_side(parts)
    return take_columns(both, inverse(orders.evens_then_odds(both.shape[1])))


def decoder(*layer_tables: Table, outer: Table | None = None) -> Table:
    """The names that most decoders share, amended by each table in turn."""
    layer: Table = {key: rule for table in (LAYER, *layer_tables) for key, rule in table.items()}
    return {**_OUTER, **(outer or {}), **per_layer("blk.#", "model.layers.#", layer)}


def experts(parent: str, router: Names, shared: str | None = None) -> Table:
    """A layer's router and experts, in MLX's names, whose stacks are GGUF's. `experts.py` derives the others."""
    table: dict[Names, Names] = {"ffn_gate_inp": tuple(parent + name for name in as_tuple(router))}
    for part in ("gate", "up", "down"):
        table[f"ffn_{part}_exps"] = f"{parent}switch_mlp.{part}_proj"
        if shared:
            table[f"ffn_{part}_shexp"] = f"{parent}{shared}.{part}_proj"
    return table


def gpt(layer: Table, **outer: str) -> Table:
    """A model in the names of GPT-2. `outer` replaces those of the tensors outside the layers."""
    names = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", **outer}
    rooted: Table = {key: f"transformer.{name}" for key, name in names.items()}
    return {**rooted, "output": "lm_head", **per_layer("blk.#", "transformer.h.#", layer)}


def _t5_stack(side: str, short: str, sublayers: Sequence[tuple[str, str]]) -> Table:
    layer: dict[Names, Names] = {"attn_rel_b": "layer.0.SelfAttention.relative_attention_bias"}
    for index, (gguf, module) in enumerate(sublayers):
        layer[f"{gguf}_norm"] = f"layer.{index}.layer_norm"
        layer |= {f"{gguf}_{part}": f"layer.{index}.{module}.{part}" for part in "qkvo"}
    last = f"layer.{len(sublayers)}"
    dense = f"{last}.DenseReluDense"
    layer |= {"ffn_norm": f"{last}.layer_norm", "ffn_gate": f"{dense}.wi_0", "ffn_down": f"{dense}.wo"}
    layer["ffn_up"] = (f"{dense}.wi", f"{dense}.wi_1")
    return {f"{short}.output_norm": f"{side}.final_layer_norm", **per_layer(f"{short}.blk.#", f"{side}.block.#", layer)}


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
    "attn_q": Rule("self_attn.q_proj", rows=orders.rope_queries),
    "attn_k": Rule("self_attn.k_proj", rows=orders.rope_keys),
}
POST_NORM: Table = {"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
FOUR_NORMS: Table = {**POST_NORM, "post_ffw_norm": "post_feedforward_layernorm"}
_A_LOG = Rule((), refusal="conversion to GGUF stores -exp(A_log). Merge into the model's folder and convert that")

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
QWEN3_NEXT: Table = {
    **POST_NORM,
    **QWEN_EXPERTS,
    ("attn_qkv", "attn_gate"): Rule("linear_attn.in_proj_qkvz", rows=orders.grouped_qkvz, sizes=orders.qkvz_rows),
    "ssm_in": "linear_attn.in_proj_qkvz",  # older files keep it whole
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_out": "linear_attn.out_proj",
    "ssm_norm": "linear_attn.norm",
    "ssm_conv1d.weight": Rule("linear_attn.conv1d.weight", build=_depthwise),
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": _A_LOG._replace(names="linear_attn.A_log"),
}
QWEN35: Table = {
    **POST_NORM,
    **QWEN_EXPERTS,
    "attn_qkv": Rule("linear_attn.in_proj_qkv", rows=orders.tiled_qkv),
    "attn_gate": Rule("linear_attn.in_proj_z", rows=orders.tiled_values),
    "ssm_alpha": Rule("linear_attn.in_proj_a", rows=orders.tiled_values),
    "ssm_beta": Rule("linear_attn.in_proj_b", rows=orders.tiled_values),
    "ssm_out": Rule("linear_attn.out_proj", columns=orders.tiled_values),
    "ssm_norm": "linear_attn.norm",
    "ssm_conv1d.weight": Rule("linear_attn.conv1d.weight", rows=orders.tiled_qkv, build=_depthwise),
    "ssm_dt.bias": Rule("linear_attn.dt_bias", rows=orders.tiled_values),
    "ssm_a": _A_LOG._replace(names="linear_attn.A_log"),
}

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
    "ffn_gate": "feed_forward.gate_proj",
    "ffn_up": "feed_forward.up_proj",
    "ffn_down": ("shared_mlp.output_linear", "feed_forward.down_proj"),
}
MAMBA: Table = {
    "ffn_norm": ("post_attention_layernorm", "pre_ff_layernorm"),
    "ssm_in": "mamba.in_proj",
    "ssm_out": "mamba.out_proj",
    "ssm_conv1d.weight": Rule("mamba.conv1d.weight", build=_depthwise),
    "ssm_conv1d.bias": "mamba.conv1d.bias",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_norm": Rule("mamba.norm", build=_flat),
    "ssm_d": Rule("mamba.D", build=_flat),
    "ssm_a": _A_LOG._replace(names="mamba.A_log"),
}

DEEPSEEK_EXPERTS: Table = {
    **experts("mlp.", "gate", "shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
LATENT_ATTENTION: Table = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    ("attn_k_b", "attn_v_b"): Rule("self_attn.kv_b_proj", build=_kv_b),
}
GPT_OSS: Table = {
    **POST_NORM,
    **experts("mlp.", "router"),
    "attn_sinks.weight": "self_attn.sinks",
    ("ffn_gate_exps.bias", "ffn_up_exps.bias"): Rule("mlp.experts.gate_up_proj_bias", build=_alternating_columns),
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
LLAMA4: Table = {
    **experts("feed_forward.", "router", "shared_expert"),
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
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
BLOOM: Table = {**_DENSE_4H, "attn_qkv": Rule("self_attention.query_key_value", rows=orders.neox_qkv)}
FALCON: Table = {
    **_DENSE_4H,
    "attn_norm": ("input_layernorm", "ln_mlp"),
    "attn_norm_2": "ln_attn",
    "attn_qkv": Rule("self_attention.query_key_value", rows=orders.falcon_qkv),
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
            "attn_qkv": Rule("attention.query_key_value", rows=orders.neox_qkv),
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

BERT: Table = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "classifier.dense",
    "cls.output": ("classifier", "classifier.out_proj"),
    **per_layer(
        "blk.#",
        "encoder.layer.#",
        {
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
    ),
}
T5_ENCODER = _t5_stack("encoder", "enc", [("attn", "SelfAttention")])
T5_DECODER = _t5_stack("decoder", "dec", [("attn", "SelfAttention"), ("cross_attn", "EncDecAttention")])

VOXCPM_LM: Table = {
    "token_embd": "base_lm.embed_tokens",
    "output_norm": "base_lm.norm",
    **per_layer("blk.#", "base_lm.layers.#", {**LAYER, **ROPE}),
}
