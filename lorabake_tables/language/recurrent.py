"""The rules for layers with a state: Mamba, linear attention, short convolutions and RWKV."""

from lorabake_tables.language.layers import (
    LATENT_ATTENTION,
    MIXTRAL_EXPERTS,
    POST_NORM,
    QK_LAYERNORMS,
    QWEN_EXPERTS,
    experts,
    feed_forward,
    latent_attention,
)
from lorabake_tables.language.schema import Rule, Table, per_layer, under

_A_LOG = Rule((), refusal="conversion to GGUF stores -exp(A_log). Merge into the model's folder and convert that")


def mamba(mixer: str) -> Table:
    """Both generations. The first has `x_proj` and `dt_proj`, and the second `dt_bias` and a norm."""
    return {
        **{f"ssm_{name}": f"{mixer}.{name}_proj" for name in ("in", "x", "out")},
        "ssm_conv1d.weight": Rule(f"{mixer}.conv1d.weight", build="depthwise"),
        "ssm_conv1d.bias": f"{mixer}.conv1d.bias",
        "ssm_dt.weight": f"{mixer}.dt_proj.weight",
        "ssm_dt.bias": under(mixer, ("dt_bias", "dt_proj.bias")),
        "ssm_norm": Rule(f"{mixer}.norm", build="flat"),
        "ssm_d": Rule(f"{mixer}.D", build="flat"),
        "ssm_a": _A_LOG._replace(names=f"{mixer}.A_log"),
    }


def backbone(*layer_tables: Table) -> Table:
    """A model in Mamba's names, each of whose layers is a norm and one mixer."""
    layer: Table = {key: rule for table in (mamba("mixer"), *layer_tables) for key, rule in table.items()}
    return {
        "token_embd": ("backbone.embeddings", "backbone.embedding"),
        "output_norm": "backbone.norm_f",
        "output": "lm_head",
        **per_layer("blk.#", "backbone.layers.#", {"attn_norm": "norm", **layer}),
    }


def _delta_attention(parent: str) -> Table:
    """Kimi's delta attention, whose q, k, v and output are named as any attention's."""
    return {
        **{f"ssm_{name}": f"{parent}.{name}_proj" for name in ("f_a", "f_b", "g_a", "g_b", "g")},
        "ssm_beta": f"{parent}.b_proj",
        "ssm_norm": f"{parent}.o_norm",
        "ssm_dt.bias": f"{parent}.dt_bias",
    }


