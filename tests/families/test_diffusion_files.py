"""GGUFs as stable-diffusion.cpp and ComfyUI-GGUF write them, and what users bake into them."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import lorabake
from lorabake import LorabakeError
from support.diffusion_adapters import assert_changed_by, kohya_pair, merge
from support.diffusion_models import layer, random_weights, under
from support.files import in_rows, kept, lora_pair, normal, quantize, read_tensors, write_gguf, write_safetensors

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
CONVOLUTION = "input_blocks.1.0.in_layers.2.weight"


def write_comfy(path, name, stored, shape):
    """`add_array` writes Python's integers as INT32, the one type that ComfyUI-GGUF accepts here."""
    return write_gguf(path, {name: stored}, "sd1", {ORIGINAL_SHAPE + name: list(shape)})


def field(path, key):
    found = gguf.GGUFReader(path).fields[key]
    return found.types, found.contents()


def test_reshaped_tensor_is_merged_in_its_true_shape(tmp_path):
    stored = normal(0, 9, 256)
    model = write_comfy(tmp_path / "sd1.gguf", CONVOLUTION, stored, (32, 8, 3, 3))
    adapter, change = kohya_pair("lora_unet_down_blocks_0_resnets_0_conv1", (32, 8, 3, 3))

    report, merged = merge(tmp_path, model, adapter)

    assert_changed_by(merged, {CONVOLUTION: stored}, {CONVOLUTION: change})
    assert field(report.output, ORIGINAL_SHAPE + CONVOLUTION) == field(model, ORIGINAL_SHAPE + CONVOLUTION)


def test_quantized_blocks_may_straddle_the_true_rows(tmp_path):
    model = write_comfy(
        tmp_path / "sd1.gguf", CONVOLUTION, (normal(0, 225, 256, deviation=0.2), "Q4_K"), (160, 40, 3, 3)
    )
    adapter, change = kohya_pair("lora_unet_input_blocks_1_0_in_layers_2", (160, 40, 3, 3))

    merged = merge(tmp_path, model, adapter)[1][CONVOLUTION]

    assert (merged.type, merged.values.shape) == ("Q4_K", (225, 256))
    assert kept(read_tensors(model)[CONVOLUTION].values, merged.values, change) == pytest.approx(1, abs=0.1)


def test_adapter_in_the_stored_shape_of_a_reshaped_tensor_is_refused(tmp_path):
    model = write_comfy(tmp_path / "sd1.gguf", CONVOLUTION, normal(0, 9, 256), (32, 8, 3, 3))

    with pytest.raises(LorabakeError) as refusal:
        merge(tmp_path, model, lora_pair("input_blocks.1.0.in_layers.2", 9, 256)[0])

    assert refusal.value.code == "shape_mismatch"


@pytest.mark.parametrize("shape", [(32, 8, 3), (-32, -72)])
def test_impossible_recorded_shape_is_refused(tmp_path, shape):
    model = write_comfy(tmp_path / "sd1.gguf", CONVOLUTION, normal(0, 9, 256), shape)

    with pytest.raises(LorabakeError, match="orig_shape") as refusal:
        merge(tmp_path, model, lora_pair("input_blocks.1.0.in_layers.2", 32, 72)[0])

    assert refusal.value.code == "invalid_file"


@pytest.mark.parametrize(
    ("architecture", "prefix", "embedding", "modulation"),
    [("wan", "", (32, 4, 1, 2, 2), (1, 6, 32)), (None, "model.diffusion_model.", (128, 1, 2, 2), (6, 32))],
    ids=["ComfyUI-GGUF keeps the axes", "stable-diffusion.cpp folds and drops them"],
)
def test_five_axes_and_leading_axes_of_size_one(tmp_path, architecture, prefix, embedding, modulation):
    shapes = {"patch_embedding.weight": embedding, "patch_embedding.bias": (32,), "blocks.0.modulation": modulation}
    base = under(prefix, random_weights(shapes))
    adapter, change = kohya_pair("diffusion_model.patch_embedding", (32, 4, 1, 2, 2))
    shift = normal(1, 1, 6, 32)
    model = write_gguf(tmp_path / "wan.gguf", base, architecture)

    report, merged = merge(tmp_path, model, adapter | {"diffusion_model.blocks.0.diff_m": shift})

    assert_changed_by(merged, base, under(prefix, {"patch_embedding.weight": change, "blocks.0.modulation": shift}))
    # stable-diffusion.cpp's reader for files with five axes cannot parse arrays.
    fields = gguf.GGUFReader(report.output).fields
    assert not any(gguf.GGUFValueType.ARRAY in entry.types for entry in fields.values())
    assert ("general.architecture" in fields) == (architecture is not None)


