"""The C programs beside this file, which run under the sanitizers and check themselves."""

import platform
from pathlib import Path

from support.diffusion_adapters import kohya_pair
from support.files import lora_pair, write_gguf, write_safetensors
from support.native import run


def test_misuse_gives_errors(build, tmp_path):
    kohya = write_safetensors(tmp_path / "adapter.safetensors", kohya_pair("layer", (64, 96))[0])
    pair, _ = lora_pair("layer.weight", 64, 96, suffixes=("lora_a", "lora_b"))
    llama_cpp = write_gguf(tmp_path / "adapter.gguf", pair, metadata={"adapter.lora.alpha": 8.0})
    assert run(build.program("misuse"), kohya, llama_cpp, tmp_path / "damaged") == ""


def test_a_thousand_switches(build):
    assert "after 1000 switches" in run(build.program("switching"))


def test_ggml_buffers(build):
    tried = run(build.program("ggml_buffers")).split()
    assert tried[0] == "CPU"
    if platform.machine() == "x86_64" and "avx2" in Path("/proc/cpuinfo").read_text():
        assert "CPU_REPACK" in tried
