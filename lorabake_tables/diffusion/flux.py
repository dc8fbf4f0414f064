"""Flux.1, Chroma, Flux.2 and FLUX.3.

The spellings with `_lora` are XLabs'. So are a single block's `qkv` and `proj`: `_lora.down` is read as a suffix.
"""

from lorabake_tables.diffusion.generic import image_qkv, text_qkv
from lorabake_tables.diffusion.schema import (
    Family,
    Form,
    Gguf,
    Layer,
    Marker,
    Scope,
    columns_in,
    fused,
    in_ratio,
    renamed,
    swapped,
)

DOUBLE_BLOCKS = ("double_blocks.#", "transformer_blocks.#")
SINGLE_BLOCKS = ("single_blocks.#", "single_transformer_blocks.#")

_GGUF = Gguf("flux", original="(double|single)_blocks")

FINAL_LAYER = [
    swapped("final_layer.adaLN_modulation.1", "norm_out.linear"),
    *renamed(("final_layer.linear", "proj_out")),
]

# A single block's first layer makes q, k, v and the input of the MLP at once.
LINEAR1 = Layer(
    [
        Form("linear1", (0, 1, 2, 3)),
        Form(("linear1_qkv", "qkv_lora", "qkv", "attn.to_qkv"), (0, 1, 2)),
        Form("attn.to_q", (0,)),
        Form("attn.to_k", (1,)),
        Form("attn.to_v", (2,)),
        Form("proj_mlp", (3,)),
    ],
    square_pieces=(0, 1, 2),
)

_DOUBLE_ATTENTION = [
    image_qkv("img_attn.qkv", "qkv_lora1"),
    text_qkv("txt_attn.qkv", "qkv_lora2"),
    *renamed(
        ("img_attn.proj", "proj_lora1", "attn.to_out.0"),
        ("txt_attn.proj", "proj_lora2", "attn.to_add_out"),
        ("img_attn.norm.query_norm", "attn.norm_q"),
        ("img_attn.norm.key_norm", "attn.norm_k"),
        ("txt_attn.norm.query_norm", "attn.norm_added_q"),
        ("txt_attn.norm.key_norm", "attn.norm_added_k"),
    ),
]
_SINGLE_NORMS = renamed(("norm.query_norm", "attn.norm_q"), ("norm.key_norm", "attn.norm_k"))

_FLUX1_DOUBLE = renamed(
    ("img_mod.lin", "norm1.linear"),
    ("txt_mod.lin", "norm1_context.linear"),
    ("img_mlp.0", "ff.net.0.proj"),
    ("img_mlp.2", "ff.net.2"),
    ("txt_mlp.0", "ff_context.net.0.proj"),
    ("txt_mlp.2", "ff_context.net.2"),
)
_FLUX1_SINGLE = renamed(("linear2", "proj_lora", "proj", "proj_out"), ("modulation.lin", "norm.linear"))
_FLUX1_BLOCKS = [
    Scope(DOUBLE_BLOCKS, [*_DOUBLE_ATTENTION, *_FLUX1_DOUBLE]),
    Scope(SINGLE_BLOCKS, [LINEAR1, *_SINGLE_NORMS, *_FLUX1_SINGLE]),
]
_EMBEDDER = renamed(("in_layer", "linear_1"), ("out_layer", "linear_2"))
_TOP = [*renamed(("img_in", "x_embedder"), ("txt_in", "context_embedder")), *FINAL_LAYER]

# Flux Control adapters bring input channels of their own.
_FLUX1_TOP = [
    Layer([Form(("img_in", "x_embedder"))], grows="columns"),
    *renamed(("txt_in", "context_embedder")),
    *FINAL_LAYER,
]

FLUX1 = Family(
    "Flux.1",
    markers=[
        Marker(r"double_blocks_\d+_(img_|txt_|qkv_lora|proj_lora)"),
        Marker(r"single_blocks_\d+_(linear|modulation_|norm_|qkv|proj)"),
        # AuraFlow's and FLUX.3's single blocks have that layer.
        Marker(r"single_transformer_blocks_\d+_", unless=r"single_transformer_blocks_\d+_attn_to_out_0$"),
        Marker(r"transformer_blocks_\d+_(norm1|ff)_context_", columns_in(3072), only_in="adapter"),
    ],
    scopes=[
        Scope("", _FLUX1_TOP),
        Scope(("time_in", "time_text_embed.timestep_embedder"), _EMBEDDER),
        Scope(("vector_in", "time_text_embed.text_embedder"), _EMBEDDER),
        Scope(("guidance_in", "time_text_embed.guidance_embedder"), _EMBEDDER),
        *_FLUX1_BLOCKS,
    ],
    encoders=["clip_l", "t5xxl"],
    has_scale_norms=True,
    # The attention of its 19 double blocks, which has the names and the width of Qwen-Image's 60.
    faint_markers=[
        Marker(r"transformer_blocks_\d+_attn_", columns_in(3072), unless=r"transformer_blocks_(19|[2-9]\d)_")
    ],
    gguf=_GGUF,
)