def test_long_names_and_projections_stored_as_convolutions(tmp_path):
    prefix = "model.diffusion_model.output_blocks.2.1."
    base = under(
        prefix,
        random_weights({"proj_in.weight": (16, 16, 1, 1), "transformer_blocks.9.attn2.to_out.0.weight": (16, 24)}),
    )
    first, first_change = kohya_pair("lora_unet_output_blocks_2_1_proj_in", (16, 16))
    second, second_change = kohya_pair("unet.up_blocks.0.attentions.2.transformer_blocks.9.attn2.to_out.0", (16, 24))

    _, merged = merge(tmp_path, write_gguf(tmp_path / "sdxl.gguf", base, None), first | second)

    assert max(map(len, merged)) > 63
    assert_changed_by(merged, base, dict(zip(base, [first_change, second_change], strict=True)))


def test_quantized_norm_takes_a_difference(tmp_path):
    name = "blocks.0.self_attn.norm_q.weight"
    tensors = {name: (1 + normal(0, 256), "Q8_0"), "blocks.0.self_attn.q.weight": normal(1, 8, 8)}
    model, change = write_gguf(tmp_path / "wan.gguf", tensors, None), normal(2, 256, deviation=0.1)

    merged = merge(tmp_path, model, {"diffusion_model.blocks.0.self_attn.norm_q.diff": change})[1][name]

    assert merged.type == "Q8_0"
    np.testing.assert_allclose(merged.values, read_tensors(model)[name].values + change, atol=0.012)


def test_split_key_leaves_the_other_blocks_of_a_quantized_weight_alone(tmp_path):
    name = "double_blocks.0.img_attn.qkv.weight"
    model = write_gguf(tmp_path / "flux.gguf", {name: (normal(0, 768, 256), "Q4_K")}, "flux")
    adapter, change = lora_pair("transformer.transformer_blocks.0.attn.to_k", 256, 256)

    after, before = merge(tmp_path, model, adapter)[1][name], read_tensors(model)[name]

    third = len(before.data) // 3
    assert (after.data[:third], after.data[-third:]) == (before.data[:third], before.data[-third:])
    assert kept(before.values, after.values, in_rows(change, 256, 768)) == pytest.approx(1, abs=0.1)


def test_swapped_halves_of_a_quantized_weight(tmp_path):
    name = "final_layer.adaLN_modulation.1.weight"
    tensors = {name: (normal(0, 512, 256), "Q4_K"), "double_blocks.0.img_attn.proj.weight": normal(1, 8, 8)}
    model = write_gguf(tmp_path / "flux.gguf", tensors, "flux")
    adapter, change = lora_pair("transformer.norm_out.linear", 512, 256)

    after, before = merge(tmp_path, model, adapter)[1][name].values, read_tensors(model)[name].values

    assert kept(before, after, np.roll(change, 256, axis=0)) == pytest.approx(1, abs=0.1)


def test_flux_control_widens_a_tensor_of_a_gguf(tmp_path):
    base = random_weights({"img_in.weight": (32, 64), "double_blocks.0.img_attn.proj.weight": (32, 32)})
    adapter, change = lora_pair("transformer.x_embedder", 32, 128)

    _, merged = merge(tmp_path, write_gguf(tmp_path / "flux.gguf", base, "flux"), adapter)

    widened = base | {"img_in.weight": np.pad(base["img_in.weight"], [(0, 0), (0, 64)])}
    assert_changed_by(merged, widened, {"img_in.weight": change})


def test_split_key_on_a_scaled_fp8_checkpoint(tmp_path):
    module = "model.diffusion_model.double_blocks.0.img_attn.qkv"
    codes = normal(0, 384, 128, deviation=20).astype(ml_dtypes.float8_e4m3fn)
    marker = {"model.diffusion_model.scaled_fp8": np.zeros(0, ml_dtypes.float8_e4m3fn)}
    base = marker | {f"{module}.weight": codes, f"{module}.scale_weight": np.float32(0.001)}
    adapter, change = lora_pair("transformer.transformer_blocks.0.attn.to_v", 128, 128)

    _, merged = merge(tmp_path, base, adapter)

    after = merged[f"{module}.weight"].values * merged[f"{module}.scale_weight"].values
    assert merged.keys() == base.keys()
    assert kept(codes.astype(float) * 0.001, after, in_rows(change, 256, 384)) == pytest.approx(1, abs=0.05)


