"""A denoiser with its text encoders: in one file, in several, or with some of them missing."""

import numpy as np
import pytest

import lorabake
from lorabake import Adapter, LorabakeError
from support import diffusion_models as models
from support.diffusion_adapters import assert_changed_by, kohya_pair, merge
from support.diffusion_models import WIDTH as H
from support.diffusion_models import layer, random_weights, under
from support.files import in_rows, lora_pair, read_tensors, write_gguf, write_peft, write_safetensors

CLIP_KEY = "text_model.encoder.layers.1.self_attn.k_proj"
T5_KEY = "encoder.block.0.layer.1.DenseReluDense.wi_0"
FLUX_LAYER = layer("double_blocks.0.img_attn.proj", H, H)
SDXL_LAYER = layer("middle_block.1.transformer_blocks.0.attn2.to_k", 8, 2048)
FLUX_PAIR, FLUX_CHANGE = kohya_pair("lora_unet_double_blocks_0_img_attn_proj", (H, H))


def pair_for(prefix, path, shape=(H, H)):
    return kohya_pair(prefix + (path.replace(".", "_") if prefix.endswith("_") else path), shape)


def merge_several(folder, inputs, adapter):
    files = {role: write_safetensors(folder / f"{role}.safetensors", tensors) for role, tensors in inputs.items()}
    if isinstance(adapter, dict):
        adapter = write_safetensors(folder / "adapter.safetensors", adapter)
    report = lorabake.apply_lora(files, adapter, folder / "out")
    return report, {role: read_tensors(folder / "out" / file.name) for role, file in files.items()}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("lora_te1_", "lora_te2_"),
        ("text_encoder.", "text_encoder_2."),
        ("text_encoders.clip_l.transformer.", "text_encoders.clip_g.transformer."),
    ],
)
def test_sdxl_checkpoint_takes_both_encoders_keys(tmp_path, first, second):
    large, giant = "conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."
    shapes = (
        under("model.diffusion_model.", SDXL_LAYER) | under(large, models.clip()) | under(giant, models.open_clip())
    )
    base = random_weights(shapes)
    pairs = [pair_for(first, CLIP_KEY), pair_for(second, CLIP_KEY), pair_for(second, "text_projection")]

    _, merged = merge(tmp_path, base, pairs[0][0] | pairs[1][0] | pairs[2][0])

    changes = {
        f"{large}{CLIP_KEY}.weight": pairs[0][1],
        f"{giant}transformer.resblocks.1.attn.in_proj_weight": in_rows(pairs[1][1], H, 3 * H),
        f"{giant}text_projection": pairs[2][1].T,
    }
    assert_changed_by(merged, base, changes)


@pytest.mark.parametrize("stored", [CLIP_KEY, CLIP_KEY.removeprefix("text_model.")])
@pytest.mark.parametrize("path", [CLIP_KEY, CLIP_KEY.removeprefix("text_model.")])
def test_text_model_segment_is_optional_on_both_sides(tmp_path, stored, path):
    base = random_weights(layer(f"cond_stage_model.transformer.{stored}", H, H))
    adapter, change = lora_pair(
        f"text_encoder.{path}", H, H, suffixes=("lora_linear_layer.down.weight", "lora_linear_layer.up.weight")
    )

    assert_changed_by(
        merge(tmp_path, base, adapter)[1], base, {f"cond_stage_model.transformer.{stored}.weight": change}
    )


RENAMED = "cond_stage_model.1.transformer.text_model."


def test_open_clip_as_renamed_by_stable_diffusion_cpp(tmp_path):
    shapes = layer("encoder.layers.1.self_attn.in_proj", 3 * H, H) | {"text_projection": (H, H)}
    base = under(RENAMED, random_weights(shapes))
    key, key_change = pair_for("lora_te2_", CLIP_KEY)
    projection, projection_change = pair_for("lora_te2_", "text_projection")

    _, merged = merge(tmp_path, write_gguf(tmp_path / "sdxl.gguf", base, None), key | projection)

    changes = {"encoder.layers.1.self_attn.in_proj.weight": in_rows(key_change, H, 3 * H)}
    assert_changed_by(merged, base, under(RENAMED, changes, {"text_projection": projection_change.T}))


