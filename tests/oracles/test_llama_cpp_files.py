"""Splits and merges that llama.cpp's own programs made, and ours as those programs read them."""

import re
import subprocess

import gguf
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support import llama_cpp
from support.files import lora_pair, read_tensors, write_gguf, write_safetensors
from support.merging import DOWN, INNER, UP, WIDTH, gguf_metadata, llama_gguf


def run(name, *arguments):
    subprocess.run([llama_cpp.program(name), *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture
def adapter(tmp_path):
    factors, _ = lora_pair(UP, INNER, WIDTH, deviation=0.007, suffixes=("lora_a", "lora_b"))
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    return write_gguf(tmp_path / "adapter.gguf", factors, metadata=metadata)


@pytest.mark.parametrize("type_name", ["Q4_K", "F16", "F32"])
def test_merged_type_f16_gives_the_tensors_of_llama_export_lora(tmp_path, adapter, type_name):
    base, exported = llama_gguf(tmp_path / "base.gguf", type_name), tmp_path / "theirs.gguf"
    run("llama-export-lora", "-m", base, "--lora", adapter, "-o", exported, "-t", 1)
    ours = read_tensors(apply_lora(base, adapter, tmp_path / "ours.gguf", merged_type="f16").output)
    theirs = read_tensors(exported)
    assert ours[DOWN].data == theirs[DOWN].data
    assert ours[UP].type == ("F32" if type_name == "F32" else theirs[UP].type)
    np.testing.assert_allclose(ours[UP].values, theirs[UP].values, rtol=2**-10, atol=1e-7)
    result = verify(base, adapter, exported)
    assert (result.ok, result.adapters[0].kept) == (True, pytest.approx(1, abs=0.01))


def test_split_goes_through_llama_gguf_split_and_back(tmp_path, adapter):
    base = llama_gguf(tmp_path / "base.gguf")
    run("llama-gguf-split", "--split-max-tensors", 3, "--no-tensor-first-split", base, tmp_path / "part")
    first = apply_lora(tmp_path / "part-00001-of-00003.gguf", adapter, tmp_path / "out-00001-of-00003.gguf").output
    run("llama-gguf-split", "--merge", first, tmp_path / "joined.gguf")

    whole = apply_lora(base, adapter, tmp_path / "whole.gguf").output
    data = [{t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (whole, tmp_path / "joined.gguf")]
    assert data[0] == data[1]
    assert gguf_metadata(tmp_path / "joined.gguf").items() >= gguf_metadata(whole).items()
    assert verify(tmp_path / "joined.gguf", adapter, whole).intact == 4, "a joined file keeps split.count, as 0"


def spared_by_llama_quantize():
    """Names of tensors that llama.cpp's source keeps from being quantized, by architecture."""
    folder = llama_cpp.source_folder() / "src"
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+), +"([^"]+)"', (folder / "llama-arch.cpp").read_text("utf-8")))
    function = (folder / "llama-quant.cpp").read_text("utf-8").partition("bool tensor_allows_quantization(")[2]
    spared, architectures = {}, ["any"]
    for line in function.partition("\n}")[0].splitlines():
        if "arch == " in line or line == "    }":
            architectures = [names[name] for name in re.findall(r"LLM_ARCH_\w+", line)] or ["any"]
        if found := re.search(r'quantize &= name\.(find|rfind|compare)\([\d, ]*"([^"]+)"', line):
            name = ("blk.0.x" if found[1] == "find" else "") + found[2]
            for architecture in architectures:
                spared.setdefault(architecture, []).append(name if name.endswith("weight") else f"{name}x.weight")
    return spared


def test_what_llama_quantize_spares_keeps_its_type(tmp_path):
    spared = spared_by_llama_quantize()
    assert len(spared["any"]) > 30
    assert len(spared) > 5
    adapter = write_safetensors(tmp_path / "any.safetensors", lora_pair(UP.removesuffix(".weight"), 2, 32)[0])
    for architecture, names in spared.items():
        tensors = dict.fromkeys([UP, *names], np.ones((2, 32), np.float32))
        base = write_gguf(tmp_path / "base.gguf", tensors, architecture)
        merged = read_tensors(apply_lora(base, adapter, tmp_path / "out.gguf", type="q8_0", overwrite=True).output)
        assert [name for name, tensor in merged.items() if tensor.type != "F32"] == [UP], architecture