CHROMA = Family(
    "Chroma",
    markers=[Marker("distilled_guidance_layer_")],
    scopes=[Scope("", _TOP), Scope("distilled_guidance_layer.layers.#", _EMBEDDER), *_FLUX1_BLOCKS],
    encoders=["t5xxl"],
    has_scale_norms=True,
    gguf=_GGUF,
)

_FLUX2_MODULATION = renamed(
    ("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    ("double_stream_modulation_txt.lin", "double_stream_modulation_txt.linear"),
    ("single_stream_modulation.lin", "single_stream_modulation.linear"),
)
_FLUX2_DOUBLE = renamed(
    ("img_mlp.0", "ff.linear_in"),
    ("img_mlp.2", "ff.linear_out"),
    ("txt_mlp.0", "ff_context.linear_in"),
    ("txt_mlp.2", "ff_context.linear_out"),
)
_FLUX2_SINGLE = renamed(("linear1", "attn.to_qkv_mlp_proj"), ("linear2", "attn.to_out"))

FLUX2 = Family(
    "Flux.2",
    markers=[
        Marker("(double|single)_stream_modulation|time_guidance_embed_"),
        Marker(r"single_transformer_blocks_\d+_attn_to_qkv_mlp_proj|transformer_blocks_\d+_ff_context_linear_in"),
        # Its MLP is gated and three times as wide as the model; Flux.1's is plain and four times as wide.
        Marker(r"single_blocks_\d+_linear1$", in_ratio(9, 1)),
        Marker(r"single_blocks_\d+_linear2$", in_ratio(1, 4)),
        Marker(r"double_blocks_\d+_img_attn_", columns_in(4096, 6144), only_in="adapter"),
    ],
    scopes=[
        Scope("", [*_TOP, *_FLUX2_MODULATION]),
        Scope(("time_in", "time_guidance_embed.timestep_embedder"), _EMBEDDER),
        Scope(("guidance_in", "time_guidance_embed.guidance_embedder"), _EMBEDDER),
        Scope(DOUBLE_BLOCKS, [*_DOUBLE_ATTENTION, *_FLUX2_DOUBLE]),
        Scope(SINGLE_BLOCKS, [*_SINGLE_NORMS, *_FLUX2_SINGLE]),
    ],
    encoders=["llm"],
    has_scale_norms=True,
    gguf=_GGUF,
)

_FLUX3_TOP = [
    swapped("final_layer.image.adaLN_modulation.1", "norm_out.linear"),
    *renamed(("final_layer.image.linear", "proj_out"), ("txt_in", "context_embedder")),
]
_FLUX3_MODULATION = renamed(*((f"{mode}.lin", f"{mode}.linear") for mode in ("image", "image_cond", "txt")))
_FLUX3_BLOCK = [
    fused(("qkv", "attn.to_qkv"), *((f"{part}_proj", f"attn.to_{part}") for part in "qkv")),
    *_SINGLE_NORMS,
    *renamed(("attn_out", "attn.to_out.0"), ("mlp_in", "ff.linear_in"), ("mlp_out", "ff.linear_out")),
]

FLUX3 = Family(
    "FLUX.3",
    markers=[
        Marker("(content_|txt_)?mode_blocks_|(early|single)_stream_modulations_"),
        Marker(r"single_blocks_\d+_([qkv]_proj|attn_out|mlp_in)$|single_transformer_blocks_\d+_ff_linear_in$"),
    ],
    scopes=[
        Scope("", _FLUX3_TOP),
        Scope(("emb_in", "x_embedders")),
        Scope(("time_in", "timestep_embedder"), _EMBEDDER),
        Scope(("ref_time_in", "target_timestep_embedder"), _EMBEDDER),
        Scope("early_stream_modulations", _FLUX3_MODULATION),
        Scope("single_stream_modulations", _FLUX3_MODULATION),
        Scope(("content_mode_blocks.image.#", "mode_blocks.image.#"), _FLUX3_BLOCK),
        Scope(("content_mode_blocks.image_cond.#", "mode_blocks.image_cond.#"), _FLUX3_BLOCK),
        Scope("txt_mode_blocks.#", _FLUX3_BLOCK),
        Scope(SINGLE_BLOCKS, _FLUX3_BLOCK),
    ],
    encoders=["llm"],
    has_scale_norms=True,
    # An adapter that was extracted from the distilled model keeps the changes of its norms so.
    respellings={r"delta\.(.+)\.(?:scale|weight)": r"\1.diff"},
    lookalike="Flux.1",
    misfit_notes={"ref_time_in|target_timestep_embedder": "Only the distilled model has that embedder"},
    gguf=_GGUF,
)
