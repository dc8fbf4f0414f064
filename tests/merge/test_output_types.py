"""Choosing tensor types and the container, and importance matrices."""

import json
import re
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import (
    DOWN,
    HF_UP,
    INNER,
    LLAMA_METADATA,
    UP,
    WIDTH,
    gguf_metadata,
    hf_folder,
    hf_tensors,
    llama_gguf,
    refusal,
    safetensors_metadata,
    up_adapter,
    write_dat_matrix,
)

FileType = gguf.LlamaFileType
UNET = "model.diffusion_model."
QUERY = f"{UNET}middle_block.1.transformer_blocks.0.attn1.to_q.weight"
KOHYA_QUERY = "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q"


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def types_of(path):
    return {name: tensor.type for name, tensor in read_tensors(path).items()}


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_mix_keeps_its_types_and_label(tmp_path, type_name):
    base = llama_gguf(tmp_path / "base.gguf", type_name, "Q6_K", **{"general.file_type": int(FileType.MOSTLY_Q4_K_M)})
    adapter, change = up_adapter(
        tmp_path / "style", 5e-4, more=lora_pair("model.layers.0.mlp.down_proj", WIDTH, INNER)[0]
    )
    output = apply_lora(base, adapter, tmp_path / "out.gguf").output
    assert types_of(output) == types_of(base)
    assert gguf_metadata(output)["general.file_type"] == FileType.MOSTLY_Q4_K_M
    assert kept(read_tensors(base)[UP].values, read_tensors(output)[UP].values, change) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("stored", "merged"), [("Q4_K", "F16"), ("Q8_0", "F16"), ("BF16", "BF16"), ("F32", "F32")])
def test_merged_type_f16_gives_the_types_of_llama_export_lora(tmp_path, adapter, stored, merged):
    base = llama_gguf(tmp_path / "base.gguf", stored)
    output = apply_lora(base, adapter, tmp_path / "out.gguf", merged_type="f16").output
    assert types_of(output) == types_of(base) | {UP: merged}


def test_merged_type_never_narrows_and_says_so(tmp_path, adapter):
    report = apply_lora(
        llama_gguf(tmp_path / "base.gguf"), adapter, tmp_path / "o.gguf", type="f16", merged_type="q8_0"
    )
    assert types_of(report.output)[UP] == "F16"
    assert ["only widens" in warning for warning in report.warnings] == [True]


def test_rules_beat_merged_type_which_beats_type(tmp_path, adapter):
    base = llama_gguf(tmp_path / "base.gguf", "F16", **{"general.file_type": int(FileType.MOSTLY_F16)})
    output = apply_lora(base, adapter, tmp_path / "a.gguf", type="q5_K", merged_type="Q8_0").output
    assert types_of(output) == types_of(base) | {"token_embd.weight": "Q5_K", UP: "Q8_0", DOWN: "Q5_K"}
    rules = "norm=q4_0,ffn_=Q4_k,up=f32"
    output = apply_lora(base, adapter, tmp_path / "b.gguf", merged_type="q8_0", tensor_type_rules=rules).output
    assert types_of(output) == types_of(base) | {UP: "Q4_K", DOWN: "Q4_K"}
    assert gguf_metadata(output)["general.file_type"] == FileType.MOSTLY_Q4_K_S


def test_llama_cpp_model_gets_its_fallbacks_and_exclusions(tmp_path, adapter):
    tensors = {
        UP: normal(0, INNER, WIDTH),
        "blk.0.attn_v.weight": normal(1, 8, 96),
        "blk.0.attn_output.weight": normal(2, 8, 40),
        "blk.0.ffn_gate_inp.weight": normal(3, 8, WIDTH),
        "blk.0.ffn_norm.weight": normal(4, WIDTH),
    }
    base = write_gguf(tmp_path / "base.gguf", tensors, metadata=LLAMA_METADATA)
    report = apply_lora(base, adapter, tmp_path / "out.gguf", type="q4_k")
    assert list(types_of(report.output).values()) == ["Q4_K", "Q5_0", "F16", "F32", "F32"]
    assert "rows of 96" in report.warnings[0]


