"""Adapters that span a GGUF model and its mmproj file."""

import pytest

import lorabake
from support.files import in_rows, write_gguf
from support.language_models import assert_changes, gguf_model, merge, peft_adapter, rope, weights

TEXT_Q = "model.language_model.layers.0.self_attn.q_proj"
TOWER_LAYER = "model.vision_tower.encoder.layers.0"
STEP_LAYER = "vision_model.transformer.resblocks.0"


def mmproj(folder, shapes, projector, key="clip.projector_type"):
    return write_gguf(folder / "mmproj.gguf", weights(shapes), "clip", {key: projector})


@pytest.fixture
def gemma3(tmp_path):
    model = gguf_model(tmp_path, {"blk.0.attn_q.weight": (32, 24)}, "gemma3")
    tower = mmproj(tmp_path, {"v.blk.0.attn_q.weight": (32, 24)}, "gemma3")
    adapter, changes = peft_adapter(tmp_path, {TEXT_Q: (32, 24), f"{TOWER_LAYER}.self_attn.q_proj": (32, 24)})
    return model, tower, adapter, changes


def test_layers_of_one_name_and_shape_go_to_their_own_files(tmp_path, gemma3):
    model, tower, adapter, (text, vision) = gemma3
    lorabake.apply_lora({"model": model, "mmproj": tower}, adapter, tmp_path / "out")
    assert_changes(model, tmp_path / "out" / model.name, {"blk.0.attn_q.weight": text})
    assert_changes(tower, tmp_path / "out" / tower.name, {"v.blk.0.attn_q.weight": vision})


def test_the_model_alone_warns_of_the_tower(tmp_path, gemma3):
    model, _, adapter, (text, _) = gemma3
    report = lorabake.apply_lora(model, adapter, tmp_path / "out.gguf")
    assert_changes(model, tmp_path / "out.gguf", {"blk.0.attn_q.weight": text})
    assert any('role "mmproj"' in warning for warning in report.warnings)


def test_the_tower_alone_warns_of_the_model(tmp_path, gemma3):
    _, tower, adapter, (_, vision) = gemma3
    report = lorabake.apply_lora(tower, adapter, tmp_path / "out.gguf")
    assert_changes(tower, tmp_path / "out.gguf", {"v.blk.0.attn_q.weight": vision})
    assert any("language model" in warning for warning in report.warnings)


def test_an_old_file_has_up_and_down_swapped(tmp_path):
    shapes = {
        "v.blk.0.attn_out.weight": (24, 24),
        "v.blk.0.ffn_down.weight": (40, 24),
        "v.blk.0.ffn_up.weight": (24, 40),
    }
    tower = mmproj(tmp_path, shapes, "mlp")
    adapter, (first, second) = peft_adapter(
        tmp_path, {f"{TOWER_LAYER}.mlp.fc1": (40, 24), f"{TOWER_LAYER}.mlp.fc2": (24, 40)}
    )
    assert_changes(tower, merge(tower, adapter), {"v.blk.0.ffn_down.weight": first, "v.blk.0.ffn_up.weight": second})


def test_an_unknown_projector_is_refused(tmp_path):
    tower = mmproj(tmp_path, {"v.blk.0.attn_q.weight": (32, 24)}, "novel")
    adapter, _ = peft_adapter(tmp_path, {f"{TOWER_LAYER}.self_attn.q_proj": (32, 24)})
    with pytest.raises(lorabake.LorabakeError, match="mmproj file of the type novel"):
        merge(tower, adapter)


@pytest.mark.parametrize(
    ("module", "start", "rows"), [("attn", 0, 72), ("attn.qkv_proj", 0, 72), ("attn.k_proj", 24, 24)]
)
def test_step_vl(tmp_path, module, start, rows):
    shapes = {
        "v.blk.0.attn_qkv.weight": (72, 24),
        "v.blk.0.attn_out.weight": (24, 24),
        "v.blk.0.ffn_up.weight": (40, 24),
    }
    tower = mmproj(tmp_path, shapes, "step3vl")
    adapter, (qkv, up) = peft_adapter(
        tmp_path, {f"{STEP_LAYER}.{module}": (rows, 24), f"{STEP_LAYER}.mlp.fc1": (40, 24)}
    )
    expected = {"v.blk.0.attn_qkv.weight": in_rows(qkv, start, 72), "v.blk.0.ffn_up.weight": up}
    assert_changes(tower, merge(tower, adapter), expected)


def test_voxcpm2_permutes_only_its_main_file(tmp_path):
    modules = {
        "residual_lm.layers.0.self_attn.q_proj": "a.gen.res.blk.0.attn_q.weight",
        "residual_lm.layers.0.self_attn.o_proj": "a.gen.res.blk.0.attn_output.weight",
        "feat_decoder.estimator.decoder.layers.0.self_attn.q_proj": "a.gen.code.blk.0.attn_q.weight",
        "feat_decoder.estimator.decoder.layers.0.self_attn.o_proj": "a.gen.code.blk.0.attn_out.weight",
        "feat_decoder.estimator.time_mlp.linear_1": "a.gen.dit.time_mlp.0.weight",
        "feat_decoder.estimator.time_mlp.linear_2": "a.gen.dit.time_mlp.1.weight",
        "feat_encoder.encoder.layers.0.self_attn.q_proj": "a.gen.enc.blk.0.attn_q.weight",
        "enc_to_lm_proj": "a.gen.enc_to_lm.weight",
        "fusion_concat_proj": "a.gen.fusion.weight",
    }
    model = gguf_model(tmp_path, {"blk.0.attn_q.weight": (32, 24)}, "minicpm", attention__head_count=4)
    tower = mmproj(tmp_path, dict.fromkeys(modules.values(), (32, 24)), "voxcpm2_gen", "clip.gen.audio.projector_type")
    adapter, (query, *rest) = peft_adapter(
        tmp_path, dict.fromkeys(["base_lm.layers.0.self_attn.q_proj", *modules], (32, 24))
    )

    lorabake.apply_lora({"model": model, "mmproj": tower}, adapter, tmp_path / "out")

    assert_changes(model, tmp_path / "out" / model.name, {"blk.0.attn_q.weight": rope(query, 4)})
    assert_changes(tower, tmp_path / "out" / tower.name, dict(zip(modules.values(), rest, strict=True)))


@pytest.mark.parametrize("root", ["model.vision_tower", "vision_tower.vision_model"])
def test_llava_s_last_layer_is_a_warning(tmp_path, root):
    tower = mmproj(tmp_path, {"v.blk.0.attn_q.weight": (32, 24)}, "mlp")
    first, last, further = (f"{root}.encoder.layers.{layer}.self_attn.q_proj" for layer in (0, 1, 10))
    adapter, (change, _) = peft_adapter(tmp_path, {first: (32, 24), last: (32, 24)})
    report = lorabake.apply_lora(tower, adapter, tmp_path / "out.gguf")
    assert_changes(tower, tmp_path / "out.gguf", {"v.blk.0.attn_q.weight": change})
    assert any("last layer" in warning for warning in report.warnings)
    with pytest.raises(lorabake.LorabakeError, match=r"no tensor for .*layers\.10"):
        merge(tower, peft_adapter(tmp_path, {first: (32, 24), further: (32, 24)})[0])
