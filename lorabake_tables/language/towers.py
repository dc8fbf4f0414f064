"""The towers that llama.cpp keeps in a separate `mmproj` file, by the file's projector type."""

from lorabake_tables.language.layers import LAYER, QK_LAYERNORMS, SCALED, feed_forward
from lorabake_tables.language.schema import Rule, Table, per_layer, under

# What the adapter keys for each of a model's two files start with, below "model.". A module itself has no dot.
TOWER_ROOTS = (
    *("vision_tower.", "vision_model.", "visual.", "audio_tower.", "embed_vision.", "embed_audio."),
    *("multi_modal_projector.", "mm_projector.", "connector.", "vit_large_projector"),
    *("vit.", "mlp1.", "mlp_AR.", "projector.", "aligner.", "merger.", "vision_adapter.", "vision_projection"),
    *(
        "vision_encoder.",
        "thinker.visual.",
        "thinker.audio_tower.",
        "thinker.model.visual.",
        "thinker.model.audio_tower.",
    ),
    *("residual_lm.", "feat_decoder.", "feat_encoder.", "fsq_layer.", "stop_proj", "stop_head"),
    *("enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj", "fusion_concat_proj"),
)
LANGUAGE_ROOTS = ("language_model.", "text_model.", "layers.", "embed_tokens", "norm", "lm_head", "base_lm.")

_CLIP_ROOTS = ("vision_tower.vision_model", "vision_tower", "vision_model")
_CLIP_OUTER = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.pre_ln": "pre_layrnorm",
    "v.post_ln": "post_layernorm",
}
_CLIP_LAYER: Table = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_CLIP: Table = {
    **{key: under(_CLIP_ROOTS, name) for key, name in _CLIP_OUTER.items()},
    **per_layer("v.blk.#", under(_CLIP_ROOTS, "encoder.layers.#"), _CLIP_LAYER),
}
_LLAVA: Table = {
    "mm.0": ("multi_modal_projector.linear_1", "mm_projector.0"),
    "mm.2": ("multi_modal_projector.linear_2", "mm_projector.2"),
}
_GEMMA3: Table = {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": Rule("multi_modal_projector.mm_soft_emb_norm", added=1.0),
}

