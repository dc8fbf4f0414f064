"""The parameters of small image and video models and their text encoders, by original name and shape.

The oracles prove each list by converting it with diffusers and loading it strictly.
"""

import zlib

import numpy as np

from support.files import normal

WIDTH = 32
HEAD = 16
TEXT = 24  # width of the text encoder's output
POOLED = 12


def layer(path, *shape, bias=True):
    return {f"{path}.weight": shape} | ({f"{path}.bias": shape[:1]} if bias else {})


def under(prefix, *groups):
    return {prefix + name: value for group in groups for name, value in group.items()}


def random_weights(shapes, seed=0):
    """Sized so that activations neither vanish nor explode."""
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and not name.endswith("bias")
        deviation = 0.1 if len(shape) < 2 else float(np.prod(shape[1:])) ** -0.5
        weights[name] = normal((seed, zlib.crc32(name.encode())), *shape, deviation=deviation) + np.float32(is_norm)
    return weights


def _embedder(path, inputs, width=WIDTH, leaves=("in_layer", "out_layer"), bias=True):
    first, second = (f"{path}.{leaf}" for leaf in leaves)
    return layer(first, width, inputs, bias=bias) | layer(second, width, width, bias=bias)


def _flux_blocks(h, head, *, is_modulated=True, is_gated=False, bias=True):
    mlp_in, mlp_out = (6 * h, 3 * h) if is_gated else (4 * h, 4 * h)
    norms = {"norm.query_norm.scale": (head,), "norm.key_norm.scale": (head,)}
    stream = under("attn.", norms, layer("qkv", 3 * h, h, bias=bias), layer("proj", h, h, bias=bias))
    stream |= layer("mlp.0", mlp_in, h, bias=bias) | layer("mlp.2", h, mlp_out, bias=bias)
    single = norms | layer("linear1", 3 * h + mlp_in, h, bias=bias) | layer("linear2", h, h + mlp_out, bias=bias)
    if is_modulated:
        stream |= layer("mod.lin", 6 * h, h)
        single |= layer("modulation.lin", 3 * h, h)
    shapes = {}
    for block in range(2):
        shapes |= under(f"double_blocks.{block}.", under("img_", stream), under("txt_", stream))
        shapes |= under(f"single_blocks.{block}.", single)
    return shapes


def _final_layer(h, outputs, bias=True):
    linear, modulation = layer("linear", outputs, h, bias=bias), layer("adaLN_modulation.1", 2 * h, h, bias=bias)
    return under("final_layer.", linear, modulation)


def flux1(h=WIDTH, head=HEAD, channels=8, text=TEXT, pooled=POOLED):
    inputs = layer("img_in", h, channels) | layer("txt_in", h, text)
    embedders = _embedder("time_in", 256, h) | _embedder("guidance_in", 256, h) | _embedder("vector_in", pooled, h)
    return inputs | embedders | _flux_blocks(h, head) | _final_layer(h, channels)


def chroma(h=WIDTH):
    guidance = layer("in_proj", 40, 16) | layer("out_proj", h, 40)
    guidance |= _embedder("layers.0", 40, 40) | {"norms.0.scale": (40,)}
    ends = layer("img_in", h, 8) | layer("txt_in", h, TEXT) | layer("final_layer.linear", 8, h)
    return ends | under("distilled_guidance_layer.", guidance) | _flux_blocks(h, HEAD, is_modulated=False)


def flux2(h=WIDTH):
    sizes = {
        "img_in": (h, 8),
        "txt_in": (h, TEXT),
        "double_stream_modulation_img.lin": (6 * h, h),
        "double_stream_modulation_txt.lin": (6 * h, h),
        "single_stream_modulation.lin": (3 * h, h),
    }
    shapes = {f"{path}.weight": shape for path, shape in sizes.items()} | _final_layer(h, 8, bias=False)
    shapes |= _embedder("time_in", 256, bias=False) | _embedder("guidance_in", 256, bias=False)
    return shapes | _flux_blocks(h, HEAD, is_modulated=False, is_gated=True, bias=False)


