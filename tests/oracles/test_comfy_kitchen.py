"""ComfyUI's quantized layers, as comfy-kitchen encodes and decodes them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file, save_file

from lorabake import apply_in_place, apply_lora, verify
from support import layers
from support.files import kept, lora_pair, normal, write_safetensors

MODULE = "double_blocks.0.img_mlp.0"
ROWS, COLUMNS = 1056, 2304
INT8, W4A8 = "TensorWiseINT8Layout", "AsymW4A8Int8Layout"
# Each is the kind of its settings, a layout, the arguments of that, and the field that each tensor is in.
W4A8_FIELDS = {"_s_rel": "scale", "_s_channel": "s_channel"}
CASES = {
    "int8": ("int8", INT8, {"per_channel": True}, {"_scale": "scale"}),
    "int8, one scale": ("int8-one-scale", INT8, {}, {"_scale": "scale"}),
    "int8, rotated": ("int8-rotated", INT8, {"per_channel": True, "convrot": True}, {"_scale": "scale"}),
    "w4a4": ("w4a4", "TensorCoreConvRotW4A4Layout", {}, {"_scale": "scale"}),
    "w4a8": ("w4a8", W4A8, {}, W4A8_FIELDS),
    "w4a8, uniform": ("w4a8", W4A8, {"codebook": False}, W4A8_FIELDS),
    "w4a8, F32 scales": ("w4a8", W4A8, {"scale_dtype": torch.float32}, W4A8_FIELDS),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}, {"_scale": "block_scale", "_scale_2": "scale"}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}, {"_scale": "scale"}),
}


def decoded(base, layout, fields, tensors):
    parts = {field: tensors[f"{MODULE}.weight{suffix}"] for suffix, field in fields.items()}
    return QuantizedTensor(tensors[f"{MODULE}.weight"], layout, replace(base._params, **parts)).dequantize().numpy()


@pytest.mark.parametrize("case", CASES)
def test_a_hundredth_of_a_step_is_kept(tmp_path, case):
    kind, layout, arguments, fields = CASES[case]
    quantized = QuantizedTensor.from_float(torch.from_numpy(normal(0, ROWS, COLUMNS)), layout, **arguments)
    tensors = quantized.state_dict(f"{MODULE}.weight")
    tensors[f"{MODULE}.comfy_quant"] = torch.tensor(layers.note(**layers.SETTINGS[kind]))
    save_file(tensors, base := tmp_path / "base.safetensors")
    weights, step = np.float64(quantized.dequantize().numpy()), 0.02 * layers.step_of(kind)
    factors, change = lora_pair(f"diffusion_model.{MODULE}", ROWS, COLUMNS, 16, deviation=(step / 400) ** 0.5)
    adapter = write_safetensors(tmp_path / "ink.safetensors", factors)

    output = apply_lora(base, adapter, tmp_path / "out.safetensors").output
    floats = apply_lora(base, adapter, tmp_path / "floats.safetensors", type="f32").output

    result = load_file(output)
    merged = decoded(quantized, layout, fields, result)
    print(f"kept {kept(weights, merged, change):.3f}, noise {np.std(merged - weights - change) / step:.3f} steps")
    assert 0.95 <= kept(weights, merged, change) <= 1.05
    assert np.std(merged - weights - change) < 0.15 * step  # flips alone give 0.09
    assert verify(base, adapter, output).ok
    np.testing.assert_allclose(load_file(floats)[f"{MODULE}.weight"].numpy(), weights + change, atol=1e-7)
    apply_in_place(tensors, adapter)
    assert np.array_equal(decoded(quantized, layout, fields, tensors), merged)
    if "uniform" not in case:
        arrays = {name: part.view(torch.uint8) if "e8m0" in str(part.dtype) else part for name, part in result.items()}
        by_formula = layers.decode(kind, MODULE, {name: part.double().numpy() for name, part in arrays.items()})
        np.testing.assert_allclose(by_formula, merged, atol=1e-7)
