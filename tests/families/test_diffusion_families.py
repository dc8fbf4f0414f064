"""Telling the families of models and adapters apart, and the error when they differ."""

import itertools
import json

import pytest

from lorabake import LorabakeError, _core
from lorabake._merge.layouts import build_layout
from lorabake._models.view import ModelView
from support import diffusion_models as models
from support.diffusion_adapters import adapt_everything, assert_changed_by, merge
from support.diffusion_models import layer, random_weights, under
from support.files import lora_pair
from support.recent_denoisers import RECENT_DENOISERS

DENOISERS = models.DENOISERS | RECENT_DENOISERS


def layout_of(shapes):
    source = _core.Source.memory(bytes(1 << 21))
    tensors = {name: _core.Tensor(name, "F32", shape, source) for name, shape in shapes.items()}
    return build_layout([ModelView("model", "model", "memory", tensors)])


def names_of(shapes):
    """Each target's, in the first component."""
    return [target["names"] for target in json.loads(layout_of(shapes).to_json())["components"][0]["targets"]]


def pair_shapes(module, rows, columns):
    return {f"{module}.lora_A.weight": (4, columns), f"{module}.lora_B.weight": (rows, 4)}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("family", DENOISERS)
def test_model_is_recognised(family, prefix):
    assert layout_of(under(prefix, DENOISERS[family]())).family == family


@pytest.mark.parametrize("shapes", [*DENOISERS.values(), models.clip, models.open_clip, models.t5_encoder])
def test_no_flattened_name_denotes_two_parameters(shapes):
    targets = names_of(shapes())
    names = [name for own in targets for name in {each.replace(".", "_") for each in own}]

    assert len(names) == len(set(names))
    assert shapes().keys() <= {name for own in targets for name in own}


@pytest.mark.parametrize(
    "names",
    [
        ["model.layers.0.self_attn.q_proj"],
        ["transformer.h.0.attn.c_attn"],
        ["patch_embed.proj", "blocks.0.attn.qkv_proj"],
        ["model.decoder.layers.0.cross_attn.q_proj", "decoder.layers.0.self_attention.linear_qkv"],
        ["net.0", "net.2"],
        ["transformer.blocks.0.attn.Wqkv", "transformer.blocks.0.ffn.up_proj"],
        ["tok_embeddings", "layers.0.attention.wq", "layers.0.feed_forward.w1"],
        ["encoder.layers.0.self_attn.q_proj", "encoder.embed_tokens"],
        ["encoder.block.0.layer.0.SelfAttention.q", "decoder.block.0.layer.0.SelfAttention.q"],
        ["text_model.encoder.layers.0.mlp.fc1", "vision_model.encoder.layers.0.mlp.fc1"],
    ],
)
def test_other_models_are_left_to_others(names):
    assert not layout_of({f"{name}.weight": (8, 8) for name in names}).has_denoiser


def test_lookalike_gets_no_names_but_its_own():
    shapes = models.flux1() | layer("double_blocks.0.img_mlp.gate_proj", 8, 8)

    assert layout_of(shapes).family != "Flux.1"
    assert not any("proj_mlp" in name for own in names_of(shapes) for name in own)


def test_fused_weight_that_cannot_be_divided_keeps_only_its_own_name():
    name = "double_blocks.0.img_attn.qkv.weight"

    assert names_of({name: (100, 32)}) == [[name]]


@pytest.mark.parametrize("family", DENOISERS)
def test_adapter_on_every_layer_is_recognised(family):
    adapter, _ = adapt_everything(DENOISERS[family](), "lora_unet_")

    assert _core.adapter_family({key: values.shape for key, values in adapter.items()}) == family


