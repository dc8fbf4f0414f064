"""The programs that run under the sanitizers and check themselves."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

from support.algorithms import make_case
from support.diffusion_adapters import kohya_pair
from support.files import lora_pair, normal, write_gguf, write_safetensors
from support.native import run

OF_FOLDERS = ("adapter_config", "model_config", "metadata", "index", "imatrix", "name_map", "pattern")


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


@pytest.mark.parametrize(
    ("target", "count"),
    [("gguf", 1000), ("safetensors", 1000), ("layout", 1000), ("adapter", 500), *((name, 500) for name in OF_FOLDERS)],
)
def test_fuzz_targets_on_seeded_inputs(build, tmp_path, target, count):
    printed = run(build.program("seeded"), target, count, TMPDIR=str(tmp_path))
    refused, _, merged = map(int, re.findall(r"\d+", printed))
    assert min(refused, merged) > count / 20, "the inputs no longer reach both ends"


def test_threads_do_not_race(build, tmp_path):
    algorithms = {"lora": "lora", "dora": "dora-rows", "oft": "oft", "lokr": "lokr-factored"}
    shapes = {name: (1088 if name == "lora" else 64, 256) for name in (*algorithms, "kept")}
    weights = {f"{name}.weight": normal(1, *shape) for name, shape in shapes.items()}
    cases = [make_case(algorithm, shapes[name]).named(name) for name, algorithm in algorithms.items()]
    model = write_safetensors(tmp_path / "model", weights)
    adapter = write_safetensors(tmp_path / "adapter", {key: value for case in cases for key, value in case.items()})
    (outputs := tmp_path / "outputs").mkdir()

    # GCC 12's ThreadSanitizer cannot start under the widest randomisation of addresses. Some containers forbid setarch.
    launcher = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0 else []
    run(*launcher, build.program("threads"), model, adapter, outputs, TSAN_OPTIONS="halt_on_error=1")
    assert sorted(path.name for path in outputs.iterdir()) == ["dora.weight", "oft.weight", "one thread"]