def hunyuan_video(h=WIDTH):
    mlp = layer("mlp.fc1", 4 * h, h) | layer("mlp.fc2", h, 4 * h)
    norms = {"q_norm.weight": (HEAD,), "k_norm.weight": (HEAD,)}
    attention = layer("attn_qkv", 3 * h, h) | layer("attn_proj", h, h)
    stream = attention | under("attn_", norms) | mlp | layer("mod.linear", 6 * h, h)
    single = norms | layer("linear1", 7 * h, h) | layer("linear2", h, 5 * h) | layer("modulation.linear", 3 * h, h)
    refiner = under("self_", attention) | mlp | layer("norm1", h) | layer("norm2", h)
    sequential = ("mlp.0", "mlp.2")
    text = layer("input_embedder", h, TEXT) | _embedder("t_embedder", 256, leaves=sequential)
    text |= _embedder("c_embedder", TEXT, leaves=("linear_1", "linear_2"))
    text |= under("individual_token_refiner.blocks.0.", refiner, layer("adaLN_modulation.1", 2 * h, h))
    shapes = layer("img_in.proj", h, 4, 1, 2, 2) | under("txt_in.", text) | _embedder("vector_in", POOLED)
    shapes |= _embedder("time_in", 256, leaves=sequential) | _embedder("guidance_in", 256, leaves=sequential)
    shapes |= under("double_blocks.0.", under("img_", stream), under("txt_", stream))
    return shapes | under("single_blocks.0.", single) | _final_layer(h, 16)


def sd3(h=WIDTH):
    """As 3.5 Medium: with normalised queries and keys, and a second attention in the first block."""
    last_attention = layer("qkv", 3 * h, h) | {"ln_q.weight": (HEAD,), "ln_k.weight": (HEAD,)}
    attention = last_attention | layer("proj", h, h)
    stream = under("attn.", attention) | layer("mlp.fc1", 4 * h, h) | layer("mlp.fc2", h, 4 * h)
    shapes = {"pos_embed": (1, 16, h)} | layer("x_embedder.proj", h, 4, 2, 2) | layer("context_embedder", h, TEXT)
    shapes |= _embedder("t_embedder.mlp", 256, leaves="02") | _embedder("y_embedder.mlp", POOLED, leaves="02")
    for path, modulations, layers in [
        ("0.x_block", 9, stream | under("attn2.", attention)),
        ("0.context_block", 6, stream),
        ("1.x_block", 6, stream),
        ("1.context_block", 2, under("attn.", last_attention)),
    ]:
        shapes |= under(f"joint_blocks.{path}.", layers, layer("adaLN_modulation.1", modulations * h, h))
    return shapes | _final_layer(h, 16)


def _wan_block(h, extra_cross_attention):
    attention = {"norm_q.weight": (h,), "norm_k.weight": (h,)}
    for leaf in "qkvo":
        attention |= layer(leaf, h, h)
    block = {"modulation": (1, 6, h)} | layer("norm3", h) | layer("ffn.0", 48, h) | layer("ffn.2", h, 48)
    return block | under("self_attn.", attention) | under("cross_attn.", attention, extra_cross_attention)


def _wan_ends(h):
    shapes = layer("patch_embedding", h, 4, 1, 2, 2) | layer("time_projection.1", 6 * h, h)
    shapes |= _embedder("text_embedding", TEXT, leaves="02") | _embedder("time_embedding", 256, leaves="02")
    return shapes | layer("head.head", 16, h) | {"head.modulation": (1, 2, h)}


def wan(h=WIDTH):
    """The image-to-video model, which has every layer of the text-to-video one."""
    image = layer("k_img", h, h) | layer("v_img", h, h) | {"norm_k_img.weight": (h,)}
    projection = layer("0", POOLED) | layer("1", POOLED, POOLED) | layer("3", h, POOLED) | layer("4", h)
    return _wan_ends(h) | under("blocks.0.", _wan_block(h, image)) | under("img_emb.proj.", projection)


