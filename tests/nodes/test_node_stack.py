"""The ComfyUI nodes' logic. tests/manual/comfyui_nodes.py runs them in ComfyUI itself."""

import numpy as np
import pytest
from comfyui_lorabake.source import model_source
from comfyui_lorabake.stack import CLIP_PREFIX, MODEL_PREFIX, Lora, bake, save

from lorabake import Blocks, LorabakeError
from support import diffusion_models as models
from support.diffusion_adapters import kohya_pair
from support.files import normal, quantize, read_tensors, write_safetensors

IN_MODEL = f"{MODEL_PREFIX}double_blocks.0.img_attn.qkv.weight"
IN_CLIP = f"{CLIP_PREFIX}clip_l.transformer.text_model.encoder.layers.1.mlp.fc1.weight"
DENOISER = models.random_weights(models.under(MODEL_PREFIX, models.flux1()))
BOTH = DENOISER | models.random_weights(models.under(f"{CLIP_PREFIX}clip_l.transformer.", models.clip()))
FOR_MODEL, MODEL_CHANGE = kohya_pair("lora_unet_double_blocks_0_img_attn_qkv", BOTH[IN_MODEL].shape)
FOR_CLIP, CLIP_CHANGE = kohya_pair("lora_te1_text_model_encoder_layers_1_mlp_fc1", BOTH[IN_CLIP].shape)


@pytest.fixture
def ink(tmp_path):
    return str(write_safetensors(tmp_path / "ink.safetensors", FOR_MODEL | FOR_CLIP))


@pytest.mark.parametrize(("for_model", "for_clip"), [(0.8, 0.8), (-0.5, 1.5), (0, 0.7), (0.7, 0), (0, 0)])
def test_each_part_gets_its_strength_in_memory_and_in_a_checkpoint(tmp_path, ink, for_model, for_clip):
    loras = [Lora(ink, for_model, for_clip), Lora(FOR_MODEL, 0.25, 0)]
    changed, summary = bake(BOTH, {}, loras, False)
    assert changed.keys() == {IN_MODEL, *([IN_CLIP] if for_clip else [])}
    assert "trained_lora: 1 tensors, 100% kept" in summary
    assert "Warning" not in summary

    output = tmp_path / "out.safetensors"
    save(write_safetensors(tmp_path / "base.safetensors", BOTH), True, loras, output, None, False)
    for merged in (BOTH | changed, {name: tensor.values for name, tensor in read_tensors(output).items()}):
        np.testing.assert_allclose(merged[IN_MODEL] - BOTH[IN_MODEL], (for_model + 0.25) * MODEL_CHANGE, atol=1e-6)
        np.testing.assert_allclose(merged[IN_CLIP] - BOTH[IN_CLIP], for_clip * CLIP_CHANGE, atol=1e-6)


@pytest.mark.parametrize("weights", [BOTH, DENOISER])
def test_a_lora_whose_only_part_is_switched_off_is_passed_over(weights):
    assert bake(weights, {}, [Lora(FOR_MODEL, 0, 1)], False) == ({}, "No LoRA is switched on.")


def test_warnings_and_refusals_give_the_nodes_remedies(tmp_path, ink):
    assert bake(DENOISER, {}, [Lora(ink, 1, 0)], False)[1].endswith("To bake them, connect that text encoder to clip.")
    base = write_safetensors(tmp_path / "base.safetensors", DENOISER)
    summary = save(base, False, [Lora(ink, 1, 1)], tmp_path / "out.safetensors", None, False)
    assert summary.startswith("Saved out.safetensors, from base.safetensors.")
    assert summary.endswith("Text encoders are not saved apart.")

    stray = [Lora(FOR_MODEL | kohya_pair("lora_unet_double_blocks_9_img_attn_qkv", (8, 4))[0], 1, 0)]
    with pytest.raises(LorabakeError, match=r"merge the rest with skip_unmatched\.$"):
        bake(BOTH, {}, stray, False)
    assert bake(BOTH, {}, stray, True)[0].keys() == {IN_MODEL}

    coarse = {IN_MODEL: Blocks(quantize(normal(0, 96, 256), "Q3_K"), "Q3_K", (96, 256))}
    light = Lora(kohya_pair("lora_unet_double_blocks_0_img_attn_qkv", (96, 256))[0], 0.003, 0)
    assert 'Use the Save node with merged_type="q8_0"' in bake(coarse, {}, [light], False)[1]


def test_the_source_is_the_loader_at_the_start_of_the_chain():
    nodes = {
        "save": {"inputs": {"model": ["bake", 0]}},
        "bake": {"inputs": {"model": ["loader", 0], "clip": ["checkpoint", 1]}},
        "loader": {"inputs": {"unet_name": "flux.gguf"}},
        "checkpoint": {"inputs": {"ckpt_name": "sdxl.safetensors"}},
        "mix": {"class_type": "ModelMergeSimple", "inputs": {"model1": ["loader", 0], "model2": ["checkpoint", 0]}},
    }
    assert model_source("save", nodes.get) == ("diffusion_models", "flux.gguf")
    assert model_source("checkpoint", nodes.get) == ("checkpoints", "sdxl.safetensors")
    with pytest.raises(ValueError, match="comes from a ModelMergeSimple node"):
        model_source("mix", nodes.get)
