"""What holds of backends in any build. tests/backends runs on devices."""

import sys
from pathlib import Path

import pytest

import lorabake
from lorabake import LorabakeError, _core
from support.command import SAMPLE, SAMPLE_ADAPTER, SAMPLE_MODEL, run, succeed
from support.devices import EmulatedCuda
from support.files import lora_pair, normal, write_safetensors

MISSING = [(backend.name, backend.flag) for backend in _core.backends() if not backend.is_built]


@pytest.mark.parametrize("dry_run", [False, True])
def test_auto_merges_a_file_on_the_cpu(tmp_path, dry_run):
    assert lorabake.apply_lora(SAMPLE_MODEL, SAMPLE_ADAPTER, tmp_path / "merged.gguf", dry_run=dry_run).backend == "cpu"


@pytest.mark.parametrize(("name", "flag"), MISSING)
def test_a_backend_that_was_not_built_names_its_flag(tmp_path, name, flag):
    outcome = run(*SAMPLE, "-o", tmp_path / "merged.gguf", "--backend", name, "--json")
    assert (outcome.status, outcome.json["error"]["code"]) == (1, "unsupported")
    assert f"-D{flag}=ON" in outcome.err
    assert list(tmp_path.iterdir()) == []
    assert name == "rpc" or f"-D{flag}=ON" in succeed("--list-backends").out


def test_a_cuda_tensor_that_cannot_be_reached_is_refused_with_the_reason(tmp_path, monkeypatch):
    cuda, data = EmulatedCuda(), normal(0, 8, 32).tobytes()
    monkeypatch.delenv("LORABAKE_EMULATE_CUDA", raising=False)
    monkeypatch.setitem(sys.modules, "torch", cuda.torch)
    weights = {"x.weight": lorabake.Blocks(cuda.upload(data), "F32", (8, 32))}
    adapter = write_safetensors(tmp_path / "adapter.safetensors", lora_pair("x", 8, 32)[0])
    with pytest.raises(LorabakeError, match=r"on the device cuda:0, but .*CUDA") as refusal:
        lorabake.apply_in_place(weights, adapter)
    assert ("-DLORABAKE_CUDA=ON" in refusal.value.message) != _core.has_fused_kernel
    assert cuda.download(weights["x.weight"].data) == data


@pytest.mark.parametrize("hook", ["FORCE_GRAPH", "FORCE_F32", "KERNELS", "RPC_SERVER", "DEVICE_LACKS", "EMULATE_CUDA"])
def test_only_a_build_with_test_hooks_knows_their_variables(hook):
    assert (f"LORABAKE_{hook}".encode() in Path(_core.__file__).read_bytes()) == _core.has_test_hooks
