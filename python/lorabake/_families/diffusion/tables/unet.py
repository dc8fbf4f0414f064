"""The UNet of Stable Diffusion 1, 2 and XL. The original numbers its blocks straight through; diffusers, by level."""

from collections.abc import Iterator, Mapping

from lorabake._families.diffusion.schema import Family, Gguf, Marker, Scope, Shape, columns_in, renamed

_LEVELS = 4
_USUAL_RESNETS_PER_LEVEL = 2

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


def _resnets_per_level(shapes: Mapping[str, Shape]) -> int:
    """The resnets before the first downsampler, if the model holds that whole level."""
    count = 0
    while (
        f"input_blocks.{count + 1}.0.in_layers.2.weight" in shapes
        or f"down_blocks.0.resnets.{count}.conv1.weight" in shapes
    ):
        count += 1
    downsamplers = (f"input_blocks.{count + 1}.0.op.weight", "down_blocks.0.downsamplers.0.conv.weight")
    return count if count and any(name in shapes for name in downsamplers) else _USUAL_RESNETS_PER_LEVEL


def _level(level: int, resnets: int) -> Iterator[Scope]:
    first = level * (resnets + 1)
    last = first + resnets
    for index in range(resnets):
        yield Scope((f"input_blocks.{first + index + 1}.0", f"down_blocks.{level}.resnets.{index}"), _RESNET)
        yield Scope((f"input_blocks.{first + index + 1}.1", f"down_blocks.{level}.attentions.{index}"))
    yield Scope((f"input_blocks.{last + 1}.0.op", f"down_blocks.{level}.downsamplers.0.conv"))
    for index in range(resnets + 1):
        yield Scope((f"output_blocks.{first + index}.0", f"up_blocks.{level}.resnets.{index}"), _RESNET)
        yield Scope((f"output_blocks.{first + index}.1", f"up_blocks.{level}.attentions.{index}"))
    # The upsampler comes after the attention, where the level has any.
    yield Scope(
        (f"output_blocks.{last}.2.conv", f"output_blocks.{last}.1.conv", f"up_blocks.{level}.upsamplers.0.conv")
    )


def _scopes(shapes: Mapping[str, Shape]) -> list[Scope]:
    resnets = _resnets_per_level(shapes)
    return [
        Scope("", _TOP),
        Scope(("middle_block.0", "mid_block.resnets.0"), _RESNET),
        Scope(("middle_block.1", "mid_block.attentions.0")),
        Scope(("middle_block.2", "mid_block.resnets.1"), _RESNET),
        *(scope for level in range(_LEVELS) for scope in _level(level, resnets)),
    ]


_BLOCK = r"((input|output)_blocks_\d|middle_block_\d|((down|up)_blocks_\d+|mid_block)_(attentions|resnets)_)"
# These read the text encoders' output, whose width tells the versions apart.
_CONTEXT = _BLOCK + ".*_attn2_to_[kv]$"

SD1 = Family("SD1", [Marker(_CONTEXT, columns_in(768))], _scopes, ["clip_l"], gguf=Gguf("sd1"))
SD2 = Family("SD2", [Marker(_CONTEXT, columns_in(1024))], _scopes, ["clip_l"], gguf=Gguf("sd1"))
SDXL = Family(
    "SDXL",
    markers=[
        Marker(_CONTEXT, columns_in(2048)),
        Marker(_BLOCK + ".*_transformer_blocks_1_"),
        Marker("label_emb_0_0|add_embedding_linear_1", also=_BLOCK),
    ],
    scopes=_scopes,
    encoders=["clip_l", "clip_g"],
    gguf=Gguf("sdxl"),
)
# A UNet of unusual widths.
ANY_UNET = Family(
    "Stable Diffusion",
    markers=[Marker(_BLOCK, only_in="model")],
    scopes=_scopes,
    encoders=["clip_l", "clip_g"],
    stands_for=[SD1.name, SD2.name, SDXL.name],
    gguf=Gguf("sd1"),
)