@pytest.mark.parametrize(
    ("mix", "name", "up", "down"),
    [
        ("Q4_K_M", "Q4_K_M", "Q4_K", "Q6_K"),
        ("q3_k_mix", "Q3_K_M", "Q3_K", "Q4_K"),
        ("Q4_0_MIX", "Q4_0", "Q4_0", "Q4_0"),
    ],
)
def test_mix_is_written_labelled_recorded_and_verified(tmp_path, mix, name, up, down):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf", "F16"), up_adapter(tmp_path / "style", 5e-3)
    output = apply_lora(base, adapter, tmp_path / "out.gguf", type=mix).output
    assert types_of(output) == types_of(base) | {"token_embd.weight": "Q6_K", UP: up, DOWN: down}
    metadata = gguf_metadata(output)
    assert metadata["general.file_type"] == FileType[f"MOSTLY_{name}"]
    assert json.loads(metadata["lorabake.merged"])["adapters"][0]["mix"] == name
    result = verify(base, adapter, output)
    assert (result.ok, result.conclusive, set(result.converted)) == (True, True, {"token_embd.weight", DOWN})
    assert not verify(base, adapter, output, strength=2).ok


def test_rules_and_merged_type_apply_on_top_of_a_mix(tmp_path, adapter):
    base = llama_gguf(tmp_path / "base.gguf", "F16")
    options = {"type": "Q4_K_M", "merged_type": "q5_k", "tensor_type_rules": "token_embd=q8_0"}
    output = apply_lora(base, adapter, tmp_path / "out.gguf", **options).output
    assert types_of(output) == types_of(base) | {"token_embd.weight": "Q8_0", UP: "Q5_K", DOWN: "Q6_K"}


def test_mix_is_for_language_models_in_gguf(tmp_path, adapter, checkpoint):
    assert 'type="q4_k"' in refusal(tmp_path, "unsupported", *checkpoint[:2], type="Q4_K_M")
    assert apply_lora(*checkpoint[:2], tmp_path / "sd.gguf", type="q4_k").adapters[0].verdict == "present"
    assert "convert_hf_to_gguf.py" in refusal(
        tmp_path, "unsupported", hf_folder(tmp_path / "a"), adapter, type="Q4_K_M"
    )


@pytest.fixture
def checkpoint(tmp_path):
    shapes = {
        QUERY: (64, 64),
        f"{UNET}middle_block.1.transformer_blocks.0.attn1.to_k.weight": (64, 64),
        f"{UNET}middle_block.1.transformer_blocks.0.attn1.to_q.bias": (64,),
        f"{UNET}middle_block.1.norm.weight": (64,),
        f"{UNET}time_embed.0.weight": (64, 64),
        f"{UNET}input_blocks.0.0.weight": (32, 4, 3, 3),
    }
    tensors = {name: normal(seed, *shape).astype(np.float16) for seed, (name, shape) in enumerate(shapes.items())}
    factors, change = lora_pair(KOHYA_QUERY, 64, 64, deviation=0.05)
    base = write_safetensors(tmp_path / "sd.safetensors", tensors, {"modelspec.title": "Dream"})
    return base, write_safetensors(tmp_path / "lcm.safetensors", factors), tensors, change