def test_adding_and_quantizing_in_one_step_rounds_once(tmp_path):
    name = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q.weight"
    base = normal(0, 64, 64).astype(np.float16)
    model = write_safetensors(tmp_path / "sd1.safetensors", {name: base})
    pair, change = kohya_pair("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q", (64, 64))

    lorabake.apply_lora(
        model, write_safetensors(tmp_path / "lcm.safetensors", pair), tmp_path / "out.gguf", type="q4_0"
    )

    merged, exact = read_tensors(tmp_path / "out.gguf")[name], base + change
    rounded_once = gguf.dequantize(quantize(exact, "Q4_0"), gguf.GGMLQuantizationType.Q4_0)
    assert merged.type == "Q4_0"
    assert np.linalg.norm(merged.values - exact) <= 1.01 * np.linalg.norm(rounded_once - exact)


def test_baking_keeps_names_shapes_metadata_and_other_tensors(tmp_path):
    touched = "double_blocks.0.img_attn.proj.weight"
    tensors = {
        touched: (normal(0, 32, 64), "Q8_0"),
        "double_blocks.0.img_attn.proj.bias": normal(1, 32),
        "double_blocks.0.txt_attn.proj.weight": (normal(2, 32, 64), "Q8_0"),
    }
    metadata = {"general.file_type": 7, "general.quantization_version": 2}
    model = write_gguf(tmp_path / "flux.gguf", tensors, "flux", metadata)

    report, merged = merge(tmp_path, model, kohya_pair("lora_unet_double_blocks_0_img_attn_proj", (32, 64))[0])

    before = read_tensors(model)
    assert [(name, t.type, t.values.shape) for name, t in merged.items()] == [
        (name, t.type, t.values.shape) for name, t in before.items()
    ]
    assert [name for name in before if merged[name].data != before[name].data] == [touched]
    for key in ("general.architecture", *metadata):
        assert field(report.output, key) == field(model, key)


def test_two_bit_wan_is_merged_on_logical_shapes(tmp_path):
    name = "blocks.0.self_attn.q.weight"
    model = write_gguf(tmp_path / "wan.gguf", {name: (normal(0, 256, 256), "Q2_K")}, "wan")
    adapter, change = lora_pair("diffusion_model.blocks.0.self_attn.q", 256, 256, deviation=0.04)

    merged = merge(tmp_path, model, adapter)[1][name]

    assert (merged.type, len(merged.data)) == ("Q2_K", 256 * 84)
    assert kept(read_tensors(model)[name].values, merged.values, change) == pytest.approx(1, abs=0.15)


def test_all_in_one_checkpoint_keeps_everything(tmp_path):
    base = random_weights(layer("model.diffusion_model.x", 8, 16) | layer("vae.decoder.y", 8, 16))
    model = write_safetensors(tmp_path / "all.safetensors", base, {"modelspec.title": "all in one"})
    adapter, change = kohya_pair("lora_unet_x", (8, 16))

    report, merged = merge(tmp_path, model, adapter)

    assert_changed_by(merged, base, {"model.diffusion_model.x.weight": change})
    assert safe_open(report.output, "numpy").metadata()["modelspec.title"] == "all in one"


def test_four_adapters_are_summed_and_rounded_once(tmp_path):
    name = "double_blocks.0.img_attn.proj.weight"
    model = write_gguf(tmp_path / "flux.gguf", {name: (normal(0, 256, 256), "Q8_0")}, "flux")
    pairs = [lora_pair("double_blocks.0.img_attn.proj", 256, 256, rank, seed=rank) for rank in (2, 4, 8, 16)]
    adapters = [write_safetensors(tmp_path / f"{index}.safetensors", pair) for index, (pair, _) in enumerate(pairs)]

    merged = merge(tmp_path, model, adapters, rounding="nearest")[1]

    exact = read_tensors(model)[name].values + sum(change for _, change in pairs)
    rounded_once = gguf.dequantize(quantize(exact, "Q8_0"), gguf.GGMLQuantizationType.Q8_0)
    assert [(key, tensor.type) for key, tensor in merged.items()] == [(name, "Q8_0")]
    assert np.linalg.norm(merged[name].values - exact) <= 1.01 * np.linalg.norm(rounded_once - exact)


def test_rank_one_adapter_leaves_no_tensor_behind(tmp_path):
    name = "single_blocks.0.linear2.weight"
    model = write_gguf(tmp_path / "flux.gguf", {name: (normal(0, 64, 320), "Q4_0")}, "flux")
    adapter, change = kohya_pair("lora_unet_single_blocks_0_linear2", (64, 320), rank=1, alpha=0.2)

    merged, before = merge(tmp_path, model, adapter)[1], read_tensors(model)[name]

    assert [(key, len(tensor.data)) for key, tensor in merged.items()] == [(name, len(before.data))]
    assert kept(before.values, merged[name].values, change) == pytest.approx(1, abs=0.1)