@pytest.mark.parametrize(
    ("module", "rows", "columns", "family"),
    [
        ("unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_k", 1280, 768, "SD1"),
        ("unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v", 1280, 1024, "SD2"),
        ("unet.mid_block.attentions.0.transformer_blocks.1.attn1.to_q", 1280, 1280, "SDXL"),
        ("unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q", 1280, 1280, None),
        ("transformer.transformer_blocks.0.attn.to_q", 2432, 2432, "SD3"),
        ("transformer.transformer_blocks.0.attn.to_q", 3072, 3072, None),
        ("transformer.transformer_blocks.59.attn.to_q", 3072, 3072, "Qwen-Image"),
        ("lora_transformer_single_transformer_blocks_37_attn_to_q", 3072, 3072, "Flux.1"),
        ("transformer.single_transformer_blocks.39.attn.to_q", 3072, 3072, "HunyuanVideo"),
        ("diffusion_model.single_blocks.39.linear2", 6144, 24576, "Flux.2"),
        ("transformer.blocks.0.attn1.to_q", 5120, 5120, "Wan"),
        ("diffusion_model.layers.0.attention.to_q", 3840, 3840, "Z-Image"),
        ("transformer.layers.0.attn.to_q", 2304, 2304, "Lumina2"),
        ("lora_unet_blocks_0_attn_qkv_proj", 21504, 5376, "MiniMax H3"),
        ("transformer_blocks.0.attn.to_q", 7168, 5376, "MiniMax H3"),
        ("diffusion_model.transformer_blocks.0.audio_attn1.to_q", 2048, 2048, "LTX-2"),
        ("lora_unet_blocks_0_attn_wk", 1536, 6144, "Krea 2"),
        ("diffusion_model.single_blocks.0.q_proj", 3072, 3072, "FLUX.3"),
        ("transformer.single_transformer_blocks.0.attn.to_out.0", 3072, 3072, None),
        ("lora_unet_blocks_0_self_attn_q_proj", 2048, 2048, "Anima or Cosmos"),
        ("lycoris_layers_0_proj_q", 3072, 3072, "MOSS-Image"),
        ("transformer.layers.0.attention.to_q", 4608, 4608, "Ideogram 4"),
        ("base_model.model.layers.0.cross_attn.q_proj", 2048, 2048, "ACE-Step 1.5"),
        ("base_model.model.model.layers.3.cross_attn.q_proj", 4096, 4096, None),
        ("diffusion_model.double_blocks.19.img_attn.qkv", 6144, 2048, "HunyuanVideo 1.5"),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", 3072, 768, None),
        ("base_model.model.model.layers.0.self_attn.q_proj", 4096, 4096, "language model"),
    ],
)
def test_adapter_is_recognised_from_one_real_layer(module, rows, columns, family):
    assert _core.adapter_family(pair_shapes(module, rows, columns)) == family


def test_lokr_shows_its_width_through_both_factors():
    shapes = under(
        "lycoris_mid_block_attentions_0_transformer_blocks_0_attn2_to_k.", {"lokr_w1": (8, 8), "lokr_w2": (160, 96)}
    )

    assert _core.adapter_family(shapes) == "SD1"


@pytest.mark.parametrize(("made_for", "given"), [*itertools.pairwise(DENOISERS), ("Flux.1", "HunyuanVideo")])
def test_adapter_for_another_family_gets_one_short_error(tmp_path, made_for, given):
    adapter, _ = adapt_everything(DENOISERS[made_for](), "lora_unet_")

    with pytest.raises(LorabakeError) as refusal:
        merge(tmp_path, random_weights(DENOISERS[given]()), adapter)

    message = refusal.value.message.replace(str(tmp_path), "")
    assert refusal.value.code == "wrong_model"
    assert made_for in message
    assert given in message
    assert len(message) < 500
    assert not (tmp_path / "merged.safetensors").exists()


def test_flux1_layer_on_flux2_is_told_from_the_shapes_alone(tmp_path):
    base = random_weights({"single_blocks.0.linear2.weight": (64, 256)})

    with pytest.raises(LorabakeError, match=r"Flux\.1.*Flux\.2"):
        merge(tmp_path, base, lora_pair("diffusion_model.single_blocks.0.linear2", 32, 160)[0])


