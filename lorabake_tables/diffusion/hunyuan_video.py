"""HunyuanVideo and its version 1.5, in three spellings: Tencent's, ComfyUI's and diffusers'."""

from lorabake_tables.diffusion.flux import DOUBLE_BLOCKS, FINAL_LAYER, LINEAR1, SINGLE_BLOCKS
from lorabake_tables.diffusion.generic import image_qkv
from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, fused, renamed

_TOP = renamed(
    ("img_in.proj", "x_embedder.proj"),
    ("txt_in.input_embedder", "context_embedder.proj_in"),
    ("cond_type_embedding", "cond_type_embed"),
)
_EMBEDDER = renamed(("mlp.0", "in_layer", "linear_1"), ("mlp.2", "out_layer", "linear_2"))

_REFINER_BLOCK = [
    image_qkv("self_attn_qkv", "self_attn.qkv"),
    *renamed(
        ("self_attn_proj", "self_attn.proj", "attn.to_out.0"),
        ("mlp.fc1", "mlp.0", "ff.net.0.proj"),
        ("mlp.fc2", "mlp.2", "ff.net.2"),
        ("adaLN_modulation.1", "norm_out.linear"),
    ),
]

_DOUBLE_BLOCK = [
    # Tencent's 1.5 keeps the three apart.
    fused(
        ("img_attn_qkv", "img_attn.qkv", "attn.to_qkv"), *((f"img_attn_{part}", f"attn.to_{part}") for part in "qkv")
    ),
    fused(
        ("txt_attn_qkv", "txt_attn.qkv", "attn.to_added_qkv", "attn.add_kv_proj"),
        *((f"txt_attn_{part}", f"attn.add_{part}_proj") for part in "qkv"),
    ),
    *renamed(
        ("img_mod.linear", "img_mod.lin", "norm1.linear"),
        ("img_attn_proj", "img_attn.proj", "attn.to_out.0"),
        ("img_attn_q_norm", "img_attn.norm.query_norm", "attn.norm_q"),
        ("img_attn_k_norm", "img_attn.norm.key_norm", "attn.norm_k"),
        ("img_mlp.fc1", "img_mlp.0", "ff.net.0.proj"),
        ("img_mlp.fc2", "img_mlp.2", "ff.net.2"),
        ("txt_mod.linear", "txt_mod.lin", "norm1_context.linear"),
        ("txt_attn_proj", "txt_attn.proj", "attn.to_add_out"),
        ("txt_attn_q_norm", "txt_attn.norm.query_norm", "attn.norm_added_q"),
        ("txt_attn_k_norm", "txt_attn.norm.key_norm", "attn.norm_added_k"),
        ("txt_mlp.fc1", "txt_mlp.0", "ff_context.net.0.proj"),
        ("txt_mlp.fc2", "txt_mlp.2", "ff_context.net.2"),
    ),
]

_SINGLE_BLOCK = [
    LINEAR1,
    *renamed(
        ("linear2", "proj_out"),
        ("modulation.linear", "modulation.lin", "norm.linear"),
        ("q_norm", "norm.query_norm", "attn.norm_q"),
        ("k_norm", "norm.key_norm", "attn.norm_k"),
    ),
]

_SCOPES = [
    Scope("", [*_TOP, *FINAL_LAYER]),
    Scope(("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder"), _EMBEDDER),
    Scope(("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder"), _EMBEDDER),
    Scope(
        ("txt_in.individual_token_refiner.blocks.#", "context_embedder.token_refiner.refiner_blocks.#"), _REFINER_BLOCK
    ),
    Scope(DOUBLE_BLOCKS, _DOUBLE_BLOCK),
]

HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    markers=[
        Marker("txt_in_individual_token_refiner_|context_embedder_token_refiner_"),
        Marker(r"double_blocks_\d+_(img|txt)_(mod_linear|mlp_fc)|single_blocks_\d+_modulation_linear"),
        # Its blocks have Flux.1's shapes, but there are 20 and 40 of them, not 19 and 38.
        Marker("double_blocks_19_|single_(transformer_)?blocks_39_", only_in="adapter"),
    ],
    scopes=[
        *_SCOPES,
        Scope(("time_in", "time_text_embed.timestep_embedder"), _EMBEDDER),
        Scope(("vector_in", "time_text_embed.text_embedder"), _EMBEDDER),
        Scope(("guidance_in", "time_text_embed.guidance_embedder"), _EMBEDDER),
        Scope(SINGLE_BLOCKS, _SINGLE_BLOCK),
    ],
    encoders=["llm", "second_clip_l"],
    has_scale_norms=True,
    lookalike="Flux.1",
    gguf=Gguf("hyvid", original="double_blocks", floats="cond_type_embedding"),
)

_GLYPHS = renamed(("layernorm", "norm"), ("fc1", "linear_1"), ("fc2", "linear_2"), ("fc3", "linear_3"))
_VISION = renamed(("proj.0", "norm_in"), ("proj.1", "linear_1"), ("proj.3", "linear_2"), ("proj.4", "norm_out"))

HUNYUAN_VIDEO_15 = Family(
    "HunyuanVideo 1.5",
    markers=[
        Marker(r"cond_type_embed(ding)?$|double_blocks_\d+_img_attn_q$"),
        Marker(r"double_blocks_\d+_img_attn_", columns_in(2048), only_in="adapter"),
    ],
    scopes=[
        *_SCOPES,
        Scope(("time_in", "time_embed.timestep_embedder"), _EMBEDDER),
        Scope(("time_r_in", "time_embed.timestep_embedder_r"), _EMBEDDER),
        Scope(("byt5_in", "context_embedder_2"), _GLYPHS),
        Scope(("vision_in", "image_embedder"), _VISION),
    ],
    encoders=["llm", "t5xxl"],
    has_scale_norms=True,
    gguf=HUNYUAN_VIDEO.gguf,
)