_GEMMA4_LAYER: Table = {
    **{f"attn_{part}": f"self_attn.{part}_proj.linear" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj.linear" for part in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj.linear",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4: Table = {
    "v.patch_embd": Rule("vision_tower.patch_embedder.input_proj", build="channels_last"),
    "mm.input_projection": "embed_vision.embedding_projection",
    **per_layer("v.blk.#", "vision_tower.encoder.layers.#", _GEMMA4_LAYER),
}

_LLAMA4_LAYER: Table = {
    **_CLIP_LAYER,
    "ln1": "input_layernorm",
    "attn_out": "self_attn.o_proj",
    **dict.fromkeys(("ln2", "attn_post_norm"), "post_attention_layernorm"),  # by the converter's version
}
_LLAMA4: Table = {
    "v.patch_embd": "vision_model.patch_embedding.linear",
    "v.pre_ln": "vision_model.layernorm_pre",
    "v.post_ln": "vision_model.layernorm_post",
    "mm.model.mlp.1": "vision_model.vision_adapter.mlp.fc1",
    "mm.model.mlp.2": "vision_model.vision_adapter.mlp.fc2",
    "mm.model.fc": "multi_modal_projector.linear_1",
    **per_layer("v.blk.#", "vision_model.model.layers.#", _LLAMA4_LAYER),
}

_PIXTRAL_LAYER: Table = {
    "ln1": "attention_norm",
    "attn_q": Rule("attention.q_proj", rows="rope_queries"),
    "attn_k": Rule("attention.k_proj", rows="rope_queries"),
    "attn_v": "attention.v_proj",
    "attn_out": "attention.o_proj",
    "ln2": "ffn_norm",
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
}
_PIXTRAL: Table = {
    "v.patch_embd": "vision_tower.patch_conv",
    "v.pre_ln": "vision_tower.ln_pre",
    "mm.1": "multi_modal_projector.linear_1",
    "mm.2": "multi_modal_projector.linear_2",
    "mm.input_norm": "multi_modal_projector.norm",
    "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
    **per_layer("v.blk.#", "vision_tower.transformer.layers.#", _PIXTRAL_LAYER),
}

_QWEN_LAYER: Table = {
    "ln1": "norm1",
    ("attn_q", "attn_k", "attn_v"): "attn.qkv",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": ("mlp.fc1", "mlp.up_proj", "mlp.linear_fc1"),
    "ffn_down": ("mlp.fc2", "mlp.down_proj", "mlp.linear_fc2"),
}
_QWEN: Table = {
    ("v.patch_embd.weight", "v.patch_embd.weight.1"): Rule("visual.patch_embed.proj.weight", build="two_frames"),
    "v.patch_embd.bias": "visual.patch_embed.proj.bias",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": ("visual.merger.ln_q", "visual.merger.norm"),
    "mm.0": ("visual.merger.mlp.0", "visual.merger.linear_fc1"),
    "mm.2": ("visual.merger.mlp.2", "visual.merger.linear_fc2"),
    **per_layer("v.blk.#", "visual.blocks.#", _QWEN_LAYER),
}

_STEP_LAYER: Table = {
    "ln1": "ln_1",
    "attn_qkv.weight": "attn.in_proj_weight",
    "attn_qkv.bias": "attn.in_proj_bias",
    "attn_out": "attn.out_proj",
    "ls1.weight": "ls_1.gamma",
    "ln2": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
    "ls2.weight": "ls_2.gamma",
}
_STEP: Table = {
    "v.patch_embd": "vision_model.conv1",
    "v.position_embd.weight": "vision_model.positional_embedding",
    "v.pre_ln": "vision_model.ln_pre",
    "v.post_ln": "vision_model.ln_post",
    "mm.0": "vision_model.vit_downsampler1",
    "mm.1": "vision_model.vit_downsampler2",
    "mm.model.fc": "vit_large_projector",
    **per_layer("v.blk.#", "vision_model.transformer.resblocks.#", _STEP_LAYER),
}

_VOXCPM_LAYER: Table = {
    **LAYER,
    "ln1": LAYER["attn_norm"],
    "attn_out": LAYER["attn_output"],
    "ln2": LAYER["ffn_norm"],
}
_VOXCPM_TIME = "feat_decoder.estimator.time_mlp"
_VOXCPM: Table = {
    **per_layer("a.gen.res.blk.#", "residual_lm.layers.#", LAYER),
    **per_layer("a.gen.code.blk.#", "feat_decoder.estimator.decoder.layers.#", _VOXCPM_LAYER),
    **per_layer("a.gen.enc.blk.#", "feat_encoder.encoder.layers.#", _VOXCPM_LAYER),
    **{f"a.gen.dit.{name}": f"feat_decoder.estimator.{name}" for name in ("in_proj", "cond_proj", "out_proj")},
    **{f"a.gen.{name}": f"{name}_proj" for name in ("enc_to_lm", "lm_to_dit", "res_to_dit")},
    "a.gen.dit.time_mlp.0": f"{_VOXCPM_TIME}.linear_1",
    # Its bias is left out: the converter folds `delta_time_mlp` into it.
    "a.gen.dit.time_mlp.1.weight": f"{_VOXCPM_TIME}.linear_2.weight",
    "a.gen.enc.in_proj": "feat_encoder.in_proj",
    "a.gen.fsq.in": "fsq_layer.in_proj",
    "a.gen.fsq.out": "fsq_layer.out_proj",
    "a.gen.fusion": "fusion_concat_proj",
    "a.gen.stop_proj": "stop_proj",
    "a.gen.stop_head": "stop_head",
}

_NUMBERED: Table = {f"mm.{number}": f"multi_modal_projector.linear_{number}" for number in (1, 2)}
_GLM4V: Table = {
    **{key: rule for key, rule in _QWEN.items() if key not in ("mm.0", "mm.2")},
    **per_layer("v.blk.#", "visual.blocks.#", {"attn_q_norm": "attn.q_norm", "attn_k_norm": "attn.k_norm"}),
    **{f"mm.{part}": f"visual.merger.{part}_proj" for part in ("gate", "up", "down")},
    "v.position_embd": "visual.embeddings.position_embedding",
    "v.norm_embd": "visual.post_conv_layernorm",
    "v.post_ln": "visual.post_layernorm",
    "mm.patch_merger": "visual.downsample",
    "mm.model.fc": "visual.merger.proj",
    "mm.post_norm": "visual.merger.post_projection_norm",
}
_HUNYUAN: Table = {
    "v.patch_embd": "vit.embeddings.patch_embedding",
    **{f"mm.{number}": f"vit.perceive.proj.{number}" for number in (0, 2)},
    **{"mm.model.fc": "vit.perceive.mlp", "mm.pre_norm": "vit.perceive.before_rms"},
    "mm.post_norm": "vit.perceive.after_rms",
    **per_layer(
        "v.blk.#",
        "vit.layers.#",
        {
            **_CLIP_LAYER,
            **{"ln1": "input_layernorm", "attn_out": "self_attn.o_proj", "ln2": "post_attention_layernorm"},
            **{"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
        },
    ),
}
# In InternVL's own names, and in those of transformers.
_INTERN: Table = {
    "v.patch_embd": ("vision_model.embeddings.patch_embedding", "vision_tower.embeddings.patch_embeddings.projection"),
    **{
        f"mm.model.mlp.{number}": (f"mlp1.{number}", f"multi_modal_projector.{name}")
        for number, name in ((0, "layer_norm"), (1, "linear_1"), (3, "linear_2"))
    },
    **per_layer(
        "v.blk.#",
        ("vision_model.encoder.layers.#", "vision_tower.encoder.layer.#"),
        {
            **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
            **{f"attn_{part}_norm": (f"attn.{part}_norm", f"attention.{part}_norm") for part in "qk"},
            ("attn_q", "attn_k", "attn_v"): "attn.qkv",
            "attn_out": ("attn.proj", "attention.projection_layer"),
            **{"ln1": ("norm1", "layernorm_before"), "ln2": ("norm2", "layernorm_after")},
            **{"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        },
    ),
}
_JANUS: Table = {
    **_CLIP,
    **per_layer("v.blk.#", "vision_model.encoder.layers.#", {"attn_out": "self_attn.projection_layer"}),
    **{"mm.0": "aligner.fc1", "mm.1": "aligner.hidden_layers.0"},
}
_LFM2: Table = {
    **_CLIP,
    **_NUMBERED,
    "v.patch_embd.weight": Rule(under(_CLIP_ROOTS, "embeddings.patch_embedding.weight"), build="channels_last"),
    "mm.input_norm": "multi_modal_projector.layer_norm",
}
_MINICPM: Table = {
    **_CLIP,
    **per_layer(
        "v.vit_merger",
        "vision_tower.vit_merger",
        {**_CLIP_LAYER, "ds_ln": "pre_norm", "ds_ffn_up": "linear_1", "ds_ffn_down": "linear_2"},
    ),
    **per_layer("mm", "merger.mlp.0", {"input_norm": "pre_norm", "up": "linear_1", "down": "linear_2"}),
}
_MUSE: Table = {
    "v.patch_embd": SCALED._replace(names="vision_tower.patch_embedder.patch_embedding"),
    "v.position_embd": "vision_tower.patch_embedder.position_embedding_table",
    **{"v.pre_ln": "vision_tower.ln_pre", "v.post_ln": "vision_tower.ln_post"},
    **{"mm.0": "vision_adapter.fc1", "mm.1": "vision_adapter.fc2", "mm.2": "vision_projection"},
    **per_layer(
        "v.blk.#",
        "vision_tower.layers.#",
        {
            **_CLIP_LAYER,
            **{f"attn_{part}": Rule(f"attn.{part}_proj", rows="rope_queries") for part in "qk"},
            **{"ln1": "norm1", "attn_v": "attn.v_proj", "attn_out": "attn.proj", "ln2": "norm2"},
        },
    ),
}
_PADDLE: Table = {
    **per_layer("v", "visual.vision_model", {key[2:]: name for key, name in _CLIP_OUTER.items()}),
    **per_layer("v.blk.#", "visual.vision_model.encoder.layers.#", _CLIP_LAYER),
    **per_layer("mm", "mlp_AR", {"input_norm": "pre_norm", "1": "linear_1", "2": "linear_2"}),
}
_RADIO: Table = {
    **{f"mm.model.mlp.{number}": f"mlp1.{number}" for number in (0, 1, 3)},
    **per_layer("v.blk.#", "vision_model.radio_model.model.blocks.#", _QWEN_LAYER),
}
_LFM3_LAYER: Table = {
    **_CLIP_LAYER,
    **feed_forward("feed_forward.", "w1", "w3", "w2"),
    **QK_LAYERNORMS,
    **{"ln1": "operator_norm", "ln2": "ffn_norm"},
    **{"conv2d_in_proj": "conv.in_proj", "conv2d_out_proj": "conv.out_proj"},
}
_LFM3: Table = {
    "v.embedding_norm": "vision_tower.embedding_norm",
    **per_layer("v.blk.#", "vision_tower.layers.#", _LFM3_LAYER),
    **per_layer("mm", "multi_modal_projector", {"input_norm": "layer_norm", "0": "linear_1", "2": "linear_2"}),
}
_WHISPER: Table = {
    "a.post_ln": ("audio_tower.layer_norm", "audio_tower.ln_post"),
    **{f"a.conv2d.{number}.weight": f"audio_tower.conv2d{number}.weight" for number in (1, 2, 3)},
    "a.conv_out": "audio_tower.conv_out",
    "mm.a.fc": ("multi_modal_projector.linear", "audio_tower.proj"),
    **{f"mm.a.mlp.{n}": (f"multi_modal_projector.linear_{n}", f"audio_tower.proj{n}") for n in (1, 2)},
    **per_layer(
        "a.blk.#",
        "audio_tower.layers.#",
        {**_CLIP_LAYER, "ln1": "self_attn_layer_norm", "ln2": "final_layer_norm", "ffn_up": "fc1", "ffn_down": "fc2"},
    ),
}

TOWERS: dict[str, Table] = {
    "mlp": {**_CLIP, **_LLAVA},
    "gemma3": {**_CLIP, **_GEMMA3},
    "idefics3": {**_CLIP, "mm.model.fc": "connector.modality_projection.proj"},
    "gemma4v": _GEMMA4,
    "llama4": _LLAMA4,
    "pixtral": _PIXTRAL,
    "qwen2vl_merger": _QWEN,
    "qwen2.5vl_merger": _QWEN,
    "qwen3vl_merger": _QWEN,
    "step3vl": _STEP,
    "voxcpm2_gen": _VOXCPM,
    "cohere2v": {**_CLIP, **_NUMBERED},
    "exaone4_5": _QWEN,
    "glm4v": _GLM4V,
    "glm5v": _GLM4V,
    "hunyuanvl": _HUNYUAN,
    "internvl": _INTERN,
    "janus_pro": _JANUS,
    "lfm2": _LFM2,
    "lightonocr": _PIXTRAL,
    "minicpmv4_6": _MINICPM,
    "muse-glimmer": _MUSE,
    "minicpm_ocr_1_0": _MINICPM,
    "lfm3vl": _LFM3,
    "nemotron_omni": _RADIO,
    "nemotron_v2_vl": _RADIO,
    "paddleocr": _PADDLE,
    "qwen2a": _WHISPER,
    "voxtral": _WHISPER,
}
# The entries of `renamings` that lead from these tables' names to those in memory.
MODEL_TYPES = {
    "hunyuanvl": ["hunyuan_vl"],
    "lfm3vl": ["lfm3_vl_vision"],
    "lightonocr": ["lighton_ocr"],
    "nemotron_omni": ["nemotron_h_omni", "radio"],
    "nemotron_v2_vl": ["nemotron_h_omni", "radio"],
    "paddleocr": ["paddleocr_vl"],
}

# Below these lies the layer after a LLaVA file's last, which it never runs and its converter leaves out.
LLAVA_ROOTS = (*_CLIP_ROOTS, "vision_tower.vision_tower.vision_model")  # the last in LLaVA's own trainer