def test_float_checkpoint_becomes_a_quantized_gguf_rounded_once(tmp_path, checkpoint, monkeypatch):
    base, adapter, tensors, change = checkpoint
    monkeypatch.chdir(tmp_path)
    output = apply_lora(base, adapter, type="q4_0", rounding="nearest").output
    assert output.name == "sd-lcm.gguf"
    merged = read_tensors(output)
    assert {name for name, tensor in merged.items() if tensor.type != "F16"} == {QUERY, QUERY.replace("to_q", "to_k")}
    assert {name: t.values.shape for name, t in merged.items()} == {name: t.shape for name, t in tensors.items()}
    exact = (tensors[QUERY] + change).astype(np.float32)
    theirs = gguf.dequantize(gguf.quantize(exact, gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0)
    assert np.linalg.norm(merged[QUERY].values - exact) <= 1.001 * np.linalg.norm(theirs - exact)
    metadata = gguf_metadata(output)
    assert (metadata["general.file_type"], metadata["modelspec.title"]) == (FileType.MOSTLY_Q4_0, "Dream")
    assert all(isinstance(value, str | int) for value in metadata.values()), "stable-diffusion.cpp trips over arrays"


def test_diffusion_gguf_becomes_safetensors_in_its_logical_shapes(tmp_path, checkpoint):
    _, adapter, tensors, change = checkpoint
    convolution = f"{UNET}input_blocks.1.0.in_layers.2.weight"
    stored = {QUERY: (tensors[QUERY], "Q8_0"), convolution: (normal(9, 9, 256), "Q4_K"), "x.bias": normal(8, 4)}
    base = write_gguf(tmp_path / "sd.gguf", stored, "sd1", {f"comfy.gguf.orig_shape.{convolution}": [16, 16, 3, 3]})
    output = apply_lora(base, adapter, tmp_path / "out.safetensors").output
    before, after = read_tensors(base), read_tensors(output)
    assert types_of(output) == {QUERY: "F16", convolution: "F16", "x.bias": "F32"}
    np.testing.assert_allclose(after[QUERY].values, before[QUERY].values + change, rtol=2**-10, atol=1e-7)
    np.testing.assert_allclose(after[convolution].values, before[convolution].values.reshape(16, 16, 3, 3), atol=1e-4)
    assert safetensors_metadata(output)["format"] == "pt"


def test_five_axes_that_sd_cpp_folded_come_back_in_safetensors(tmp_path):
    patch = normal(0, 32, 16, 1, 2, 2)
    tensors = {"patch_embedding.weight": patch.reshape(-1, 1, 2, 2), "patch_embedding.bias": normal(1, 32)}
    tensors |= {"head.modulation": normal(2, 2, 32), "blocks.0.self_attn.q.weight": normal(3, 32, 32)}
    adapter = write_safetensors(tmp_path / "a.sft", lora_pair("blocks.0.self_attn.q", 32, 32)[0])
    output = apply_lora(write_gguf(tmp_path / "wan.gguf", tensors, None), adapter, tmp_path / "out.safetensors").output
    np.testing.assert_array_equal(read_tensors(output)["patch_embedding.weight"].values, patch)


def test_conversions_that_are_not_ours(tmp_path, adapter, checkpoint):
    folder = hf_folder(tmp_path / "base")
    assert "convert_hf_to_gguf.py" in refusal(tmp_path, "unsupported", folder, adapter)
    assert "convert_hf_to_gguf.py" in refusal(tmp_path, "unsupported", folder, adapter, "out", type="q8_0")
    lone = write_safetensors(tmp_path / "lone.safetensors", hf_tensors())
    assert "convert_hf_to_gguf.py" in refusal(tmp_path, "unsupported", lone, adapter)
    assert ".gguf" in refusal(tmp_path, "unsupported", llama_gguf(tmp_path / "a.gguf"), adapter, "out.safetensors")
    assert ".gguf" in refusal(tmp_path, "invalid_argument", *checkpoint[:2], "out.safetensors", type="q4_0")


def test_config_never_asks_for_a_type_that_would_round_the_merge_away(tmp_path, adapter):
    base = hf_folder(tmp_path / "base", dtype="float32")
    output = apply_lora(base, adapter, tmp_path / "out", tensor_type_rules="down_proj=f16").output
    assert types_of(output / "model.safetensors")["model.layers.0.mlp.down_proj.weight"] == "F16"
    assert json.loads((output / "config.json").read_text())["dtype"] == "float32"


def test_widened_folder_says_so_in_its_config_and_index(tmp_path, adapter):
    tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in hf_tensors().items()}
    base = hf_folder(tmp_path / "base", shards=2, tensors=tensors, dtype="bfloat16")
    output = apply_lora(base, adapter, tmp_path / "out", merged_type="f32").output
    assert types_of(output / "model-00002-of-00002.safetensors")[f"{HF_UP}.weight"] == "F32"
    assert json.loads((output / "config.json").read_text())["dtype"] == "float32"
    size = json.loads((output / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
    assert size == sum(values.nbytes for values in tensors.values()) + 2 * INNER * WIDTH


@pytest.mark.parametrize("type_name", ["TQ2_0", "IQ3_XXS"])
def test_coarse_type_is_refused_with_a_merged_type_that_works(tmp_path, type_name):
    base, (adapter, change) = llama_gguf(tmp_path / "base.gguf", type_name, "Q8_0"), up_adapter(tmp_path / "style")
    message = refusal(tmp_path, "adapter_lost", base, adapter)
    cost, wider = re.search(r'which adds ([\d.]+) MB.*merged_type="(\w+)"', message).groups()
    output = apply_lora(base, adapter, tmp_path / "out.gguf", merged_type=wider).output
    assert (output.stat().st_size - base.stat().st_size) / 1e6 == pytest.approx(float(cost), abs=0.006)
    assert kept(read_tensors(base)[UP].values, read_tensors(output)[UP].values, change) == pytest.approx(1, abs=0.2)
    assert "no stochastic" in refusal(tmp_path, "unsupported", base, adapter, "x.gguf", rounding="stochastic")


def test_coarse_type_takes_a_change_that_is_large_enough(tmp_path):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf", "TQ2_0"), up_adapter(tmp_path / "style", rms=0.2)
    assert apply_lora(base, adapter, tmp_path / "out.gguf").adapters[0].verdict == "present"


def write_gguf_matrix(path, entries, tokens=50):
    tensors = {f"{name}.in_sum2": (values * tokens).reshape(1, -1) for name, values in entries.items()}
    tensors |= {f"{name}.counts": np.full((1, 1), tokens, np.float32) for name in entries}
    return write_gguf(path, tensors, None, {"general.type": "imatrix"})


def test_both_forms_of_importance_matrix_steer_the_quantizer_alike(tmp_path):
    base, (adapter, change) = llama_gguf(tmp_path / "base.gguf", "F32"), up_adapter(tmp_path / "style")
    importance = np.where(np.arange(WIDTH) % 32 == 0, 1024, 1).astype(np.float32)
    matrices = [
        None,
        write_gguf_matrix(tmp_path / "m", {UP: importance}),
        write_dat_matrix(tmp_path / "d", {UP: importance}),
    ]
    options = {"tensor_type_rules": "ffn_up=q4_k", "overwrite": True}
    plain, new, old = (
        read_tensors(apply_lora(base, adapter, tmp_path / "o", imatrix=m, **options).output)[UP] for m in matrices
    )
    assert new.data == old.data
    exact = read_tensors(base)[UP].values + change
    assert np.std((new.values - exact)[:, ::32]) < 0.7 * np.std((plain.values - exact)[:, ::32])


@pytest.mark.parametrize("write", [write_gguf_matrix, write_dat_matrix])
def test_importance_matrix_that_does_not_fit(tmp_path, adapter, write):
    base, path, ones = llama_gguf(tmp_path / "base.gguf"), tmp_path / "matrix", np.ones(WIDTH, np.float32)
    assert "matrix" in refusal(tmp_path, "not_found", base, adapter, imatrix=path)
    assert "96 values" in refusal(tmp_path, "wrong_model", base, adapter, imatrix=write(path, {UP: ones[:96]}))
    assert "no entry" in refusal(tmp_path, "wrong_model", base, adapter, imatrix=write(path, {"other": ones}))
    assert UP in refusal(tmp_path, "not_finite", base, adapter, imatrix=write(path, {UP: ones * np.nan}))


@pytest.mark.parametrize("content", [b"", b"some text, long enough", struct.pack("<ii", 2**31 - 1, -5), None])
def test_file_that_is_no_importance_matrix(tmp_path, adapter, content):
    base = llama_gguf(tmp_path / "base.gguf")
    (tmp_path / "matrix").write_bytes(base.read_bytes() if content is None else content)
    assert "llama-imatrix" in refusal(tmp_path, "invalid_file", base, adapter, imatrix=tmp_path / "matrix")


def test_type_that_needs_an_importance_matrix(tmp_path, adapter):
    base = llama_gguf(tmp_path / "base.gguf", "F16")
    assert "imatrix=" in refusal(tmp_path, "unsupported", base, adapter, type="iq2_xxs")
