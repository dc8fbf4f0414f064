"""fp8 with scales beside it, and the quantization schemes that are refused."""

import json

import ml_dtypes
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import (
    HF_UP,
    INNER,
    LLAMA_METADATA,
    UP,
    WIDTH,
    hf_folder,
    hf_tensors,
    llama_gguf,
    refusal,
    up_adapter,
)

FP8 = ml_dtypes.float8_e4m3fn
MODULE, OTHER = "double_blocks.0.img_mlp.0", "double_blocks.0.img_mlp.2"
ROWS, COLUMNS = 192, 256


def note(**settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def scaled(values, block):
    """fp8 values and the scale of each block, which puts the block's largest value at 448."""
    counts = [-(-size // side) for size, side in zip(values.shape, block, strict=True)]
    padded = np.zeros(np.multiply(counts, block))
    padded[: values.shape[0], : values.shape[1]] = values
    scale = (np.abs(padded).reshape(counts[0], block[0], counts[1], block[1]).max((1, 3)) / 448).astype(np.float32)
    return (values / spread(scale, block, values.shape)).astype(FP8), scale


def spread(scale, block, shape):
    grid = np.reshape(scale, (-(-shape[0] // block[0]), -1))
    return np.kron(grid, np.ones(block))[: shape[0], : shape[1]]


CONVENTIONS = {
    "ComfyUI, older": ("scale_weight", (ROWS, COLUMNS), (), {"scaled_fp8": np.zeros(0, FP8)}),
    "ComfyUI, newer": ("weight_scale", (ROWS, COLUMNS), (), {f"{MODULE}.comfy_quant": note(format="float8_e4m3fn")}),
    "musubi, rows": ("scale_weight", (1, COLUMNS), (ROWS, 1), {}),
    "musubi, blocks": ("scale_weight", (1, 64), (ROWS, 4, 1), {}),
}


def checkpoint(tmp_path, convention):
    ending, block, shape, extra = CONVENTIONS[convention]
    tensors = {f"{MODULE}.input_scale": np.array(0.5, np.float32), **extra}
    for seed, module in enumerate((MODULE, OTHER)):
        values, scale = scaled(normal(seed, ROWS, COLUMNS), block)
        tensors |= {f"{module}.weight": values, f"{module}.{ending}": scale.reshape(shape)}
    return write_safetensors(tmp_path / "base.safetensors", tensors)


def real(tensors, convention, module=MODULE):
    ending, block, *_ = CONVENTIONS[convention]
    return tensors[f"{module}.weight"].values * spread(tensors[f"{module}.{ending}"].values, block, (ROWS, COLUMNS))


def flux_adapter(tmp_path, deviation):
    factors, change = lora_pair(f"diffusion_model.{MODULE}", ROWS, COLUMNS, deviation=deviation)
    return write_safetensors(tmp_path / "ink.safetensors", factors), change


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_large_change_raises_scales_by_powers_of_two_and_is_not_clipped(tmp_path, convention):
    base, (adapter, change) = checkpoint(tmp_path, convention), flux_adapter(tmp_path, 0.2)
    output = apply_lora(base, adapter, tmp_path / "out.safetensors", rounding="nearest").output
    before, after = read_tensors(base), read_tensors(output)
    scale = f"{MODULE}.{CONVENTIONS[convention][0]}"
    assert {name for name in before if before[name].data != after[name].data} == {f"{MODULE}.weight", scale}
    exponents = np.log2(after[scale].values / before[scale].values)
    assert np.array_equal(exponents, np.abs(exponents.round()))
    np.testing.assert_allclose(real(after, convention), real(before, convention) + change, rtol=2**-4, atol=1e-5)
    assert verify(base, adapter, output).ok


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_light_change_is_kept(tmp_path, convention):
    base, (adapter, change) = checkpoint(tmp_path, convention), flux_adapter(tmp_path, 0.007)
    output = apply_lora(base, adapter, tmp_path / "out.safetensors").output
    before, after = (real(read_tensors(path), convention) for path in (base, output))
    assert kept(before, after, change) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(("name", "options"), [("out.gguf", {}), ("out.safetensors", {"type": "f16"})])
def test_widening_writes_real_values_and_drops_the_scaling(tmp_path, name, options):
    base, (adapter, change) = checkpoint(tmp_path, "ComfyUI, newer"), flux_adapter(tmp_path, 0.05)
    output = apply_lora(base, adapter, tmp_path / name, **options).output
    before, after = read_tensors(base), read_tensors(output)
    assert {name: tensor.type for name, tensor in after.items()} == {f"{m}.weight": "F16" for m in (MODULE, OTHER)}
    for module, added in ((MODULE, change), (OTHER, 0)):
        expected = real(before, "ComfyUI, newer", module) + added
        np.testing.assert_allclose(after[f"{module}.weight"].values, expected, rtol=2**-10, atol=1e-7)
    assert verify(base, adapter, output).ok


def test_widening_only_some_scaled_weights_is_refused(tmp_path):
    base, (adapter, _) = checkpoint(tmp_path, "ComfyUI, older"), flux_adapter(tmp_path, 0.05)
    assert 'type="bf16"' in refusal(tmp_path, "unsupported", base, adapter, "out.safetensors", merged_type="bf16")


def test_blocks_of_the_config_may_be_cut_short(tmp_path):
    block = (96, 160)
    values, scale = scaled(normal(3, INNER, WIDTH), block)
    tensors = hf_tensors() | {f"{HF_UP}.weight": values, f"{HF_UP}.weight_scale_inv": scale}
    settings = {"quant_method": "fp8", "weight_block_size": block}
    base = hf_folder(tmp_path / "base", tensors=tensors, quantization_config=settings)
    adapter, change = up_adapter(tmp_path / "style", rms=0.05)
    after = read_tensors(apply_lora(base, adapter, tmp_path / "out", rounding="nearest").output / "model.safetensors")
    merged = after[f"{HF_UP}.weight"].values * spread(after[f"{HF_UP}.weight_scale_inv"].values, block, values.shape)
    expected = values.astype(np.float64) * spread(scale, block, values.shape) + change
    np.testing.assert_allclose(merged, expected, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize("type_name", ["F16", "NVFP4"])
def test_scale_beside_a_gguf_weight_divides_the_change(tmp_path, type_name):
    tensors = {UP: (normal(0, INNER, WIDTH, deviation=2), type_name), "blk.0.ffn_up.scale": np.float32([0.01])}
    base = write_gguf(tmp_path / "base.gguf", tensors, metadata=LLAMA_METADATA)
    adapter, change = up_adapter(tmp_path / "style", rms=1e-3)
    before, after = read_tensors(base), read_tensors(apply_lora(base, adapter, tmp_path / "out.gguf").output)
    assert kept(before[UP].values, after[UP].values, change / 0.01) == pytest.approx(1, abs=0.1)
    assert after["blk.0.ffn_up.scale"].data == before["blk.0.ffn_up.scale"].data


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({"x.qweight": np.zeros((2, 2), np.int32), "x.g_idx": np.zeros(2, np.int32)}, {}, "GPTQ"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"x.weight": np.zeros((2, 1), np.uint8), "x.weight.absmax": normal(0, 2)}, {}, "bitsandbytes"),
        ({"x.weight": np.zeros((2, 1), np.uint32), "x.scales": normal(0, 2)}, {"quantization": {"bits": 4}}, "MLX"),
        ({}, {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}, "rotated"),
        ({f"{HF_UP}.comfy_quant": note(format="int8_tensorwise", convrot=True)}, {}, "not a matrix of I8"),
        ({f"{HF_UP}.comfy_quant": note(format="nvfp4")}, {}, "nvfp4"),
        ({f"{HF_UP}.weight_scale": normal(0, 1), f"{HF_UP}.weight_scale_2": normal(0, 1)}, {}, "weight_scale_2"),
        ({f"{HF_UP}.weight_scale": normal(0, 7)}, {}, "no known scaling"),
        ({f"{HF_UP}.weight": np.zeros((INNER, WIDTH), FP8)}, {"quantization_config": {"quant_method": "fp8"}}, "find"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, tensors, config, named):
    base = hf_folder(tmp_path / "base", tensors=hf_tensors() | tensors, **config)
    message = refusal(tmp_path, "unsupported", base, up_adapter(tmp_path / "style")[0], "out")
    assert named in message.replace(str(tmp_path), "")
    assert "BF16 or F16 model" in message


def test_rotated_gguf_is_refused(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf", **{"prism.hadamard.block_size": 64})
    assert "Hadamard" in refusal(tmp_path, "unsupported", base, up_adapter(tmp_path / "style")[0])