def test_layer_of_a_sibling_model_is_an_error_unless_skipped(tmp_path):
    base = random_weights({"x_embedder.proj.1.weight": (32, 68), "blocks.0.self_attn.q_proj.weight": (32, 32)})
    valid, change = lora_pair("diffusion_model.blocks.0.self_attn.q_proj", 32, 32)
    adapter = valid | lora_pair("diffusion_model.x_embedder.proj.1", 32, 72)[0]

    with pytest.raises(LorabakeError, match=r"72.*68|68.*72"):
        merge(tmp_path, base, adapter)
    _, merged = merge(tmp_path, base, adapter, skip_unmatched=True)

    assert_changed_by(merged, base, {"blocks.0.self_attn.q_proj.weight": change})


def test_two_tensors_under_spellings_of_one_layer_stay_apart(tmp_path):
    base = random_weights(
        layer("blocks.0.cross_attn.q", 8, 8) | layer("blocks.0.norm2", 8) | layer("blocks.0.norm3", 8)
    )
    adapter, changes = adapt_everything(layer("blocks.0.norm2", 8), "diffusion_model.")

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, changes)


def test_unlisted_layer_keeps_its_own_name(tmp_path):
    shapes = layer("blocks.0.mixer.in_proj_qkv", 24, 8) | {"blocks.0.attn.in_proj_weight": (24, 8)}
    base = under("model.diffusion_model.", random_weights(shapes))
    adapter, changes = adapt_everything(shapes, "diffusion_model.")

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, under("model.diffusion_model.", changes))


@pytest.mark.parametrize(("leaf", "is_doubted"), [("img_mod_lin", True), ("img_mod_linear", False)])
def test_flux1_adapter_that_fits_hunyuan_video_gets_a_warning(tmp_path, leaf, is_doubted):
    adapter, _ = lora_pair(f"lora_unet_double_blocks_0_{leaf}", 6 * models.WIDTH, models.WIDTH)

    report, _ = merge(tmp_path, random_weights(models.hunyuan_video()), adapter)

    assert any("Flux.1" in warning for warning in report.warnings) == is_doubted


@pytest.mark.parametrize("prefix", ["net.", "model.diffusion_model.net."])
def test_anima_s_official_prefix(tmp_path, prefix):
    base = under(prefix, random_weights(DENOISERS["Anima"]()))
    adapter, changes = adapt_everything(DENOISERS["Anima"](), "lora_unet_")

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, under(prefix, changes))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_misfit_on_an_unknown_family_says_so_and_a_name_map_mends_it(tmp_path, prefix):
    base = under(prefix, random_weights(layer("stack.0.mix", 24, 8)))
    adapter, change = lora_pair("diffusion_model.stack.0.mixer", 24, 8)

    with pytest.raises(LorabakeError, match=r"family is unknown.*name_map"):
        merge(tmp_path, base, adapter)
    _, merged = merge(tmp_path, base, adapter, name_map={"version": 1, "substring": {".mix.": ".mixer."}})

    assert_changed_by(merged, base, {f"{prefix}stack.0.mix.weight": change})


def test_extract_of_distilled_flux3_adds_to_its_norms_and_sets_its_embedder(tmp_path):
    base = random_weights(DENOISERS["FLUX.3"]())
    norm, embedder = "single_blocks.0.norm.key_norm.scale", "ref_time_in.in_layer.weight"
    adapter, product = lora_pair("single_blocks.0.q_proj", models.WIDTH, models.WIDTH)
    adapter |= {f"delta.{norm}": base[norm] / 4, embedder: 2 * base[embedder]}
    changes = {"single_blocks.0.q_proj.weight": product, norm: base[norm] / 4, embedder: base[embedder]}

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, changes)
    with pytest.raises(LorabakeError, match="Only the distilled model"):
        merge(tmp_path, {name: values for name, values in base.items() if "ref_time_in" not in name}, adapter)
