"""What transformers makes of a checkpoint's tensors when it loads them, by `model_type` or by class.

A PEFT adapter has the names in memory. Each table leads from those on disk to them, one entry after the other.
Not listed, since every model gets them: the roots such as `model.`, the forms of experts and the parts of
`packings.PACKINGS`. So an entry may stop at `qkv_proj` or `gate_up_proj`, which are then cut like any other.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lorabake_tables.language.schema import Order, PartRows
from lorabake_tables.names import Names, as_tuple


class Loaded(NamedTuple):
    """What a tensor becomes. Several names are parts of its rows."""

    names: Names
    stacked: bool = False  # it is a stack of experts, though its name on disk does not say so
    transposed: bool = False
    rows: Order | None = None  # row `i` in memory is row `order[i]` on disk; in a stack, of each expert
    sizes: PartRows | None = None  # the parts' rows, where they are not equal


# A key is a run of whole levels of a name, in which `#` is any number, and `^` the name's start. Several keys are
# tensors that are joined by rows. Names alone are an entry that only renames.
Renaming = Mapping[Names, Loaded | Names]


def _below(old: str, new: str, names: Renaming) -> Renaming:
    """Renames a parent together with these of its children."""
    return {f"{old}.{child}": f"{new}.{renamed}" for child, renamed in names.items()}


def _in(parent: str, names: Renaming) -> Renaming:
    return _below(parent, parent, names)


def _projections(*names: str) -> Renaming:
    return dict(zip(names, ("q_proj", "k_proj", "v_proj", "o_proj"), strict=False))


def _feed_forward(gate: str, up: str, down: str) -> Renaming:
    return {gate: "gate_proj", up: "up_proj", down: "down_proj"}


def _thirds(parent: str, suffix: str = "") -> tuple[str, ...]:
    return tuple(f"{parent}.{part}_proj{suffix}" for part in "qkv")


def _multihead(old: str, new: str, rows: Order | None = None) -> Renaming:
    """The bare parameters of `nn.MultiheadAttention`, as three layers."""
    return {f"{old}.in_proj_{kind}": Loaded(_thirds(new, f".{kind}"), rows=rows) for kind in ("weight", "bias")}


# ---- Language models

_ROUTER_BIAS = "mlp.gate.e_score_correction_bias"
_JOINED_CONVOLUTION: Renaming = {("q_conv1d", "k_conv1d", "v_conv1d"): "conv1d"}
_DELTA_ATTENTION: Renaming = {
    **_JOINED_CONVOLUTION,
    **_in(
        "self_attn",
        {name: f"forget_gate.{name}" for name in ("f_proj", "f_a_proj", "f_b_proj", "dt_bias", "A_log")},
    ),
}
_HYPER_CONNECTIONS: Renaming = {
    f"hc_{side}_{name}": f"{side}_hc.{name}" for side in ("attn", "ffn") for name in ("fn", "base", "scale")
}
_BAILING: Renaming = {
    "word_embeddings": "embed_tokens",
    "attention": "self_attn",
    **_in("self_attn", {"dense": "o_proj", "query_key_value": "qkv_proj"}),
    **_in("self_attn", {"query_layernorm": "q_norm", "key_layernorm": "k_norm"}),
    "mlp.gate.expert_bias": _ROUTER_BIAS,
}
_MISTRAL_NAMES: Renaming = {
    "^tok_embeddings": "embed_tokens",
    "^output": "lm_head",
    **_in("^layers.#", {"attention": "self_attn", "attention_norm": "input_layernorm"}),
}
_DIFFUSERS_ATTENTION = _in(
    "self_attn", {**_projections("to_q", "to_k", "to_v", "to_out"), "norm_q": "q_norm", "norm_k": "k_norm"}
)
_POST_NORM_ENCODER: Renaming = {
    "emb_ln": "embeddings.LayerNorm",
    "encoder.layers": "layers",
    "norm1": "post_attention_layernorm",
    "norm2": "post_mlp_layernorm",
    **{f"{old}.Wqkv": _thirds("self_attn") for old in ("attn", "mixer")},
    **{f"{old}.out_proj": "self_attn.o_proj" for old in ("attn", "mixer")},
}
_HY_V4: Renaming = {
    "hc_pre": "",
    **{
        f"hc_{old}_layer.hc_{name}": f"{new}_hc.{name}"
        for old, new in (("attn", "attn"), ("mlp", "ffn"))
        for name in ("fn", "base", "scale")
    },
    **{f"hc_head.hc_head_{name}": f"hc_head.hc_{name}" for name in ("fn", "base", "scale")},
    "learnable_sink_param": "sinks",
    "linear_gate": "gate_proj",
}
_INKLING_SHARED: Renaming = {
    "llm.unembed": "lm_head",
    "llm.embed": "llm.embed_tokens",
    "llm.embed_norm": "llm.embed_tokens.embed_norm",
    "model.llm": "model",
    "visual": "vision_tower",
    "experts.w13_weight": Loaded("experts.gate_up_proj", rows="alternate_rows_apart"),
    "experts.w2_weight": "experts.down_proj",
    "mlp.gate.bias": _ROUTER_BIAS,
    **_in("layers.#", {"attn": "self_attn", "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}),
}
_INKLING: Renaming = {
    **_INKLING_SHARED,
    **_projections("wq_du", "wk_dv", "wv_dv", "wo_ud"),
    "wr_du": "r_proj",
    **{f"{name}_sconv": f"{name}_sconv.conv1d" for name in ("k", "v", "attn", "mlp")},
    "w13_dn": Loaded(("gate_proj", "up_proj"), rows="alternate_rows_apart"),
    "w2_md": "down_proj",
    "shared_w13_weight": Loaded(("gate_proj", "up_proj"), stacked=True, rows="alternate_rows_apart"),
    "shared_w2_weight": "down_proj",
    **_below("audio", "audio_tower", {"encoder": "embed_audio_tokens.embed_audio_tokens", "final_norm": "norm"}),
    "layers.linear_#": "encoder_layers.#.projection",
    "layers.norm_#": "encoder_layers.#.layer_norm",
}
_INKLING2: Renaming = {
    **_INKLING_SHARED,
    **{old: f"{new}.linear" for old, new in _projections("wq_du", "wk_dv", "wv_dv", "wo_ud").items()},
    "wr_du": "relative_position_bias.linear",
    "rel_logits_proj": "relative_position_bias",
    "rel_l2_clip": "relative_position_bias.norm",
    "q_l2_clip": "q_proj.norm",
    "gate_attn": "o_proj.gate_proj",
    "attn_sink_proj": "sink_proj",
    **{
        f"{old}.{child}": f"{new}.{renamed}"
        for old, new in {
            "k_sconv": "k_proj.sconv",
            "v_sconv": "v_proj.sconv",
            "attn_sconv": "post_attention_convolution",
            "mlp_sconv": "post_mlp_convolution",
        }.items()
        for child, renamed in {
            "weight": "conv1d.weight",
            "static_w": "static_weight",
            "weight_proj": "weight_proj.weight",
        }.items()
    },
    **{f"{part}_input_norm": f"{part}_input_layernorm" for part in "qkv"},
    "attn_res.mlp_queries.#": "layers.#.mlp_input.query",
    "attn_res.output_query": "final_input.query",
    **{
        f"controllers.{old}.{child}_weight": f"{new}_message_gate.{renamed}_proj.weight"
        for old, new in (("attn", "q"), ("k", "k"), ("v", "v"), ("mlp", "mlp"))
        for child, renamed in (("down", "down"), ("gain", "message_gate"), ("forget", "forget_gate"))
    },
    "vision_tower.backbone": "vision_tower",
    **_in("vision_tower", {"ln_pre": "pre_layernorm", "proj_in": "merger.linear_1", "proj_out": "merger.linear_2"}),
    "embeddings.position_embedding": "embeddings.position_embedding.weight",
}

_LANGUAGE: dict[Names, Renaming] = {
    "axk1": {"post_mlp_layernorm": "mlp.post_mlp_layernorm"},
    "axk2": {"W_down": "mlp.fc1", "W_up": "mlp.fc2", "self_attn.q_b_proj": "self_attn.q_gate_proj"},
    "aria_text": {"experts.fc1.weight": "experts.gate_up_proj", "experts.fc2.weight": "experts.down_proj"},
    ("sarvam_moe", "param2moe"): _BAILING,
    "bailing_hybrid": {**_BAILING, **_DELTA_ATTENTION},
    "cosmos3_edge": {**_DIFFUSERS_ATTENTION, **_in("mlp", {"up_proj": "fc1", "down_proj": "fc2"})},
    "cosmos3_omni": {
        **_DIFFUSERS_ATTENTION,
        **{
            f"^{name}": f"visual.{name}"
            for name in ("blocks", "merger", "patch_embed", "pos_embed", "deepstack_merger_list")
        },
    },
    "deepseek_v4": {
        "^embed": "embed_tokens",
        "^head": "lm_head",
        **{f"hc_head_{name}": f"hc_head.hc_{name}" for name in ("fn", "base", "scale")},
        **_HYPER_CONNECTIONS,
        **_in("layers.#", {"attn": "self_attn", "ffn": "mlp"}),
        **_in("layers.#", {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
        **{f"{parent}.norm": f"{parent}.kv_norm" for parent in ("self_attn", "compressor")},
        **_below("indexer", "compressor.indexer", {"weights_proj": "scorer.weights_proj", "wq_b": "q_b_proj"}),
        "indexer.compressor": "compressor.indexer",
        **{"wq_a": "q_a_proj", "wq_b": "q_b_proj", "wo_a": "o_a_proj", "wo_b": "o_b_proj", "q_norm": "q_a_norm"},
        **{"wkv": "kv_proj", "wgate": "gate_proj", "ape": "position_bias", "attn_sink": "sinks"},
        "mlp.gate.bias": _ROUTER_BIAS,
        **_in("shared_experts", _feed_forward("w1", "w3", "w2")),
    },
    "dory": {"^backbone": "model", "embeddings": "embed_tokens", "g_proj": "gate_proj"},
    "ergo": {
        **_MISTRAL_NAMES,
        **_in("self_attn", {"wqkv": "qkv_proj", "wo": "o_proj"}),
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffn_norm": "post_feedforward_layernorm",
        "post_attention_residual.scale": "attention_residual_gate.weight",
        "post_ffn_residual.scale": "feedforward_residual_gate.weight",
        "feed_forward": "mlp",
        **_in("mlp", {"up_proj": "experts.up_proj", "down_proj": "experts.down_proj"}),
        **_in("mlp", {"up": "up_proj", "down": "down_proj"}),
        "mlp.router_bias": _ROUTER_BIAS,
        "gate_kernel": Loaded("gate.linear.weight", transposed=True),
        "shared_up_proj": Loaded("shared_experts.up_proj.weight", transposed=True),
        "shared_down_proj": Loaded("shared_experts.down_proj.weight", transposed=True),
        "expert_output_norm.scale": "experts.post_expert_norm.weight",
        "shared_expert_output_norm.scale": "shared_experts.norm.weight",
    },
    "ernie4_5_moe": {"mlp.moe_statics": "mlp.gate.moe_statics"},
    ("esm", "evolla"): {"rotary_embeddings": "rotary_emb"},
    "exaone": {
        **_below("^transformer", "model", {"wte": "embed_tokens", "h": "layers", "ln_f": "norm"}),
        "attn.attention": "self_attn",
        **{"out_proj": "o_proj", "ln_1": "input_layernorm", "ln_2": "post_attention_layernorm"},
        **_feed_forward("c_fc_0", "c_fc_1", "c_proj"),
    },
    "exaone_moe": {"mlp.e_score_correction_bias": _ROUTER_BIAS},
    "flint": {"softmax_offset": "sinks"},
    ("glm5_next", "glm5_next_text", "kimi_linear"): {**_DELTA_ATTENTION, **_HYPER_CONNECTIONS},
    "gpt_neox": {"^embed_out": "lm_head"},
    "gte": {
        "^new": "",
        "encoder.layer": "layers",
        "attention.qkv_proj": _thirds("self_attn"),
        "attention.o_proj": "self_attn.o_proj",
        "up_gate_proj": ("up_proj", "gate_proj"),
        **{"attn_ln": "post_attention_layernorm", "mlp_ln": "post_mlp_layernorm", "lm_head.norm": "lm_head.layer_norm"},
    },
    "hrm_text": {"attn": "self_attn", "self_attn.gqkv_proj": ("self_attn.gate_proj", *_thirds("self_attn"))},
    "hy_v3": {"shared_mlp": "shared_experts", "router.gate": "gate", "expert_bias": "e_score_correction_bias"},
    ("hy_v4", "hy_v4_vl_text"): _HY_V4,
    "inkling_mm_model": _INKLING,
    "jev": {"^weight": "proj.weight"},
    "jina_embeddings_v3": _POST_NORM_ENCODER,
    ("kolibri1", "kolibri1_1"): {
        "moe.router.expert_bias": _ROUTER_BIAS,
        "post_attn_norm": "post_self_attn_layernorm",
        "post_ffn_norm": "post_mlp_layernorm",
    },
    "laguna": {"shared_expert": "shared_experts", "mlp.experts.e_score_correction_bias": _ROUTER_BIAS},
    "lara_mini": {
        "out_norm": "norm",
        "in_proj": Loaded(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), sizes="qkvzba_rows"),
    },
    "lfm3": {"self_attn.gate_proj": "self_attn.g_proj"},
    "mimo_v2_flash": {"attention_sink_bias": "sinks"},
    "minicpm5_moe": {"self_attn.q_proj": "self_attn.q_gate_proj"},
    "nemotron_h": {"backbone": "model"},
    "nomic_bert": {**_POST_NORM_ENCODER, **_feed_forward("fc12", "fc11", "fc2")},
    "olmo_hybrid": {
        **_JOINED_CONVOLUTION,
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
    "phimoe": {"block_sparse_moe.gate": "mlp.router"},
    "t5gemma2_encoder": {
        f"^{root}{name}": f"{root}text_model.{name}"
        for root in ("", "encoder.", "model.encoder.")
        for name in ("embed_tokens", "layers", "norm")
    },
    "timesfm2_5": {"ff0": "fc1", "ff1": "fc2"},
    "ultrabert": {"^ultrabert": "model", "^cls": "head.decoder"},
    # No checkpoint has these two in one, but a GGUF does.
    "zaya": {"qkv_proj.v_proj": ("qkv_proj.v_proj_current", "qkv_proj.v_proj_delayed")},
    "ultravbert": {"^head.decoder": "lm_head", "^head": "projection_head"},
}

# ---- Vision models

_BERT_LAYER: Renaming = {
    **_below("attention.attention", "attention", _projections("query", "key", "value")),
    **_below("attention.self", "attention", _projections("query", "key", "value")),
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
_VIT: Renaming = {"encoder.layer": "layers", **_BERT_LAYER}
_DINO: Renaming = {**_BERT_LAYER, "weights_in": "gate_up_proj", "weights_out": "down_proj"}
_OPEN_CLIP_MLP = _in("mlp", {"c_fc": "fc1", "c_proj": "fc2"})
_PERCEPTION_LAYER: Renaming = {
    **_OPEN_CLIP_MLP,
    **{"ln_1": "layernorm_before", "ln_2": "layernorm_after", "ls_1.gamma": "lambda_1", "ls_2.gamma": "lambda_2"},
}
_SAM: Renaming = {
    **_below("sam_model.blocks.#", "sam_model.blocks.#", {"norm1": "layer_norm1", "norm2": "layer_norm2"}),
    **_in("sam_model", {"blocks": "layers", "patch_embed.proj": "patch_embed.projection"}),
    **_in("sam_model", {"net_2": "proj.conv1", "net_3": "proj.conv2"}),
    **_in("sam_model.neck", {"0": "conv1", "1": "layer_norm1", "2": "conv2", "3": "layer_norm2"}),
    "sam_model": "vision_tower.sam_encoder",
}
_DETR_LAYER: Renaming = {"out_proj": "o_proj", **_in("layers.#", {"fc1": "mlp.fc1", "fc2": "mlp.fc2"})}
_DETR: Renaming = {
    **_DETR_LAYER,
    "backbone.conv_encoder": "backbone",
    **_in("bbox_attention", {"q_linear": "q_proj", "k_linear": "k_proj"}),
    **_in(
        "mask_head",
        {
            "out_lay": "output_conv",
            **{f"adapter{stage + 1}": f"fpn_stages.{stage}.fpn_adapter" for stage in range(3)},
            **{
                f"{old}{index + 1}": f"{block}.{new}"
                for index, block in enumerate(["conv1", "conv2", *(f"fpn_stages.{n}.refine" for n in range(3))])
                for old, new in (("lay", "conv"), ("gn", "norm"))
            },
        },
    ),
}
_RT_DETR: Renaming = {**_DETR_LAYER, "encoder.encoder.#.layers": "encoder.aifi.#.layers"}


def _every_third(old: str, new: str, count: int) -> Renaming:
    """The convolutions of an `nn.Sequential` in which two layers without weights follow each."""
    return {f"{old}.{3 * index}": f"{new}.{index}.convolution" for index in range(count)}


def _dense_prediction(task: str) -> Renaming:
    prefix = f"{task}_"
    stage, fusion = f"{prefix}neck.reassemble_stage", f"{prefix}neck.fusion_stage.layers.#"
    units = {"main_unit": "residual_layer2", "residual_unit": "residual_layer1"}
    return {
        **_below(
            f"{task}_head.reassemble",
            stage,
            {
                "readout_projects.#": "readout_projects.#.layers.0",
                "out_projections.#": "layers.#.projection",
                "resize_layers.#": "layers.#.resize",
            },
        ),
        **_below(
            f"{task}_head.fusion_blocks.#",
            fusion,
            {
                "out_conv": "projection",
                **{f"{old}.conv{n}": f"{new}.convolution{n}" for old, new in units.items() for n in (1, 2)},
            },
        ),
        f"{task}_head.convs": f"{prefix}neck.convs",
        **_below(f"{task}_head", f"{prefix}decoder", {"project": "project", f"{task}_head": "head"}),
    }


_TASKS = {"DepthEstimation": "depth", "NormalEstimation": "normals", "SemanticSegmentation": "segmentation"}

_VISION: dict[Names, Renaming] = {
    ("vit", "vit_msn", "vivit", "deit", "ijepa", "audio-spectrogram-transformer"): _VIT,
    "vit_mae": {**_VIT, "decoder_encoder.layer": "decoder_layers"},
    "ViTMSNForImageClassification": {"^layers": "vit.layers"},
    "pixio": {**_VIT, "norm1": "layernorm_before", "norm2": "layernorm_after"},
    "beit": {
        **_VIT,
        "encoder.relative_position_bias": "shared_position_bias",
        "attention.attention.relative_position_bias": "attention.relative_position_bias",
        **_below("^fpn1", "fpn.fpn1", {"0": "conv_transpose1", "1": "normalization", "3": "conv_transpose2"}),
        "^fpn2.0": "fpn.fpn2",
        "bn": "normalization",
        "conv.weight": "convolution.weight",
        "decode_head.bottleneck": "decode_head.psp_bottleneck",
        "psp_modules.#.1": "psp_modules.blocks.#.conv",
    },
    ("dinov2", "dinov2_with_registers", "rf_detr_dinov2"): _DINO,
    "dinov3_convnext": {"stages": "model.stages"},
    "dinov3_vit": {"layer.#": "model.layer.#"},
    "swin": {
        **_BERT_LAYER,
        "self.relative_position_bias_table": "relative_position_bias.relative_position_bias_table",
    },
    "segformer": {
        **_BERT_LAYER,
        **_below("attention.self", "attention.sequence_reduction", {"sr": "sequence_reduction"}),
        "attention.self.layer_norm": "attention.sequence_reduction.layer_norm",
        **_below("encoder", "stages.#", {"patch_embeddings.#": "patch_embeddings", "layer_norm.#": "layer_norm"}),
        "encoder.block.#": "stages.#.blocks",
        **{"dense1": "fc1", "dense2": "fc2", "layer_norm_1": "layernorm_before", "layer_norm_2": "layernorm_after"},
        "linear_c": "linear_projections",
    },
    "videomae": {"q_bias": "query.bias", "v_bias": "value.bias"},
    "yolos": {"mid_position_embeddings": "interpolation.mid_position_embeddings"},
    "altclip": {"layer.#": "layers.#"},
    "radio": {
        **_below(
            "radio_model.model.patch_generator",
            "embeddings",
            {
                "embedder": "patch_projection",
                "video_embedder": "video_patch_projection",
                "pos_embed": "position_embedding",
                "cls_token.token": "cls_register_token",
            },
        ),
        "radio_model.model.blocks": "encoder.layer",
        "radio_model": "",
        "attn.qkv": _thirds("attention"),
        "attn.proj": "attention.o_proj",
    },
    ("detr", "deformable_detr", "maskformer"): _DETR,
    "conditional_detr": {
        **_DETR,
        **{
            f"{old}_{part}{kind}_proj": f"{new}.{part}_{kind}_proj"
            for old, new in (("sa", "self_attn"), ("ca", "encoder_attn"))
            for part in "qk"
            for kind in ("content", "pos", "pos_sine")
        },
        **{"sa_v_proj": "self_attn.v_proj", "ca_v_proj": "encoder_attn.v_proj"},
    },
    ("rt_detr", "rt_detr_v2", "pp_doclayout_v2", "pp_doclayout_v3"): _RT_DETR,
    "pp_doclayout_v4": {
        **_RT_DETR,
        "decoder_order_head": "decoder.relative_order_head.proj",
        "decoder_global_pointer": "decoder.relative_order_head.global_pointer",
        "decoder_roor_order_head": "decoder.successor_order_head.proj",
        "decoder_roor_global_pointer": "decoder.successor_order_head.global_pointer",
        "s2r_fusion.a": "decoder.relative_order_head.s2r_fusion.closure_weight",
    },
    "d_fine": {**_RT_DETR, **_in("mlp", {"fc1": "layers.0", "fc2": "layers.1"})},
    "lw_detr": {**_BERT_LAYER, "attention.output": "attention.o_proj"},
    "rf_detr": {
        **_below("backbone.0", "backbone", {"encoder.encoder": "backbone", "projector": "projector"}),
        **_in("projector", {"stages.0.0": "projector_layer", "stages.0.1": "layer_norm"}),
        **{"projector_layer.m": "projector_layer.bottlenecks", "cv1": "conv1", "cv2": "conv2", "bn": "norm"},
        "^transformer": "",
        **_in("decoder.layers.#", {"linear1": "mlp.fc1", "linear2": "mlp.fc2", "norm3": "layer_norm"}),
        **_in("decoder.layers.#", {"norm1": "self_attn_layer_norm", "norm2": "cross_attn_layer_norm"}),
        **{"decoder.norm": "decoder.layernorm", "refpoint_embed": "reference_point_embed"},
        **_multihead("self_attn", "self_attn"),
        "self_attn.out_proj": "self_attn.o_proj",
        "segmentation_head.bias": "segmentation_bias",
        **_in("query_features_block", {"layers.0": "mlp.fc1", "layers.2": "mlp.fc2", "norm_in": "norm"}),
        **_in("segmentation_head.blocks.#", {"norm": "layernorm", "dwconv": "depthwise_conv"}),
        **{"pwconv1": "pointwise_conv", "segmentation_head": "", "^": "model"},
    },
    ("sam3_tracker", "sam3_tracker_video"): {
        "detector_model.vision_encoder.backbone": "vision_encoder.backbone",
        "tracker_neck": "vision_encoder.neck",
        "tracker_model": "",
    },
    "sapiens2": {
        "^backbone": "",
        **{"^cls_token": "embeddings.cls_token", "^storage_tokens": "embeddings.register_tokens", "^ln1": "norm"},
        "^patch_embed.projection": "embeddings.patch_embeddings",
        "^blocks": "model.layer",
        "attn.gamma.weight": "layer_scale1.lambda1",
        **{"attn": "attention", "ln1": "norm1", "ln2": "norm2"},
        **_in("attention", _projections("wq", "wk", "wv", "proj")),
        **_below("ffn", "mlp", {"w12": "gate_up_proj", "w3": "down_proj"}),
        **_every_third("deconv_layers", "upsample_layers", 4),
        **_every_third("decode_head.conv_layers", "decode_head.conv_layers", 3),
        **_every_third("decode_head.scale_conv_layers", "scale_head.conv_layers", 3),
        **{"input_conv.0": "input_conv.convolution", "upsample_blocks.#.0": "upsample_layers.#.convolution"},
        **{f"conv_{task}": "predictor" for task in ("seg", "pose", "normal", "pointmap", "matting")},
        **_below(
            "decode_head.scale_final_layer",
            "scale_head.predictor",
            {"1": "block1.layers.0", "3": "block2.layers.0", "5": "proj"},
        ),
    },
    "tipsv2": {"^text_encoder": "text_model", "^vision_encoder": "vision_model"},
    "tipsv2_text_model": {
        "^text_encoder": "",
        **{"ln_final": "final_layer_norm", "token_embedding": "embeddings.token_embedding"},
        **{"transformer.resblocks": "encoder.layers", "ln_1": "layer_norm1", "ln_2": "layer_norm2"},
        **_OPEN_CLIP_MLP,
        **_multihead("attn", "self_attn"),
        "attn.out_proj": "self_attn.out_proj",
    },
    "tipsv2_vision_model": {
        "^vision_encoder": "",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        **{name: f"embeddings.{name}" for name in ("cls_token", "mask_token", "register_tokens")},
        **{"pos_embed": "embeddings.position_embeddings", "norm": "layernorm", "blocks": "encoder.layer"},
        **{"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"},
        **_OPEN_CLIP_MLP,
        **_in("mlp", {"w12": "gate_up_proj", "w3": "down_proj"}),
        "attn.qkv": _thirds("attention"),
        "attn.proj": "attention.o_proj",
    },
    "tipsv2_dpt": {
        "^vision_encoder": "backbone",
        **{old: new for task in _TASKS.values() for old, new in _dense_prediction(task).items()},
    },
    **{
        f"Tipsv2DptFor{name}": {f"^{task}_neck": "neck", f"^{task}_decoder": "decoder"} for name, task in _TASKS.items()
    },
}

# ---- Vision-language models

_HUNYUAN_TOWER: Renaming = {
    **_in("vit.layers.#", {"input_layernorm": "layer_norm1", "post_attention_layernorm": "layer_norm2"}),
    **{"dense_h_to_4h": "fc1", "dense_4h_to_h": "fc2"},
    **_in("perceive", {"proj.0": "proj_conv", "proj.2": "proj_out", "norm": "before_rms"}),
    **{"perceive": "patch_merger", "vit": "vision_tower"},
}
_INTERN_PROJECTOR = _below("^mlp1", "multi_modal_projector", {"0": "layer_norm", "1": "linear_1", "3": "linear_2"})
_MOLMO: Renaming = {
    **_in("image_projector", _feed_forward("w1", "w3", "w2")),
    **_in("image_pooling_2d", _projections("wq", "wk", "wv", "wo")),
    **_below("transformer", "language_model", {"blocks": "layers", "ln_f": "norm", "wte": "wte"}),
}
_MOLMO_TOWER: Renaming = {
    **_below("attention", "self_attn", _projections("wq", "wk", "wv", "wo")),
    **_below("feed_forward", "mlp", {"w1": "fc1", "w2": "fc2"}),
    **{"attention_norm": "layer_norm1", "ffn_norm": "layer_norm2", "transformer.resblocks": "layers"},
}
_MOLMO_DECODER: Renaming = {
    ("wte.embedding", "wte.new_embedding"): "embed_tokens.weight",
    **{"attn_norm": "input_layernorm", "ff_norm": "post_attention_layernorm"},
    **{f"layers.#.{name}": f"layers.#.self_attn.{name}" for name in ("att_proj", "attn_out", "q_norm", "k_norm")},
    **{f"layers.#.{name}": f"layers.#.mlp.{name}" for name in ("ff_proj", "ff_out")},
    **{"att_proj": "qkv_proj", "attn_out": "o_proj", "ff_out": "down_proj", "ff_proj": ("up_proj", "gate_proj")},
}
_DEEPSEEK_OCR: Renaming = {**_SAM, "projector.layers": "multi_modal_projector", "view_seperator": "view_separator"}
_THINKER = _in(
    "^thinker", {"model": "model.language_model", "visual": "model.visual", "audio_tower": "model.audio_tower"}
)

_VISION_LANGUAGE: dict[Names, Renaming] = {
    "colqwen2": {"^vlm.model": "vlm"},
    "deepseek_ocr2": {
        **_DEEPSEEK_OCR,
        **_below("qwen2_model", "vision_tower", {f"query_{n}": f"query_{n}_resolution" for n in (768, 1024)}),
        "qwen2_model.model.model": "vision_tower.vision_encoder",
    },
    "unlimited_ocr": {
        **_DEEPSEEK_OCR,
        "vision_model.transformer": "vision_model.encoder",
        "vision_model": "vision_tower.vision_encoder",
    },
    "dots3_note": {
        **{"vision_encoder": "vision_tower", "audio_encoder.audio_adapter": "audio_adapter"},
        **{"audio_encoder": "audio_tower", "audio_adapter": "audio_tower.audio_adapter"},
    },
    "dots3_note_vision_encoder": {
        **{"post_trunk_norm": "norm", "adapter": "merger", "norm_1": "norm1", "norm_2": "norm2"},
        **_in("blocks.#.mlp", _feed_forward("fc1", "fc3", "fc2")),
        **_in("experts.#", _feed_forward("fc1", "fc3", "fc2")),
        **{"gate_weight": "gate.weight", "router_bias": "e_score_correction_bias"},
    },
    "dots3_note_audio_encoder": {
        **_below("audio_adapter.proj", "adapter", {"0": "norm", "1": "fc1", "3": "fc2"}),
        **_in("speech_encoder", {f"conv2d{n + 1}": f"conv_stem.convs.{n}" for n in range(3)}),
        "speech_encoder.conv_out": "speech_encoder.conv_stem.conv_out",
        **_in("speech_encoder.layers.#", {"fc1": "mlp.gate_up_proj", "fc2": "mlp.down_proj"}),
        **{"self_attn_layer_norm": "input_layernorm", "final_layer_norm": "post_attention_layernorm"},
        **{"out_proj": "o_proj", "dots_encoder.speech_encoder": ""},
    },
    "emu3": {"^text_model.model": "text_model", "^text_model.lm_head": "lm_head"},
    "ernie4_5_vl_moe": {
        "vision_model": "vision_tower",
        **_in("spatial_linear", {"0": "fc1", "2": "fc2", "3": "ln"}),
        **_in("temporal_linear", {"0": "fc1", "2": "fc2", "3": "ln"}),
        "mlp.gate.weight": Loaded("mlp.text_moe.gate.weight", transposed=True),
        "mlp.gate.weight_1": Loaded("mlp.vision_moe.gate.weight", transposed=True),
        "moe_statics": ("text_moe.gate.moe_statics", "vision_moe.gate.moe_statics"),
    },
    "gemma4_unified": {
        "embed_vision.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
        "vision_embedder": "embed_vision",
    },
    ("hunyuan_vl", "hy_v4_vl"): _HUNYUAN_TOWER,
    "hyperclovax_vision_v2": {"vision_projector": "projector"},
    ("inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text"): {**_INKLING2, **_PERCEPTION_LAYER},
    "kimi_k25": {
        **_in("blocks.#", {"norm1": "norm2", "norm0": "norm1", "mlp.fc1": "mlp.fc2", "mlp.fc0": "mlp.fc1"}),
        **{"blocks.#.wo": "blocks.#.attn.proj", "blocks": "layers", "vision_tower.encoder": "vision_tower"},
        **_in("mm_projector", {"proj.0": "in_proj", "proj.2": "out_proj"}),
        "pos_emb.weight": "pos_emb.position_embeddings",
    },
    "kimi_k25_vision": {"wqkv": Loaded(_thirds("attn"), rows="pairs_apart_in_qkv")},
    # From Pixtral's names, which the table of its mmproj file has.
    "lighton_ocr": {"^vision_tower": "vision_encoder", "^multi_modal_projector": "vision_projection"},
    "lfm3_vl_vision": {"patchifier": "patch_embed", "q_layernorm": "q_norm", "k_layernorm": "k_norm"},
    "llava_onevision1_5": {"^model.model": "model"},
    "LlavaOnevision15VisionModel": {"^visual": ""},
    "llava_onevision1_5_vision": {
        "visual.visual": "visual",
        **{name: f"cls_embeddings.{name}" for name in ("class_embedding", "class_pos_emb")},
        **_in("merger", {"mlp.0": "fc1", "mlp.2": "fc2", "fc1": "linear_fc1", "fc2": "linear_fc2", "ln_q": "norm"}),
    },
    "minimax_m3_vl": {
        **_below("vision_tower.vision_model", "vision_tower", {"embeddings.patch_embedding": "embeddings.proj"}),
        "vision_tower.vision_model.encoder": "vision_tower",
        **_below("^patch_merge_mlp", "multi_modal_projector", {f"linear_{n}": f"merge_linear_{n}" for n in (1, 2)}),
    },
    "minimax_m3_vl_text": {
        "block_sparse_moe.e_score_correction_bias": _ROUTER_BIAS,
        **{f"index_{name}": f"indexer.{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")},
    },
    "mistral_large4": {
        "^vision_encoder": "vision_tower",
        "^pre_mm_projector_norm": "multi_modal_projector.norm",
        "^patch_merger": "multi_modal_projector.patch_merger",
        **_below("^vision_language_adapter", "multi_modal_projector", {"w_in": "linear_1", "w_out": "linear_2"}),
    },
    "pixtral": {
        **{
            f"transformer.layers.#.attention.w{part}": Loaded(
                f"transformer.layers.#.attention.{part}_proj", rows="pairs_apart"
            )
            for part in "qk"
        },
        **_in("transformer.layers.#.attention", {"wv": "v_proj", "wo": "o_proj"}),
        **_in("transformer.layers.#.feed_forward", _feed_forward("w1", "w3", "w2")),
    },
    "mistral_large4_text": {
        **_MISTRAL_NAMES,
        "^lerope": "rotary_emb",
        **_in("self_attn", {"wq": "q_proj", "wo": "o_proj", "kv_a_norm": "kv_a_layernorm"}),
        **{"wkv_a_with_mqa": "kv_a_proj_with_mqa", "wkv_b": "kv_b_proj"},
        **_below("ssmax_scaling", "softmax_scaling", {"s": "scale", "b": "bias"}),
        **_in("^layers.#", {"ffn_norm": "post_attention_layernorm", "feed_forward": "mlp"}),
        **_in("^layers.#", {name: f"mlp.{name}" for name in ("gate", "experts", "shared_experts")}),
        **_in("mlp", _feed_forward("w1", "w3", "w2")),
        **_in("shared_experts", _feed_forward("w1", "w3", "w2")),
    },
    ("molmo2_text", "molmo3_text"): _MOLMO_DECODER,
    ("molmo2_vision", "molmo3_vision"): _MOLMO_TOWER,
    "molmo2": {
        **_MOLMO,
        "vision_backbone.image_vit": "vision_tower",
        "vision_backbone": "multi_modal_projector",
    },
    "molmo3": {
        **_MOLMO,
        **{"vit": "vision_tower", "connector": "multi_modal_projector", "x_norm": "grounding.norm"},
        **{"subpatch_pos_embed": "patch_position_embedding", "subpatch_hidden": "grounding_subpatch_proj.proj"},
        **{f"build_{name}_embeddings": f"grounding_embed.{name}_embedding" for name in ("subpatch", "location")},
        **{name: f"grounding.image_encoder.{name}" for name in ("subpatch_conv", "mask_affinity")},
        "patch_k": "grounding.image_encoder.pooled_patch_k_proj",
        **_below(
            "subpatch_loc_k",
            "grounding.image_encoder.subpatch_location_k_mlp",
            {"w_in1": "subpatch_gate_up_proj", "w_in2": "pooled_patch_gate_up_proj", "w_out": "down_proj"},
        ),
        **{f"{name}_q": f"grounding.head.{name}_q_proj" for name in ("subpatch", "mask")},
        **{"patch_q": "grounding.head.pooled_patch_q_proj", "loc_q": "grounding.head.location_classifier"},
    },
    "nemotron_h_omni": {
        **_INTERN_PROJECTOR,
        **{"^vision_projector": "", "^sound_encoder.encoder": "audio_tower"},
        **_below("^sound_projection", "embed_audio", {"norm": "layer_norm", "linear#": "linear_#"}),
    },
    "ovis2_5": {
        **{"^llm": "", "^visual_tokenizer.vit.vision_model": "vision_tower", "vision_tower.encoder": "vision_tower"},
        **_below("^visual_tokenizer.head", "multi_modal_projector.visual_tokenizer", {"0": "linear", "1": "norm"}),
        "^vte": Loaded("multi_modal_projector.visual_embeddings_table", transposed=True),
    },
    "paddleocr_vl": {"^mlp_AR": "projector"},
    ("pi0", "pi05"): {
        **{name: f"embed_action_time.{name}" for name in ("state_proj", "action_in_proj")},
        **{
            f"{kind}time_mlp_{end}": f"embed_action_time.{kind}time_mlp_{end}"
            for kind in ("", "action_")
            for end in ("in", "out")
        },
        **_below("paligemma_with_expert.paligemma", "vlm", {"lm_head": "language_model.embed_tokens"}),
        **_below("paligemma_with_expert.gemma_expert", "dit", {"lm_head": "embed_tokens"}),
        "paligemma_with_expert.paligemma.model": "vlm",
        "language_model.model": "language_model",
        "vision_tower.vision_model": "vision_tower",
        "paligemma_with_expert.gemma_expert.model": "dit",
    },
    "qianfan_ocr": {
        **_INTERN_PROJECTOR,
        **{"^vision_model": "vision_tower", "encoder.layers": "layers"},
        **{"ls1": "lambda_1", "ls2": "lambda_2", "norm1": "layernorm_before", "norm2": "layernorm_after"},
        **{"class_embedding": "cls_token", "position_embedding": "position_embeddings"},
        "patch_embedding": "patch_embeddings.projection",
        "attn.qkv": _thirds("attention"),
        "attn.proj": "attention.projection_layer",
    },
    # A trainer loads the whole of an Omni model, or only its thinker.
    ("qwen2_5_omni", "qwen3_omni_moe"): _THINKER,
    ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"): {"^thinker": ""},
    "shieldgemma2": {"language_model.model": "language_model", "^model.model": "model", "^model": "model.model"},
    "step3p7": {"^vit_large_projector": "multi_modal_projector"},
    "step3p5": {
        "share_expert": "mlp.shared_experts",
        **{"moe.gate": "mlp.gate", "moe.router_bias": _ROUTER_BIAS},
        **{f"moe.{part}_proj": Loaded(f"mlp.switch_mlp.{part}_proj", stacked=True) for part in ("gate", "up", "down")},
    },
    "step3p5_vision": {
        **_PERCEPTION_LAYER,
        **{"conv1": "embeddings.patch_embedding", "positional_embedding": "embeddings.position_embedding.weight"},
        **{"transformer.resblocks": "layers", "ln_pre": "pre_layernorm", "vit_downsampler#": "downsampler#"},
        **_multihead("attn", "self_attn", "pairs_apart_in_qkv"),
        "attn": "self_attn",
    },
    "timm_wrapper": {"^": "timm_model"},
    "video_llava": {f"{name}.vision_model": name for name in ("image_tower", "video_tower")},
}

# ---- Speech models

_CONFORMER: Renaming = {
    **_in("self_attn", _projections("linear_q", "linear_k", "linear_v", "linear_out")),
    **{"linear_pos": "relative_k_proj", "pos_bias_u": "bias_u", "pos_bias_v": "bias_v", "conv.batch_norm": "conv.norm"},
}
_NEMO_ATTENTION = _projections("query_net", "key_net", "value_net", "out_projection")

_SPEECH: dict[Names, Renaming] = {
    "cohere_asr": {
        **_CONFORMER,
        **_below("pre_encode", "subsampling", {"conv": "layers", "out": "linear"}),
        **_below(
            "transf_decoder._embedding",
            "decoder",
            {
                "position_embedding.pos_enc": "pos_emb.weight",
                "token_embedding": "embed_tokens",
                "layer_norm": "embedding_layernorm",
            },
        ),
        **_below("transf_decoder._decoder", "decoder", {"final_layer_norm": "norm", "layers": "layers"}),
        **_below("first_sub_layer", "self_attn", _NEMO_ATTENTION),
        **_below("second_sub_layer", "encoder_attn", _NEMO_ATTENTION),
        **_below("third_sub_layer", "mlp", {"dense_in": "fc1", "dense_out": "fc2"}),
        **{"layer_norm_1": "input_layernorm", "layer_norm_2": "post_attention_layernorm"},
        **{"layer_norm_3": "final_layernorm", "encoder_decoder_proj": "decoder.proj"},
        "log_softmax.mlp.layer0": "proj_out",
    },
    "cohere_asr_v2": {
        **_CONFORMER,
        **_below("pre_encode", "subsampler", {"conv": "layers", "out": "linear"}),
        "encoder.final_norm": "encoder.out_norm",
        "transf_decoder._decoder.encoder_bridge": "multi_modal_projector.linear",
        "transf_decoder._decoder": "decoder",
        **_in("decoder", {"embedding.token_embedding": "embed_tokens", "final_norm": "norm"}),
        **{"self_norm": "input_layernorm", "cross_norm": "post_attention_layernorm", "ffn_norm": "final_layernorm"},
        **{"self_attention": "self_attn", "cross_attention": "encoder_attn", "ffn": "mlp"},
        "aux_ctc.heads.#.net.1": "alignment_head.word_timestamp_head.#",
        **_below(
            "aux_ctc.boundary_head",
            "alignment_head",
            {
                "enc_proj": "projector.encoder_projection",
                "mel_proj": "projector.mel_projection",
                "sub": "projector.subframe_embeddings",
                "blocks": "word_boundary_head.blocks",
                "out": "word_boundary_head.classifier",
            },
        ),
        "pw": "pointwise_conv",
    },
    "gradium_phonon_tts": {
        **_below(
            "^flow_lm.condition_provider.conditioners",
            "model",
            {
                "transcript_in_segment.embed": "embed_tokens",
                "speaker_wavs.output_proj": "audio_prompt_proj",
                "num_speakers.embed": "num_speakers_embed",
                "num_speakers.output_proj": "num_speakers_proj",
                "duration_delta.output_proj": "duration_delta_proj",
            },
        ),
        **{"^flow_lm.flow_net": "flow_head", "^flow_lm.transformer": "model", "^flow_lm": ""},
        **{"^input_linear": "audio_latent_proj", "^bos_emb": "bos_latent", "^out_norm": "norm", "^out_eos": "eos_head"},
        **{"^emb_mean": "latent_mean", "^emb_std": "latent_std"},
        "self_attn.in_proj": Loaded(_thirds("self_attn"), rows="pairs_apart_in_qkv"),
        **_in("^model.layers.#", {"self_attn.out_proj": "self_attn.o_proj", "linear#": "mlp.fc#"}),
        **_in("^model.layers.#", {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}),
        **_in("flow_head", {"time_embed": "timestep_embeddings", "res_blocks": "layers", "cond_embed": "cond_proj"}),
        **{"mlp.0": "fc1", "mlp.2": "fc2", "mlp.3.alpha": "norm.weight", "in_ln": "norm"},
        **{"adaLN_modulation.1": "adaln_proj", "final_layer.linear": "final_layer.proj"},
    },
    "liquid_codec": {
        **{"^_frontend.out": "_frontend.out_proj", "^_frontend": "encoder.subsampler", "lfm": ""},
        **{"^to_quantizer": "encoder.output_proj", "^from_quantizer": "decoder.upsampler.proj"},
        "^quantizer.fsq.project_in": "encoder.quantizer_in_proj",
        "^quantizer.fsq.project_out": "decoder.quantizer_out_proj",
        **{"^decoder.lin": "decoder.head.linear", "self_attn.gate_proj": "self_attn.g_proj"},
    },
    **{f"mimi_{side}": {f"^{side}.layers": f"{side}_seanet.layers"} for side in ("encoder", "decoder")},
    "mimi": {
        **{f"{side}.layers": f"{side}.{side}_seanet.layers" for side in ("encoder", "decoder")},
        **{f"{side}_transformer": f"{side}.{side}_transformer" for side in ("encoder", "decoder")},
        **{"downsample": "encoder.downsample", "upsample": "decoder.upsample"},
    },
    "nemo_speechlm": {
        **_below("^llm.model", "language_model", {"embed_tokens": "embeddings", "norm": "norm_f", "layers": "layers"}),
        **{"^llm": "", "_fp32_params": "", "^perception.proj": "multi_modal_projector"},
        "experts.gate_and_up_projs": Loaded("experts.up_proj", transposed=True),
        "experts.down_projs": Loaded("experts.down_proj", transposed=True),
        **{"^perception.encoder": "audio_tower", "diar_norm": "speaker_norm"},
        "diarization_model.encoder": "diarization_model.model.audio_tower",
        **_below(
            "diarization_model.sortformer_modules",
            "diarization_model",
            {
                "encoder_proj": "model.proj",
                "subpixel_upsample": "model.upsampler.conv",
                "first_hidden_to_hidden": "classifier.dense",
                "single_hidden_to_spks": "classifier.out_proj",
                "learnable_sil_emb": "silence_embeds",
            },
        ),
        "^ctc_timestamp.decoder.transformer": "word_timestamp_encoder",
        "^ctc_timestamp.decoder.upsample": "word_timestamp_encoder.upsampler",
        "^ctc_timestamp.decoder.decoder_layers.0": "word_timestamp_head",
        **{"pre_encode.proj": "embedder.projection", "embed_norm": "input_layer_norm", "final_norm": "layer_norm"},
        **{"norm1": "layer_norm1", "norm2": "layer_norm2", "ffn.net.0": "mlp.fc1", "ffn.net.3": "mlp.fc2"},
        "attn.w_qkv": _thirds("self_attn"),
        **{"attn.out_proj": "self_attn.o_proj", "attn": "self_attn"},
    },
}

RENAMINGS: dict[str, Renaming] = {
    model_type: renaming
    for group in (_LANGUAGE, _VISION, _VISION_LANGUAGE, _SPEECH)
    for model_types, renaming in group.items()
    for model_type in as_tuple(model_types)
}
