"""`verify` passes what PEFT and llama.cpp merge, against a base in any type, and still sees a fault in it."""

import copy
import struct
import subprocess

import numpy as np
import peft
import pytest
import torch

from lorabake import verify
from support import llama_cpp, tiny_transformers
from support.converter import convert_adapter, convert_model
from support.files import read_tensors

TYPES = ["Q8_0", "Q4_0", "Q4_K_M", "Q3_K_M", "Q6_K"]
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def run(name, *arguments):
    subprocess.run([llama_cpp.program(name), *map(str, arguments)], check=True, capture_output=True)


def quantized(path, type_name, imatrix=None):
    output = path.with_name(f"{path.stem}-{type_name}-{bool(imatrix)}.gguf")
    if not output.exists():
        run("llama-quantize", *(["--imatrix", imatrix] if imatrix else []), path, output, type_name, 1)
    return output


def write_imatrix(path, model):
    """In llama-imatrix's .dat format, with columns whose importance spans four orders of magnitude."""
    widths = {name: one.values.shape[1] for name, one in read_tensors(model).items() if one.values.ndim == 2}
    del widths["token_embd.weight"]
    random, content = np.random.default_rng(0), struct.pack("<i", len(widths))
    for name, width in widths.items():
        content += struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 1, width)
        content += random.lognormal(0, 1.5, width).astype("<f4").tobytes()
    path.write_bytes(content)
    return path


@pytest.fixture(scope="module", params=["LoRA", "DoRA"])
def folder(request, tmp_path_factory):
    """The base, the adapter, and PEFT's merges in F32, in BF16 and without one module; each also as an F16 GGUF."""
    folder = tmp_path_factory.mktemp("peft")
    model = tiny_transformers.build("LlamaForCausalLM", num_hidden_layers=1, vocab_size=64, **SIZES)
    model = model.to(torch.bfloat16).float()
    tiny_transformers.save(model, folder / "base")
    modules = ["q_proj", "v_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=modules, use_dora=request.param == "DoRA")
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "magnitude" in name:
                parameter *= 1.005 + 0.005 * torch.randn_like(parameter)
            elif "lora_" in name:
                parameter.normal_(std=0.03)
    adapted.save_pretrained(folder / "adapter")
    partial = copy.deepcopy(adapted)
    layer = partial.base_model.model.model.layers[0].mlp
    layer.up_proj = layer.up_proj.base_layer
    for name, each in {"f32": adapted, "bf16": copy.deepcopy(adapted).to(torch.bfloat16), "partial": partial}.items():
        tiny_transformers.save(each.merge_and_unload(), folder / name)
    for name in ("base", "f32", "bf16", "partial"):
        convert_model(folder / name, folder / f"{name}.gguf", "--outtype", "f16")
    write_imatrix(folder / "imatrix.dat", folder / "base.gguf")
    return folder


def assert_verified(base, folder, merged):
    result = verify(base, folder / "adapter", merged)
    assert result.problems == [], (base.name, merged.name)
    # DoRA's change points along the weights, and so does the shrinkage of a 3-bit type, which may then hide it.
    assert result.conclusive or (result.adapters[0].algorithms != ["LoRA"] and "Q3_K" in merged.name + base.name)


@pytest.mark.parametrize("arithmetic", ["f32", "bf16"])
def test_pefts_merge_against_the_float_base(folder, arithmetic):
    assert_verified(folder / "base", folder, folder / arithmetic)
    assert_verified(folder / "base.gguf", folder, folder / f"{arithmetic}.gguf")


@pytest.mark.parametrize("arithmetic", ["f32", "bf16"])
@pytest.mark.parametrize("type_name", TYPES)
def test_pefts_merge_converted_and_quantized(folder, arithmetic, type_name):
    original, merged, imatrix = folder / "base.gguf", folder / f"{arithmetic}.gguf", folder / "imatrix.dat"
    for base in (original, quantized(original, type_name), quantized(original, type_name, imatrix)):
        for result in (merged, quantized(merged, type_name), quantized(merged, type_name, imatrix)):
            assert_verified(base, folder, result)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_module_that_peft_left_out_is_named(folder, type_name):
    base = quantized(folder / "base.gguf", type_name)
    for merged in (folder / "partial.gguf", quantized(folder / "partial.gguf", type_name)):
        result = verify(base, folder / "adapter", merged)
        assert (result.ok, result.misapplied) == (False, ["blk.0.ffn_up.weight"])


@pytest.mark.parametrize("folder", ["LoRA"], indirect=True)
def test_llama_export_lora_and_its_quantizations(folder):
    convert_adapter(folder / "adapter", folder / "base", folder / "adapter.gguf")
    for type_name in TYPES:
        base, exported = quantized(folder / "base.gguf", type_name), folder / f"exported-{type_name}.gguf"
        run("llama-export-lora", "-m", base, "--lora", folder / "adapter.gguf", "-o", exported, "-t", 1)
        assert_verified(base, folder, exported)
        run("llama-quantize", "--allow-requantize", exported, folder / "again.gguf", "Q8_0", 1)
        assert_verified(base, folder, folder / "again.gguf")
