"""The UNet of Stable Diffusion 1, 2 and XL. The original numbers its blocks straight through; diffusers, by level."""

from lorabake_tables.diffusion.schema import Family, Gguf, Marker, Scope, columns_in, renamed

_TOP = renamed(
    ("input_blocks.0.0", "conv_in"),
    ("out.0", "conv_norm_out"),
    ("out.2", "conv_out"),
    ("time_embed.0", "time_embedding.linear_1"),
    ("time_embed.2", "time_embedding.linear_2"),
    ("label_emb.0.0", "add_embedding.linear_1"),
    ("label_emb.0.2", "add_embedding.linear_2"),
)
_RESNET = renamed(
    ("in_layers.0", "norm1"),
    ("in_layers.2", "conv1"),
    ("out_layers.0", "norm2"),
    ("out_layers.3", "conv2"),
    ("emb_layers.1", "time_emb_proj"),
    ("skip_connection", "conv_shortcut"),
)

_SCOPES = [
    Scope("", _TOP),
    Scope(("middle_block.0", "mid_block.resnets.0"), _RESNET),
    Scope(("middle_block.1", "mid_block.attentions.0")),
    Scope(("middle_block.2", "mid_block.resnets.1"), _RESNET),
]

_BLOCK = r"((input|output)_blocks_\d|middle_block_\d|((down|up)_blocks_\d+|mid_block)_(attentions|resnets)_)"
# These read the text encoders' output, whose width tells the versions apart.
_CONTEXT = _BLOCK + ".*_attn2_to_[kv]$"

SD1 = Family("SD1", [Marker(_CONTEXT, columns_in(768))], _SCOPES, ["clip_l"], resnet=_RESNET, gguf=Gguf("sd1"))
SD2 = Family("SD2", [Marker(_CONTEXT, columns_in(1024))], _SCOPES, ["clip_l"], resnet=_RESNET, gguf=Gguf("sd1"))
SDXL = Family(
    "SDXL",
    markers=[
        Marker(_CONTEXT, columns_in(2048)),
        Marker(_BLOCK + ".*_transformer_blocks_1_"),
        Marker("label_emb_0_0|add_embedding_linear_1", also=_BLOCK),
    ],
    scopes=_SCOPES,
    encoders=["clip_l", "clip_g"],
    resnet=_RESNET,
    gguf=Gguf("sdxl"),
)
# A UNet of unusual widths.
ANY_UNET = Family(
    "Stable Diffusion",
    markers=[Marker(_BLOCK, only_in="model")],
    scopes=_SCOPES,
    encoders=["clip_l", "clip_g"],
    stands_for=[SD1.name, SD2.name, SDXL.name],
    resnet=_RESNET,
    gguf=Gguf("sd1"),
)