def test_renamed_projection_of_unknown_orientation_is_refused(tmp_path):
    base = under(
        RENAMED, random_weights(layer("encoder.layers.1.self_attn.k_proj", H, H) | {"text_projection": (H, H)})
    )

    with pytest.raises(LorabakeError, match="transposed"):
        merge(tmp_path, base, pair_for("lora_te2_", "text_projection")[0])


@pytest.mark.parametrize("t5_prefix", ["lora_te2_", "lora_te3_", "text_encoder_2.", "text_encoders.t5xxl.transformer."])
def test_separate_files_each_get_their_part(tmp_path, t5_prefix):
    shapes = {"diffusion_model": FLUX_LAYER, "clip_l": models.clip(), "t5xxl": models.t5_encoder()}
    inputs = {role: random_weights(each) for role, each in shapes.items()}
    (clip, clip_change), (t5, t5_change) = pair_for("lora_te1_", CLIP_KEY), pair_for(t5_prefix, T5_KEY, (64, H))

    _, merged = merge_several(tmp_path, inputs, FLUX_PAIR | clip | t5)

    paths = ["double_blocks.0.img_attn.proj", CLIP_KEY, T5_KEY]
    for role, path, change in zip(inputs, paths, [FLUX_CHANGE, clip_change, t5_change], strict=True):
        assert_changed_by(merged[role], inputs[role], {f"{path}.weight": change})


def test_hunyuan_video_counts_clip_second(tmp_path):
    inputs = {"diffusion_model": random_weights(models.hunyuan_video()), "clip_l": random_weights(models.clip())}
    adapter, change = pair_for("text_encoder_2.", CLIP_KEY)

    merged = merge_several(tmp_path, inputs, adapter)[1]

    assert_changed_by(merged["clip_l"], inputs["clip_l"], {f"{CLIP_KEY}.weight": change})


def test_language_model_inside_a_checkpoint(tmp_path):
    name = "text_encoders.gemma2_2b.transformer.model.layers.0.mlp.up_proj"
    base = random_weights(under("model.diffusion_model.", models.lumina2()) | layer(name, 48, H))
    adapter, change = pair_for("lora_te_", "model.layers.0.mlp.up_proj", (48, H))

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, {f"{name}.weight": change})


def test_separate_encoder_takes_the_place_of_the_checkpoints(tmp_path):
    checkpoint = under("model.diffusion_model.", FLUX_LAYER) | under("text_encoders.clip_l.transformer.", models.clip())
    inputs = {"model": random_weights(checkpoint), "clip_l": random_weights(models.clip())}
    adapter, change = pair_for("lora_te1_", CLIP_KEY)

    report, merged = merge_several(tmp_path, inputs, adapter)

    assert_changed_by(merged["model"], inputs["model"], {})
    assert_changed_by(merged["clip_l"], inputs["clip_l"], {f"{CLIP_KEY}.weight": change})
    assert any("both hold a CLIP-L" in warning for warning in report.warnings)


@pytest.mark.parametrize(("module", "role"), [(("lora_te1_", CLIP_KEY), "clip_l"), (("lora_te2_", T5_KEY), "t5xxl")])
def test_keys_for_a_missing_encoder_warn_and_name_its_role(tmp_path, module, role):
    base = random_weights(FLUX_LAYER)

    report, merged = merge(tmp_path, base, FLUX_PAIR | pair_for(*module)[0])

    assert_changed_by(merged, base, {"double_blocks.0.img_attn.proj.weight": FLUX_CHANGE})
    assert [f'role "{role}"' in warning for warning in report.warnings] == [True]


@pytest.mark.parametrize(
    "module",
    [
        "lora_unet_double_blocks_7_img_attn_proj",
        "transformer.text_model.encoder.layers.0.mlp.fc1",
        "lora_te1_text_model_encoder_layers_9_mlp_fc1",  # CLIP-L is there, but has no such block
        "lora_te2_text_model_encoder_layers_0_mlp_fc1",  # Flux has no second CLIP
    ],
)
def test_stray_key_never_passes_as_one_for_a_missing_encoder(tmp_path, module):
    base = random_weights(
        under("model.diffusion_model.", FLUX_LAYER) | under("text_encoders.clip_l.transformer.", models.clip())
    )

    with pytest.raises(LorabakeError, match=module):
        merge(tmp_path, base, FLUX_PAIR | kohya_pair(module, (H, H))[0])