def wan_vace(h=WIDTH):
    block = _wan_block(h, {})
    shapes = _wan_ends(h) | layer("vace_patch_embedding", h, 6, 1, 2, 2) | under("blocks.0.", block)
    return shapes | under("vace_blocks.0.", block, layer("before_proj", h, h), layer("after_proj", h, h))


def qwen_image(h=WIDTH):
    stream = layer("mod.1", 6 * h, h) | layer("mlp.net.0.proj", 4 * h, h) | layer("mlp.net.2", h, 4 * h)
    attention = {f"norm_{leaf}.weight": (HEAD,) for leaf in ("q", "k", "added_q", "added_k")}
    for leaf in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"):
        attention |= layer(leaf, h, h)
    shapes = {"txt_norm.weight": (TEXT,)} | layer("img_in", h, 16) | layer("txt_in", h, TEXT)
    shapes |= _embedder("time_text_embed.timestep_embedder", 256, leaves=("linear_1", "linear_2"))
    for block in range(2):
        streams = under("img_", stream) | under("txt_", stream)
        shapes |= under(f"transformer_blocks.{block}.", streams, under("attn.", attention))
    return shapes | layer("norm_out.linear", 2 * h, h) | layer("proj_out", 16, h)


def _lumina(h, key_rows, mlp, modulation):
    sizes = {"qkv": (h + 2 * key_rows, h), "out": (h, h), "q_norm": (HEAD,), "k_norm": (HEAD,)}
    sizes = under("attention.", sizes) | under("feed_forward.", {"w1": (mlp, h), "w2": (h, mlp), "w3": (mlp, h)})
    sizes |= dict.fromkeys(["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"], (h,))
    block = {f"{path}.weight": shape for path, shape in sizes.items()}
    shapes = layer("x_embedder", h, 16) | {"cap_embedder.0.weight": (TEXT,)} | layer("cap_embedder.1", h, TEXT)
    shapes |= under("context_refiner.0.", block)
    for path in ("noise_refiner.0.", "layers.0."):
        shapes |= under(path, block, layer(modulation, 4 * h, h))
    return shapes | layer("final_layer.linear", 16, h) | layer("final_layer.adaLN_modulation.1", h, h)


def lumina2(h=WIDTH):
    return _lumina(h, HEAD, 4 * h, "adaLN_modulation.1") | _embedder("t_embedder.mlp", 256, leaves="02")


