"""More small denoisers, by original name and shape, in the manner of `diffusion_models`.

The oracles load those that diffusers has strictly. The last five have only the layers that tell them apart.
"""

from support import diffusion_models
from support.diffusion_models import HEAD, POOLED, TEXT, WIDTH, layer, under


def _weights(sizes):
    return {f"{path}.weight": shape for path, shape in sizes.items()}


def _mlp(path, leaves, inputs, width, outputs, bias=True):
    return layer(f"{path}{leaves[0]}", width, inputs, bias=bias) | layer(
        f"{path}{leaves[1]}", outputs, width, bias=bias
    )


def minimax_h3(h=WIDTH, head=HEAD, heads=3):
    inner = heads * head
    block = {"norm1": (h,), "norm2": (h,), "mlp.fc1": (96, h), "mlp.fc2": (h, 48)}
    block |= under("attn.", {"qkv_proj": (3 * inner, h), "q_norm": (head,), "k_norm": (head,), "out_proj": (h, inner)})
    shapes = layer("video_patch_proj", h, 16) | layer("audio_patch_proj", h, 8) | layer("condition_proj", h, TEXT)
    shapes |= _mlp("time_embedder.proj_", ("in", "out"), 256, h, 24) | {"token_refiner.final_norm.weight": (h,)}
    shapes |= under("token_refiner.blocks.0.", _weights(block))
    shapes |= under("blocks.0.", _weights(block), layer("adaln_proj.linear", 18 * h, 24))
    final = layer("adaln_proj.linear", 2 * h, 24) | layer("video_out", 16, h) | layer("audio_out", 8, h)
    return shapes | under("final_layer.", final, {"norm.weight": (h,)})


def _ltx_attention(path, inputs, context, inner):
    sizes = {"to_q": (inner, inputs), "to_k": (inner, context), "to_v": (inner, context), "to_out.0": (inputs, inner)}
    norms = _weights({"q_norm": (inner,), "k_norm": (inner,)})
    return under(f"{path}.", norms, *(layer(leaf, *shape) for leaf, shape in sizes.items()))


def _ltx_time(path, h, count):
    return under(f"{path}.", _mlp("emb.timestep_embedder.linear_", "12", 256, h, h), layer("linear", count * h, h))


def _ltx_stream(prefix, h):
    block = _ltx_attention("attn1", h, h, h) | _ltx_attention("attn2", h, h, h) | {"scale_shift_table": (6, h)}
    block |= _mlp("ff.net.", ("0.proj", "2"), h, 4 * h, h)
    ends = layer("patchify_proj", h, 8) | layer("proj_out", 8, h) | {"scale_shift_table": (2, h)}
    ends |= _ltx_time("adaln_single", h, 6) | _mlp("caption_projection.linear_", "12", TEXT, h, h)
    return under(prefix, ends) | under(f"transformer_blocks.0.{prefix}", block)


def ltx_video(h=WIDTH):
    return _ltx_stream("", h)


def ltx2(h=WIDTH, a=HEAD):
    block = _ltx_attention("audio_to_video_attn", h, a, a) | _ltx_attention("video_to_audio_attn", a, h, a)
    block |= {"scale_shift_table_a2v_ca_video": (5, h), "scale_shift_table_a2v_ca_audio": (5, a)}
    shapes = _ltx_stream("", h) | _ltx_stream("audio_", a) | under("transformer_blocks.0.", block)
    times = {"video_scale_shift": (h, 4), "audio_scale_shift": (a, 4), "a2v_gate": (h, 1), "v2a_gate": (a, 1)}
    return shapes | under("av_ca_", *(_ltx_time(f"{name}_adaln_single", *sizes) for name, sizes in times.items()))


def _krea_block(h, key_rows):
    attention = {"wq": (h, h), "wk": (key_rows, h), "wv": (key_rows, h), "gate": (h, h), "wo": (h, h)}
    sizes = under("attn.", attention) | under("mlp.", {"gate": (48, h), "up": (48, h), "down": (h, 48)})
    norms = {"prenorm": (h,), "postnorm": (h,), "attn.qknorm.qnorm": (HEAD,), "attn.qknorm.knorm": (HEAD,)}
    return _weights(sizes) | {f"{path}.scale": shape for path, shape in norms.items()}


