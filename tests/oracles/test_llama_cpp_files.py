"""Splits and merges that llama.cpp's own programs made, and ours as those programs read them."""

import subprocess

import gguf
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support import llama_cpp
from support.files import lora_pair, read_tensors, write_gguf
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