def z_image(h=WIDTH):
    time = layer("t_embedder.mlp.0", 1024, 256) | layer("t_embedder.mlp.2", h, 1024)
    return _lumina(h, h, h * 8 // 3, "adaLN_modulation.0") | time | {"x_pad_token": (1, h), "cap_pad_token": (1, h)}


def _resnet(inputs, outputs, time):
    shapes = layer("in_layers.0", inputs) | layer("in_layers.2", outputs, inputs, 3, 3)
    shapes |= layer("emb_layers.1", outputs, time)
    shapes |= layer("out_layers.0", outputs) | layer("out_layers.3", outputs, outputs, 3, 3)
    return shapes | (layer("skip_connection", outputs, inputs, 1, 1) if inputs != outputs else {})


def _spatial_transformer(c, depth, context, kernel):
    block = layer("ff.net.0.proj", 8 * c, c) | layer("ff.net.2", c, 4 * c)
    block |= layer("norm1", c) | layer("norm2", c) | layer("norm3", c)
    for path, source in (("attn1.", c), ("attn2.", context)):
        projections = {"to_q.weight": (c, c), "to_k.weight": (c, source), "to_v.weight": (c, source)}
        block |= under(path, projections, layer("to_out.0", c, c))
    shapes = layer("norm", c) | layer("proj_in", c, c, *kernel) | layer("proj_out", c, c, *kernel)
    for index in range(depth):
        shapes |= under(f"transformer_blocks.{index}.", block)
    return shapes


def unet(widths, depths, context, kernel=(), resnets=2):
    """`depths` is each level's number of transformer blocks; `kernel`, that of `proj_in` and `proj_out`."""
    time = 4 * widths[0]

    def block(inputs, level):
        shapes = under("0.", _resnet(inputs, widths[level], time))
        if depths[level]:
            shapes |= under("1.", _spatial_transformer(widths[level], depths[level], context, kernel))
        return shapes

    down, up, skips = [layer("0", widths[0], 4, 3, 3)], [], [widths[0]]
    for level, width in enumerate(widths):
        for _ in range(resnets):
            down.append(block(skips[-1], level))
            skips.append(width)
        if level + 1 < len(widths):
            down.append(layer("0.op", width, width, 3, 3))
            skips.append(width)
    current = widths[-1]
    middle = under("0.", _resnet(current, current, time)) | under("2.", _resnet(current, current, time))
    middle |= under("1.", _spatial_transformer(current, max(depths[-1], 1), context, kernel))
    for level in reversed(range(len(widths))):
        for _ in range(resnets + 1):
            up.append(block(current + skips.pop(), level))
            current = widths[level]
        if level:
            up[-1] |= layer(f"{2 if depths[level] else 1}.conv", current, current, 3, 3)
    shapes = _embedder("time_embed", widths[0], time, "02") | under("middle_block.", middle)
    for path, blocks in (("input_blocks", down), ("output_blocks", up)):
        for index, layers in enumerate(blocks):
            shapes |= under(f"{path}.{index}.", layers)
    return shapes | layer("out.0", current) | layer("out.2", 4, current, 3, 3)


def sd1():
    return unet((8, 16, 16, 16), (1, 1, 1, 0), 768, kernel=(1, 1))


def sd2():
    return unet((8, 16), (1, 0), 1024, resnets=1)


def sdxl():
    return unet((8, 16, 16), (0, 1, 2), 2048) | _embedder("label_emb.0", POOLED + 6 * 4, 32, "02")


DENOISERS = {
    "SD1": sd1,
    "SD2": sd2,
    "SDXL": sdxl,
    "SD3": sd3,
    "Flux.1": flux1,
    "Flux.2": flux2,
    "Chroma": chroma,
    "Wan": wan,
    "Qwen-Image": qwen_image,
    "Z-Image": z_image,
    "Lumina2": lumina2,
    "HunyuanVideo": hunyuan_video,
}


def clip(h=WIDTH, blocks=2, vocabulary=50):
    """In transformers' names, as checkpoints have them."""
    block = layer("layer_norm1", h) | layer("layer_norm2", h) | layer("mlp.fc1", 4 * h, h) | layer("mlp.fc2", h, 4 * h)
    for leaf in ("q", "k", "v", "out"):
        block |= layer(f"self_attn.{leaf}_proj", h, h)
    shapes = under("embeddings.", {"token_embedding.weight": (vocabulary, h), "position_embedding.weight": (77, h)})
    for index in range(blocks):
        shapes |= under(f"encoder.layers.{index}.", block)
    return under("text_model.", shapes, layer("final_layer_norm", h))


def open_clip(h=WIDTH):
    block = {"attn.in_proj_weight": (3 * h, h), "attn.in_proj_bias": (3 * h,)} | layer("attn.out_proj", h, h)
    block |= layer("ln_1", h) | layer("ln_2", h) | layer("mlp.c_fc", 4 * h, h) | layer("mlp.c_proj", h, 4 * h)
    shapes = {"token_embedding.weight": (50, h), "positional_embedding": (77, h), "text_projection": (h, h)}
    for index in range(2):
        shapes |= under(f"transformer.resblocks.{index}.", block)
    return shapes | layer("ln_final", h)


def t5_encoder(h=WIDTH):
    sizes = under("0.SelfAttention.", {"q": (48, h), "k": (48, h), "v": (48, h), "o": (h, 48)})
    sizes |= {"0.SelfAttention.relative_attention_bias": (32, 3), "0.layer_norm": (h,), "1.layer_norm": (h,)}
    sizes |= under("1.DenseReluDense.", {"wi_0": (64, h), "wi_1": (64, h), "wo": (h, 64)})
    sizes = under("encoder.block.0.layer.", sizes) | {"shared": (50, h), "encoder.final_layer_norm": (h,)}
    return {f"{path}.weight": shape for path, shape in sizes.items()}