def krea2(h=WIDTH):
    text = _krea_block(HEAD, HEAD)
    shapes = layer("first", h, 8) | _mlp("tmlp.", "02", 256, h, h) | layer("tproj.1", 6 * h, h)
    shapes |= {"txtmlp.0.scale": (HEAD,), "txtfusion.projector.weight": (1, 3)} | _mlp("txtmlp.", "13", HEAD, h, h)
    shapes |= under("txtfusion.layerwise_blocks.0.", text) | under("txtfusion.refiner_blocks.0.", text)
    shapes |= under("blocks.0.", _krea_block(h, HEAD), {"mod.lin": (6 * h,)})
    return shapes | under("last.", layer("linear", 8, h), {"norm.scale": (h,), "modulation.lin": (2, h)})


def flux3(h=WIDTH):
    block = dict.fromkeys(["q_proj", "k_proj", "v_proj", "attn_out"], (h, h))
    block = _weights(block | {"mlp_in": (6 * h, h), "mlp_out": (h, 3 * h)})
    block |= {"norm.query_norm.scale": (HEAD,), "norm.key_norm.scale": (HEAD,)}
    sizes = {"emb_in.image": (h, 8), "emb_in.image_cond": (h, 8), "txt_in": (h, TEXT)}
    sizes |= {"final_layer.image.adaLN_modulation.1": (2 * h, h), "final_layer.image.linear": (8, h)}
    for stage in ("early", "single"):
        sizes |= {f"{stage}_stream_modulations.{mode}.lin": (3 * h, h) for mode in ("image", "image_cond", "txt")}
    shapes = _weights(sizes)
    for path in ("time_in.", "ref_time_in."):
        shapes |= _mlp(path, ("in_layer", "out_layer"), 256, h, h, bias=False)
    for path in ("content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks", "single_blocks"):
        shapes |= under(f"{path}.0.", block)
    return shapes


def cosmos(h=WIDTH):
    block = {"mlp.layer1": (4 * h, h), "mlp.layer2": (h, 4 * h)}
    for path, context in (("self_attn.", h), ("cross_attn.", TEXT)):
        block |= under(path, {"q_proj": (h, h), "k_proj": (h, context), "v_proj": (h, context), "output_proj": (h, h)})
        block |= under(path, {"q_norm": (HEAD,), "k_norm": (HEAD,)})
    for path in ("self_attn", "cross_attn", "mlp"):
        block |= under(f"adaln_modulation_{path}.", {"1": (8, h), "2": (3 * h, 8)})
    sizes = {"x_embedder.proj.1": (h, 16), "t_embedder.1.linear_1": (h, h), "t_embedder.1.linear_2": (3 * h, h)}
    sizes |= under("final_layer.", {"adaln_modulation.1": (8, h), "adaln_modulation.2": (2 * h, 8), "linear": (16, h)})
    return _weights(sizes | {"t_embedding_norm": (h,)} | under("blocks.0.", block))


def anima(h=WIDTH):
    return cosmos(h) | _weights(under("llm_adapter.blocks.0.", {"cross_attn.q_proj": (TEXT, TEXT)}))


def ideogram4(h=WIDTH):
    sizes = under("attention.", {"qkv": (3 * h, h), "o": (h, h), "norm_q": (HEAD,), "norm_k": (HEAD,)})
    sizes |= under("feed_forward.", {"w1": (48, h), "w2": (h, 48), "w3": (48, h)})
    sizes |= dict.fromkeys(["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"], (h,))
    shapes = layer("input_proj", h, 8) | layer("llm_cond_proj", h, TEXT) | layer("adaln_proj", 8, h)
    shapes |= _weights({"llm_cond_norm": (TEXT,), "embed_image_indicator": (2, h)})
    shapes |= _mlp("t_embedding.mlp_", ("in", "out"), h, h, h)
    shapes |= under("layers.0.", _weights(sizes), layer("adaln_modulation", 4 * h, 8))
    return shapes | under("final_layer.", layer("linear", 8, h), layer("adaln_modulation", h, 8))


def aura_flow(h=WIDTH):
    mlp = {"c_fc1": (256, h), "c_fc2": (256, h), "c_proj": (h, 256)}
    first, second = ({f"attn.w{stream}{part}": (h, h) for part in "qkvo"} for stream in "12")
    double = first | second | under("mlpC.", mlp) | under("mlpX.", mlp) | {"modC.1": (6 * h, h), "modX.1": (6 * h, h)}
    sizes = under("double_layers.0.", double) | under("single_layers.0.", first, under("mlp.", mlp))
    sizes |= {"single_layers.0.modCX.1": (6 * h, h), "cond_seq_linear": (h, TEXT)}
    shapes = _weights(sizes | {"modF.1": (2 * h, h), "final_linear": (16, h)}) | layer("init_x_linear", h, 16)
    shapes |= _mlp("t_embedder.mlp.", "02", 256, h, h)
    return shapes | {"register_tokens": (1, 8, h), "positional_encoding": (1, 16, h)}