@pytest.mark.parametrize(("width", "prefix"), [(H, "lora_te1_"), (1280, "lora_te2_")])
def test_lone_clip_is_told_by_its_width(tmp_path, width, prefix):
    base = random_weights(layer(CLIP_KEY, 8, width) | layer(CLIP_KEY.replace("k_proj", "q_proj"), 8, width))
    pairs = {each: pair_for(each, CLIP_KEY, (8, size)) for each, size in [("lora_te1_", H), ("lora_te2_", 1280)]}

    report, merged = merge(tmp_path, base, FLUX_PAIR | pairs["lora_te1_"][0] | pairs["lora_te2_"][0])

    assert_changed_by(merged, base, {f"{CLIP_KEY}.weight": pairs[prefix][1]})
    assert any('role "diffusion_model"' in warning for warning in report.warnings)


@pytest.mark.parametrize("architecture", ["t5encoder", "t5"])
@pytest.mark.parametrize("style", ["PEFT", "kohya"])
def test_t5_in_llama_cpp_names(tmp_path, architecture, style):
    names = {"wi_0": "enc.blk.0.ffn_gate.weight", "wi_1": "enc.blk.0.ffn_up.weight"}
    base = random_weights(dict.fromkeys(names.values(), (64, H)))
    model = write_gguf(tmp_path / "t5.gguf", base, architecture, {f"{architecture}.block_count": 1})
    if style == "PEFT":
        pair, change = lora_pair(T5_KEY, 64, H)
        adapter = write_peft(tmp_path / "peft", pair, r=4, lora_alpha=4)
    else:
        adapter, change = pair_for("lora_te3_", T5_KEY, (64, H))
        adapter |= FLUX_PAIR

    assert_changed_by(merge(tmp_path, model, adapter)[1], base, {names["wi_0"]: change})


def test_both_copies_of_the_t5_embedding_follow(tmp_path):
    base = random_weights(models.t5_encoder())
    base["encoder.embed_tokens.weight"] = base["shared.weight"]
    change = np.full((50, H), 0.01, np.float32)

    _, merged = merge(tmp_path, base, {"text_encoders.t5xxl.transformer.shared.diff": change})

    assert_changed_by(merged, base, {"shared.weight": change, "encoder.embed_tokens.weight": change})


def test_file_under_the_wrong_flag_is_refused(tmp_path):
    inputs = {"diffusion_model": random_weights(FLUX_LAYER), "clip_l": random_weights(models.t5_encoder())}

    with pytest.raises(LorabakeError, match=r'CLIP-L.*those of T5.*role "t5xxl"'):
        merge_several(tmp_path, inputs, FLUX_PAIR)


def test_high_noise_model_takes_only_the_adapters_meant_for_it(tmp_path):
    base = random_weights(layer("blocks.0.self_attn.q", H, H))
    pairs = [lora_pair("diffusion_model.blocks.0.self_attn.q", H, H, seed=seed) for seed in range(2)]
    first, second = (write_safetensors(tmp_path / f"{i}.safetensors", pair) for i, (pair, _) in enumerate(pairs))
    inputs = {"diffusion_model": base, "high_noise_diffusion_model": base}

    report, merged = merge_several(tmp_path, inputs, [first, Adapter(second, role="high_noise_diffusion_model")])

    assert report.warnings == []
    for role, (_, change) in zip(inputs, pairs, strict=True):
        assert_changed_by(merged[role], base, {"blocks.0.self_attn.q.weight": change})


def test_high_noise_model_that_nothing_reaches_is_a_warning(tmp_path):
    base = random_weights(layer("blocks.0.self_attn.q", H, H))
    inputs = {"diffusion_model": base, "high_noise_diffusion_model": base}

    report, _ = merge_several(tmp_path, inputs, lora_pair("transformer.blocks.0.attn1.to_q", H, H)[0])

    (warning,) = report.warnings
    assert 'role="high_noise_diffusion_model"' in warning


def test_high_noise_model_alone_says_how_to_reach_it(tmp_path):
    inputs = {"high_noise_diffusion_model": random_weights(layer("blocks.0.self_attn.q", H, H))}

    with pytest.raises(LorabakeError, match='role="high_noise_diffusion_model"'):
        merge_several(tmp_path, inputs, lora_pair("diffusion_model.blocks.0.self_attn.q", H, H)[0])