GRANITE: Table = {**mamba("mamba"), "ffn_norm": ("post_attention_layernorm", "pre_ff_layernorm")}
JAMBA: Table = {
    **mamba("mamba"),
    **feed_forward("feed_forward."),
    **experts("feed_forward.", "router"),
    **{f"ssm_{name}_norm": f"mamba.{name}_layernorm" for name in ("b", "c", "dt")},
    "ffn_norm": "pre_ff_layernorm",
}
NEMOTRON_H: Table = {
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    **feed_forward("mixer."),
    **experts("mixer.", "gate", "shared_experts"),
    "attn_output": "mixer.o_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
NEMOTRON_H_ROPE: Table = {
    "attn_q": Rule("mixer.q_proj", rows="rope_queries"),
    "attn_k": Rule("mixer.k_proj", rows="rope_keys"),
}
PLAMO2: Table = {**mamba("mixer"), "ssm_x": "mixer.bcdt_proj", "attn_q_norm": (), "attn_k_norm": ()}

QWEN3_NEXT: Table = {
    **POST_NORM,
    **QWEN_EXPERTS,
    ("attn_qkv", "attn_gate"): Rule("linear_attn.in_proj_qkvz", rows="grouped_qkvz", sizes="qkvz_rows"),
    "ssm_in": "linear_attn.in_proj_qkvz",  # older files keep it whole
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_out": "linear_attn.out_proj",
    "ssm_norm": "linear_attn.norm",
    "ssm_conv1d.weight": Rule("linear_attn.conv1d.weight", build="depthwise"),
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": _A_LOG._replace(names="linear_attn.A_log"),
}
QWEN35: Table = {
    **POST_NORM,
    **QWEN_EXPERTS,
    "attn_qkv": Rule("linear_attn.in_proj_qkv", rows="tiled_qkv"),
    "attn_gate": Rule("linear_attn.in_proj_z", rows="tiled_values"),
    "ssm_alpha": Rule("linear_attn.in_proj_a", rows="tiled_values"),
    "ssm_beta": Rule("linear_attn.in_proj_b", rows="tiled_values"),
    "ssm_out": Rule("linear_attn.out_proj", columns="tiled_values"),
    "ssm_norm": "linear_attn.norm",
    "ssm_conv1d.weight": Rule("linear_attn.conv1d.weight", rows="tiled_qkv", build="depthwise"),
    "ssm_dt.bias": Rule("linear_attn.dt_bias", rows="tiled_values"),
    "ssm_a": _A_LOG._replace(names="linear_attn.A_log"),
}
QWEN4_OUTER: Table = {
    **{f"output_hc_{part}": f"model.hyper_connection_mixer.input_mix_weight_{part}" for part in ("down", "up")},
    "output_hc_norm": "model.hyper_connection_mixer.hc_norm",
}
QWEN4: Table = {
    **{
        f"hc_{stored}_{part}": f"{trained}_hyper_connection.{name}"
        for stored, trained in (("attn", "attn"), ("ffn", "mlp"))
        for part, name in {
            "norm": "hc_norm",
            "down": "input_mix_weight_down",
            "up": "input_mix_weight_up",
            "inject": "block_inject_weight",
        }.items()
    },
    ("indexer.q_proj", "indexer.k_proj"): Rule("self_attn.indexer.index_qk_proj", build="concatenate"),
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ple_norm_{name}": f"ple.norm_{name}" for name in ("key", "query", "conv")},
}

KIMI_LINEAR: Table = {**_delta_attention("self_attn"), **LATENT_ATTENTION, **MIXTRAL_EXPERTS}
GLM5_NEXT: Table = {**_delta_attention("self_attn"), **LATENT_ATTENTION}
BAILING_HYBRID: Table = {
    **_delta_attention("attention"),
    **latent_attention("attention"),
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    **experts("mlp.", "gate", "shared_experts"),
    "attn_output": ("attention.o_proj", "attention.dense"),
    **dict.fromkeys(("attn_gate", "ssm_g_a"), "attention.g_proj"),
    "ssm_f_a": "attention.f_proj",
}
MINIMAX: Table = {
    **MIXTRAL_EXPERTS,
    "attn_qkv": "self_attn.qkv_proj",
    "attn_gate": "self_attn.output_gate",
    "attn_norm_2": "self_attn.norm",
    "attn_output": ("self_attn.o_proj", "self_attn.out_proj"),
}

LFM2_OUTER: Table = dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")
LFM2: Table = {
    **QK_LAYERNORMS,
    **feed_forward("feed_forward.", "w1", "w3", "w2"),
    **{
        f"ffn_{part}_exps": (f"feed_forward.switch_mlp.{part}_proj", f"feed_forward.experts.*.{listed}")
        for part, listed in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
    },
    "ffn_gate_inp": "feed_forward.gate",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "shortconv.conv.weight": Rule("conv.conv.weight", build="depthwise"),
}
LFM3: Table = {
    **LFM2,
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}

# In the names of flash-linear-attention, which alone has the low-rank parts as layers.
RWKV7: Table = {
    **{"token_embd": "model.embeddings", "output_norm": "model.norm", "output": "lm_head"},
    "token_embd_norm": "model.layers.0.pre_norm",
    **per_layer(
        "blk.#",
        "model.layers.#",
        {
            **{"attn_norm": "attn_norm", "attn_norm_2": "ffn_norm", "time_mix_ln": "attn.g_norm"},
            **{f"time_mix_{name}": f"attn.{name[0]}_proj" for name in ("receptance", "key", "value", "output")},
            **{f"time_mix_{part}1": f"attn.{part}_lora.lora.0" for part in "wavg"},
            **{f"time_mix_{part}2": f"attn.{part}_lora.lora.2" for part in "wavg"},
            **{f"time_mix_{part}0.weight": f"attn.{part}_lora.lora.2.bias" for part in "wav"},
            **{f"channel_mix_{name}": f"ffn.{name}" for name in ("key", "value")},
        },
    ),
}