def ace_step_15(h=WIDTH):
    attention = {"q_proj": (h, h), "k_proj": (HEAD, h), "v_proj": (HEAD, h), "o_proj": (h, h)}
    attention |= {"q_norm": (HEAD,), "k_norm": (HEAD,)}
    sizes = under("self_attn.", attention) | under("cross_attn.", attention)
    sizes |= under("mlp.", {"gate_proj": (48, h), "up_proj": (48, h), "down_proj": (h, 48)})
    sizes |= dict.fromkeys(["self_attn_norm", "cross_attn_norm", "mlp_norm"], (h,))
    shapes = under("layers.0.", _weights(sizes), {"scale_shift_table": (1, 6, h)}) | {"scale_shift_table": (1, 2, h)}
    shapes |= layer("proj_in.1", h, 12, 2) | {"proj_out.1.weight": (h, 4, 2), "proj_out.1.bias": (4,)}
    for path in ("time_embed.", "time_embed_r."):
        shapes |= under(path, _mlp("linear_", "12", 256, h, h), layer("time_proj", 6 * h, h))
    return under("decoder.", shapes, layer("condition_embedder", h, h), {"norm_out.weight": (h,)})


def hunyuan_video_15(h=WIDTH, glyphs=16):
    """In Tencent's names, with q, k and v apart."""
    dropped = ("single_blocks.", "vector_in.", "guidance_in.", "img_in.", "final_layer.linear.")
    shapes = {name: shape for name, shape in diffusion_models.hunyuan_video(h).items() if not name.startswith(dropped)}
    for path in ("double_blocks.0.img_attn_", "double_blocks.0.txt_attn_"):
        del shapes[f"{path}qkv.weight"], shapes[f"{path}qkv.bias"]
        shapes |= under(path, *(layer(part, h, h) for part in "qkv"))
    shapes |= under("byt5_in.", layer("layernorm", 8), _mlp("fc", "12", 8, glyphs, glyphs), layer("fc3", h, glyphs))
    shapes |= under("vision_in.proj.", layer("0", POOLED), _mlp("", "13", POOLED, POOLED, h), layer("4", h))
    ends = layer("img_in.proj", h, 4, 1, 1, 1) | layer("final_layer.linear", 4, h)
    return shapes | ends | {"cond_type_embedding.weight": (3, h)}


def _projections(path, leaves, h):
    return {f"{path}{leaf}.weight": (h, h) for leaf in leaves}


def moss_image(h=WIDTH):
    shapes = _projections("layers.0.proj.", "qkvo", h) | layer("shared_block_modulation", 6 * h, h)
    return shapes | _weights({"layers.0.proj.ffn_up_gate": (96, h), "text_embedder.blocks.0.qkv": (3 * h, h)})


def hidream(h=WIDTH):
    block = _projections("attn1.to_", ("q", "k", "v", "out"), h) | {"ff_i.gate.weight": (4, h)}
    return under("double_stream_blocks.0.block.", block) | layer("caption_projection.0.linear", h, TEXT)


def ernie_image(h=WIDTH):
    block = _projections("self_attention.to_", ("q", "k", "v", "out.0"), h) | {"mlp.gate_proj.weight": (48, h)}
    return under("layers.0.", block, {"adaLN_sa_ln.weight": (h,)})


def kandinsky5(h=WIDTH):
    leaves = ("to_query", "to_key", "to_value", "out_layer")
    return under(
        "visual_transformer_blocks.0.", *(_projections(f"{x}_attention.", leaves, h) for x in ("self", "cross"))
    )


def lens(h=WIDTH):
    block = layer("attn.img_qkv", 3 * h, h) | layer("attn.txt_qkv", 3 * h, h) | layer("img_mod.1", 6 * h, h)
    return under("transformer_blocks.0.", block, {"img_mlp.w1.weight": (48, h)})


RECENT_DENOISERS = {
    "MiniMax H3": minimax_h3,
    "LTX-2": ltx2,
    "Krea 2": krea2,
    "FLUX.3": flux3,
    "Anima": anima,
    "Ideogram 4": ideogram4,
    "AuraFlow": aura_flow,
    "ACE-Step 1.5": ace_step_15,
    "HunyuanVideo 1.5": hunyuan_video_15,
    "MOSS-Image": moss_image,
    "HiDream": hidream,
    "ERNIE-Image": ernie_image,
    "Kandinsky 5": kandinsky5,
    "Lens": lens,
}
