"""The models, described by names, shapes and types, with the modules that an adapter would call their parts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import workloads

INT8 = "INT8_CONVROT"


class Module(NamedTuple):
    name: str
    rows: int


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    modules: tuple[Module, ...] = ()  # from its first row to its last; none if it is never adapted

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> tuple[int, ...]:
        """A module's shape without its rows. Three axes are a stack of experts, and four a convolution."""
        return self.shape[2:] if len(self.shape) == 3 else self.shape[1:]


@dataclass(frozen=True)
class Model:
    name: str  # a file's ends in .gguf or .safetensors; any other is a Hugging Face folder
    architecture: str
    weights: tuple[Weight, ...]
    metadata: Mapping[str, int] = field(default_factory=dict)
    layers: int = 0
    tokens: int = 0  # of a real tokenizer


def llama(mix: str, layers: int, tokens: int = 0) -> Model:
    vocabulary = tokens or workloads.VOCABULARY
    embedding = Weight("token_embd.weight", (vocabulary, workloads.WIDTH), workloads.tensor_type(mix, "token_embd", 0))
    linears = [
        Weight(
            f"blk.{layer}.{name}.weight",
            (rows, columns),
            workloads.tensor_type(mix, name, layer, layers),
            (Module(f"model.layers.{layer}.{module}", rows),),
        )
        for layer, (name, module, rows, columns) in workloads.linear_layers(layers)
    ]
    metadata = {**workloads.METADATA, "llama.block_count": layers, "llama.vocab_size": vocabulary}
    size = "1b" if layers == workloads.LAYERS else f"{layers}-layers"
    name = f"{size}-{mix}{f'-{tokens}-tokens' if tokens else ''}.gguf"
    return Model(name, "llama", (embedding, *linears, *_norms(layers)), metadata, layers, tokens)


def _norms(layers: int) -> list[Weight]:
    names = [f"blk.{layer}.{part}_norm" for layer in range(layers) for part in ("attn", "ffn")]
    return [Weight(f"{name}.weight", (workloads.WIDTH,), "F32") for name in (*names, "output_norm")]


def llama_folder(type_name: str, layers: int) -> Model:
    weights = [Weight("model.embed_tokens.weight", (workloads.VOCABULARY, workloads.WIDTH), type_name)]
    weights += [
        linear._replace(name=f"{linear.modules[0].name}.weight")
        for linear in llama(type_name, layers).weights
        if linear.modules
    ]
    norms = [f"layers.{layer}.{part}_layernorm" for layer in range(layers) for part in ("input", "post_attention")]
    weights += [Weight(f"model.{name}.weight", (workloads.WIDTH,), type_name) for name in (*norms, "norm")]
    return Model(f"{layers}-layers-{type_name}-folder", "llama", tuple(weights), layers=layers)


