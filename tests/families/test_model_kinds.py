"""The one answer to what kind a model is, and that layouts, output formats and arrays all follow it."""

import numpy as np
import pytest

import lorabake
from lorabake import _core
from lorabake._models.view import ModelView
from support import diffusion_models
from support.files import write_gguf
from support.language_models import assert_changes, gguf_model, merge, peft_adapter, weights
from support.resident import assert_refused

LLAMA = {"general.architecture": "llama"}
CLIP = {"general.architecture": "clip"}
TRAINED = "model.layers.0.mlp.up_proj.weight"
T5_QUERY = "encoder.block.0.layer.0.SelfAttention.q"


def view_of(file_format, name, metadata=None, config=None, role="model"):
    tensors = {name: _core.Tensor(name, "F32", (2, 3), _core.Source.memory(bytes(24)))}
    return ModelView(role, "model", file_format, tensors, metadata or {}, config or {})


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.weight", "token_embd.weight", "enc.blk.0.attn_q.weight", "v.sam.blk.0.x", "a.proj_blk.0.x"]
)
def test_names_that_only_llama_cpp_has_need_no_metadata(name):
    assert view_of("gguf", name).kind == view_of("memory", name).kind == "llama.cpp"
    assert view_of("gguf", name).llama_cpp_architecture is None
    assert view_of("gguf", name, LLAMA).llama_cpp_architecture == "llama"
    assert view_of("safetensors", name, LLAMA).kind == "other"


@pytest.mark.parametrize("name", ["output.weight", "mm.0.weight", "v.patch_embd.weight", "resampler.query"])
def test_names_that_trainers_have_too_need_an_architecture(name):
    assert view_of("gguf", name, CLIP).kind == "llama.cpp"
    assert view_of("gguf", name).kind == view_of("memory", name).kind == "other"


@pytest.mark.parametrize(
    ("name", "metadata"),
    [(TRAINED, LLAMA | {"llama.block_count": 1}), ("text_model.final_layer_norm.weight", CLIP), ("up.blk.0.x", LLAMA)],
)
def test_metadata_alone_does_not_make_a_model_llama_cpps(name, metadata):
    view = view_of("gguf", name, metadata)
    assert (view.kind, view.llama_cpp_architecture) == ("other", None)


@pytest.mark.parametrize(
    ("name", "config", "role", "kind"),
    [
        (TRAINED, {}, "model", "transformers"),
        ("x.weight", {"model_type": "vit"}, "model", "transformers"),
        ("x.weight", {"model_type": "vit"}, "mmproj", "transformers"),
        ("x.weight", {"model_type": "t5"}, "t5xxl", "other"),
        ("x.weight", {"model_type": "t2v", "_class_name": "WanModel"}, "model", "other"),
        ("x.weight", {}, "model", "other"),
    ],
)
def test_a_checkpoint_of_transformers_shows_in_its_config_or_its_names(name, config, role, kind):
    assert view_of("safetensors", name, config=config, role=role).kind == kind


def test_a_denoiser_with_a_block_count_is_a_denoiser(tmp_path):
    base = gguf_model(tmp_path, diffusion_models.flux1(), "flux", block_count=2)
    adapter, (change,) = peft_adapter(tmp_path, {"transformer_blocks.0.ff.net.2": (32, 128)})
    assert_changes(base, merge(base, adapter), {"double_blocks.0.img_mlp.2.weight": change})


def test_a_text_encoder_of_the_architecture_clip_is_no_mmproj(tmp_path):
    base = gguf_model(tmp_path, diffusion_models.clip(), "clip")
    adapter, (change,) = peft_adapter(tmp_path, {"transformer.resblocks.0.mlp.c_fc": (128, 32)})
    assert_changes(base, merge(base, adapter), {"text_model.encoder.layers.0.mlp.fc1.weight": change})


def test_an_mmproj_without_blocks_cannot_become_safetensors(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", weights({"mm.0.weight": (8, 6)}), "clip", {"clip.projector_type": "mlp"})
    adapter, _ = peft_adapter(tmp_path, {"multi_modal_projector.linear_1": (8, 6)})
    with pytest.raises(lorabake.LorabakeError, match=r"llama\.cpp's tensor names"):
        lorabake.apply_lora(base, adapter, tmp_path / "merged.safetensors")


def test_a_config_names_the_architecture_of_an_encoders_arrays(tmp_path):
    arrays = weights({"enc.blk.0.attn_q.weight": (48, 32), "dec.blk.0.attn_q.weight": (48, 32)})
    before = arrays["enc.blk.0.attn_q.weight"].copy()
    adapter, (change,) = peft_adapter(tmp_path, {T5_QUERY: (48, 32)})
    lorabake.apply_in_place(arrays, adapter, config={"model_type": "t5"})
    np.testing.assert_allclose(arrays["enc.blk.0.attn_q.weight"], before + change, rtol=0, atol=1e-6)


def test_a_config_does_not_stand_in_for_a_towers_metadata(tmp_path):
    arrays = weights({"v.blk.0.attn_q.weight": (8, 6)})
    adapter, _ = peft_adapter(tmp_path, {"vision_model.encoder.layers.0.self_attn.q_proj": (8, 6)})
    assert_refused(arrays, adapter, "wrong_model", "metadata", config={"model_type": "gemma3"})
