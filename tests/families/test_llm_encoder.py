"""A language model as a pipeline's text encoder."""

import numpy as np
import pytest

from lorabake import LorabakeError, apply_in_place, apply_lora
from support.command import run, succeed
from support.diffusion_adapters import assert_changed_by, merge
from support.diffusion_models import WIDTH, random_weights, under
from support.files import lora_pair, read_tensors, write_gguf, write_safetensors
from support.language_models import rope
from support.recent_denoisers import anima

QUERY, DENOISER_QUERY = "model.layers.0.self_attn.q_proj.weight", "blocks.0.self_attn.q_proj.weight"
ENCODER = {QUERY: (16, 24), "visual.blocks.0.attn.qkv.weight": (24, 8), "model.embed_tokens.weight": (10, 24)}
HEADS = {"llama.attention.head_count": 2, "llama.attention.head_count_kv": 2}
SPELLINGS = [
    "lora_te_layers_0_self_attn_q_proj",  # kohya
    "lora_te_model_language_model_layers_0_self_attn_q_proj",  # OneTrainer
    "text_encoder.model.layers.0.self_attn.q_proj",
    "text_encoders.qwen3_06b.transformer.model.layers.0.self_attn.q_proj",  # ComfyUI
]


@pytest.fixture
def files(tmp_path):
    """A denoiser, an adapter for it and its text encoder, and the two changes."""
    of_denoiser, first = lora_pair("lora_unet_blocks_0_self_attn_q_proj", WIDTH, WIDTH)
    of_encoder, second = lora_pair(SPELLINGS[0], 16, 24)
    denoiser = write_safetensors(tmp_path / "anima.safetensors", random_weights(anima()))
    return denoiser, write_safetensors(tmp_path / "both.safetensors", of_denoiser | of_encoder), first, second


@pytest.mark.parametrize("module", SPELLINGS)
def test_spellings_in_memory_and_in_an_all_in_one_file(tmp_path, module):
    tensors, product = lora_pair(module, 16, 24)
    tensors |= lora_pair("lora_te_model_visual_blocks_0_attn_qkv", 24, 8)[0]
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)
    weights, prefix = random_weights(ENCODER), "text_encoders.qwen3_06b.transformer."
    expected = weights[QUERY] + product

    _, merged = merge(tmp_path, under("net.", random_weights(anima())) | under(prefix, weights), adapter)
    apply_in_place({"llm": weights}, adapter)

    np.testing.assert_allclose(merged[prefix + QUERY].values, expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(weights[QUERY], expected, rtol=0, atol=1e-6)


def test_advice_leads_to_the_flag_and_a_gguf_gets_llama_cpp_s_row_order(tmp_path, files):
    denoiser, adapter, first, second = files
    base = random_weights({"blk.0.attn_q.weight": (16, 24), "token_embd.weight": (10, 24)})
    given = ["--diffusion-model", denoiser, "--lora", adapter]
    assert "--llm" in succeed(*given, "--dry-run").err
    given += ["--llm", write_gguf(tmp_path / "encoder.gguf", base, "llama", HEADS)]

    succeed(*given, "-o", tmp_path / "merged")
    succeed("verify", *given, "--merged", tmp_path / "merged")

    merged = [read_tensors(tmp_path / "merged" / name) for name in ("anima.safetensors", "encoder.gguf")]
    assert_changed_by(merged[0], random_weights(anima()), {DENOISER_QUERY: first})
    assert_changed_by(merged[1], base, {"blk.0.attn_q.weight": rope(second, 2)})


def test_alone_it_leaves_the_denoiser_s_keys_and_its_tower_s_out(tmp_path):
    base = random_weights({"blk.0.ffn_up.weight": (16, 24), "blk.0.ffn_gate.weight": (16, 24)})
    encoder = write_gguf(tmp_path / "encoder.gguf", base, "qwen2vl")
    tensors, product = lora_pair("lora_te_layers_0_mlp_up_proj", 16, 24)
    tensors |= lora_pair("transformer.layers.0.mlp.gate_proj", 16, 24)[0]
    tensors |= lora_pair("lora_te_model_visual_blocks_0_attn_proj", 8, 8)[0]
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)

    report = apply_lora({"llm": encoder}, adapter, tmp_path / "merged.gguf")

    assert_changed_by(read_tensors(tmp_path / "merged.gguf"), base, {"blk.0.ffn_up.weight": product})
    assert all(any(part in warning for warning in report.warnings) for part in ("denoiser", "tower"))


def test_refusals(tmp_path, files):
    denoiser, adapter, *_ = files
    with pytest.raises(LorabakeError, match="language-model text encoder, but its tensors are those of Anima"):
        apply_lora({"llm": denoiser}, adapter, tmp_path / "merged")
    encoder = write_gguf(tmp_path / "encoder.gguf", random_weights({"blk.0.attn_q.weight": (16, 24)}), "llama", HEADS)

    result = run("--llm", encoder, "--lora", adapter, "--calibrate", "auto", "-o", tmp_path / "merged.gguf")

    assert result.status == 1
    assert "Calibration" in result.err