def mixture_of_experts(layers: int, experts: int) -> Model:
    """The Llama's attention, with experts of Qwen3-30B-A3B's size."""
    width, hidden = workloads.WIDTH, 768
    dense = llama("Q4_K_M", layers)
    weights = [weight for weight in dense.weights if not any("mlp" in module.name for module in weight.modules)]
    for layer in range(layers):
        weights.append(Weight(f"blk.{layer}.ffn_gate_inp.weight", (experts, width), "F32"))
        for part, rows, columns in (("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)):
            modules = tuple(Module(f"model.layers.{layer}.mlp.experts.{i}.{part}_proj", rows) for i in range(experts))
            weights.append(Weight(f"blk.{layer}.ffn_{part}_exps.weight", (experts, rows, columns), "Q4_K", modules))
    metadata = {key.replace("llama", "qwen3moe"): value for key, value in dense.metadata.items()}
    metadata |= {"qwen3moe.expert_count": experts, "qwen3moe.expert_used_count": 2}
    return Model(f"{layers}-layers-{experts}-experts.gguf", "qwen3moe", tuple(weights), metadata, layers)


def _layer(path: str, shape: tuple[int, ...], type_name: str, *modules: Module) -> list[Weight]:
    return [Weight(f"{path}.weight", shape, type_name, modules), Weight(f"{path}.bias", shape[:1], "F32")]


def flux(width: int, double_blocks: int) -> Model:
    """Flux.1 has a width of 3072 and 19 double blocks. The modules have diffusers' names, with q, k and v apart."""
    weights = _layer("img_in", (width, 64), "F32") + _layer("txt_in", (width, 4096), "F16")
    weights += _layer("final_layer.linear", (64, width), "F16")
    for block in range(double_blocks):
        weights += _flux_block(f"double_blocks.{block}", f"transformer_blocks.{block}", width, _FLUX_DOUBLE)
    for block in range(2 * double_blocks):
        weights += _flux_block(f"single_blocks.{block}", f"single_transformer_blocks.{block}", width, _FLUX_SINGLE)
    return Model(f"flux-{width}-{double_blocks}-Q4_K.gguf", "flux", tuple(weights))


# Each layer's columns, and its modules' rows, in multiples of the width.
_FLUX_DOUBLE = {
    "img_mod.lin": (1, {"norm1.linear": 6}),
    "img_attn.qkv": (1, {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1}),
    "img_attn.proj": (1, {"attn.to_out.0": 1}),
    "img_mlp.0": (1, {"ff.net.0.proj": 4}),
    "img_mlp.2": (4, {"ff.net.2": 1}),
    "txt_mod.lin": (1, {"norm1_context.linear": 6}),
    "txt_attn.qkv": (1, {"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1}),
    "txt_attn.proj": (1, {"attn.to_add_out": 1}),
    "txt_mlp.0": (1, {"ff_context.net.0.proj": 4}),
    "txt_mlp.2": (4, {"ff_context.net.2": 1}),
}
_FLUX_SINGLE = {
    "modulation.lin": (1, {"norm.linear": 3}),
    "linear1": (1, {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4}),
    "linear2": (5, {"proj_out": 1}),
}


def _flux_block(stored: str, trained: str, width: int, layers: Mapping[str, tuple[int, dict]]) -> Iterator[Weight]:
    for leaf, (columns, parts) in layers.items():
        modules = [Module(f"{trained}.{part}", rows * width) for part, rows in parts.items()]
        yield from _layer(f"{stored}.{leaf}", (sum(parts.values()) * width, columns * width), "Q4_K", *modules)


def qwen_image_int8(width: int, blocks: int) -> Model:
    """Qwen-Image 2.1 as ComfyUI ships it, with a width of 4096: its blocks are in rotated int8."""
    ends = {"img_in": (width, 64), "modulation.1": (4 * width, width), "proj_out": (64, width)}
    weights = [Weight(f"{path}.weight", shape, "BF16") for path, shape in ends.items()]
    shapes = {f"attn.{leaf}": (width, width) for leaf in ("to_q", "to_k", "to_v", "to_out.0")}
    shapes |= {"img_mlp.gate_up": (6 * width, width), "img_mlp.out": (width, 3 * width)}
    paths = ((f"transformer_blocks.{block}.{leaf}", shape) for block in range(blocks) for leaf, shape in shapes.items())
    weights += [Weight(f"{path}.weight", shape, INT8, (Module(path, shape[0]),)) for path, shape in paths]
    return Model(f"qwen-image-{width}-{blocks}-int8.safetensors", "qwen_image", tuple(weights))


def sdxl(width: int, depths: tuple[int, int, int]) -> Model:
    """SDXL's UNet has a width of 320 and depths of 0, 2 and 10. As in its GGUFs, convolutions stay in F16."""
    weights = []
    for path, shape in _unet_layers(width, depths):
        is_adapted = len(shape) > 1 and "block" in path and path != "input_blocks.0.0"
        modules = [Module(path, shape[0])] if is_adapted else []
        layer = _layer(f"model.diffusion_model.{path}", shape, {1: "F32", 2: "Q8_0", 4: "F16"}[len(shape)], *modules)
        weights += layer[:1] if path.endswith(("to_q", "to_k", "to_v")) else layer
    return Model(f"sdxl-{width}-Q8_0.gguf", "sdxl", tuple(weights))


_Layers = Iterator[tuple[str, tuple[int, ...]]]


def _unet_layers(width: int, depths: tuple[int, int, int]) -> _Layers:
    widths, time = (width, 2 * width, 4 * width), 4 * width
    yield from {"time_embed.0": (time, width), "time_embed.2": (time, time)}.items()
    yield from {"label_emb.0.0": (time, 2816), "label_emb.0.2": (time, time)}.items()
    yield "input_blocks.0.0", (width, 4, 3, 3)
    skips = [width]
    for level, channels in enumerate(widths):
        for _ in range(2):
            yield from _resnet(f"input_blocks.{len(skips)}.0", skips[-1], channels, time)
            yield from _transformer(f"input_blocks.{len(skips)}.1", channels, depths[level])
            skips.append(channels)
        if level < 2:
            yield f"input_blocks.{len(skips)}.0.op", (channels, channels, 3, 3)
            skips.append(channels)
    current = widths[-1]
    yield from _resnet("middle_block.0", current, current, time)
    yield from _transformer("middle_block.1", current, depths[-1])
    yield from _resnet("middle_block.2", current, current, time)
    for block in range(9):
        level = 2 - block // 3
        yield from _resnet(f"output_blocks.{block}.0", current + skips.pop(), widths[level], time)
        current = widths[level]
        yield from _transformer(f"output_blocks.{block}.1", current, depths[level])
        if level and block % 3 == 2:
            yield f"output_blocks.{block}.2.conv", (current, current, 3, 3)
    yield from {"out.0": (width,), "out.2": (4, width, 3, 3)}.items()


def _resnet(path: str, inputs: int, outputs: int, time: int) -> _Layers:
    layers = {"in_layers.0": (inputs,), "in_layers.2": (outputs, inputs, 3, 3), "emb_layers.1": (outputs, time)}
    layers |= {"out_layers.0": (outputs,), "out_layers.3": (outputs, outputs, 3, 3)}
    layers |= {"skip_connection": (outputs, inputs, 1, 1)} if inputs != outputs else {}
    return ((f"{path}.{leaf}", shape) for leaf, shape in layers.items())


def _transformer(path: str, width: int, depth: int) -> _Layers:
    square = (width, width)
    block = {"ff.net.0.proj": (8 * width, width), "ff.net.2": (width, 4 * width)}
    block |= dict.fromkeys(("norm1", "norm2", "norm3"), (width,))
    for attention, context in (("attn1", width), ("attn2", 2048)):
        block |= dict.fromkeys((f"{attention}.to_q", f"{attention}.to_out.0"), square)
        block |= dict.fromkeys((f"{attention}.to_k", f"{attention}.to_v"), (width, context))
    layers = {"norm": (width,), "proj_in": square, "proj_out": square} if depth else {}
    layers |= {f"transformer_blocks.{i}.{leaf}": shape for i in range(depth) for leaf, shape in block.items()}
    return ((f"{path}.{leaf}", shape) for leaf, shape in layers.items())
