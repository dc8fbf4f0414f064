"""`apply_in_place` and `Switcher` on CUDA tensors."""

import numpy as np
import pytest

import lorabake
from lorabake import LorabakeError
from support.algorithms import make_case
from support.core import decode, tensor
from support.devices import EmulatedStream, RealCuda
from support.files import kept, lora_pair, normal, write_gguf, write_safetensors

SHAPE = (64, 512)
TYPES = {"a.weight": "Q4_K", "b.weight": "BF16"}


class Model:
    def __init__(self, cuda):
        self._cuda = cuda
        self.base = {name: tensor(name, normal(0, *SHAPE), type_name).read() for name, type_name in TYPES.items()}
        self.weights = {
            name: lorabake.Blocks(cuda.upload(data), TYPES[name], SHAPE) for name, data in self.base.items()
        }

    def read(self):
        return {name: self._cuda.download(blocks.data) for name, blocks in self.weights.items()}

    def kept(self, name, change):
        return kept(*(decode(data[name], TYPES[name], SHAPE) for data in (self.base, self.read())), change)


def write_adapter(path, modules="ab", seed=0):
    pairs = [lora_pair(module, *SHAPE, seed=seed) for module in modules]
    return write_safetensors(path, {key: value for pair, _ in pairs for key, value in pair.items()}), pairs[0][1]


def test_apply_in_place(cuda, tmp_path):
    model, (adapter, change) = Model(cuda), write_adapter(tmp_path / "adapter.safetensors")
    rehearsal = lorabake.apply_in_place(model.weights, adapter, dry_run=True)
    assert model.read() == model.base

    report = lorabake.apply_in_place(model.weights, adapter)

    assert (report.backend, report.adapters[0].verdict, report.tensors) == ("fused", "present", rehearsal.tensors)
    for each in report.tensors:
        assert each.kept == pytest.approx(model.kept(each.name, change), abs=1e-4)
        assert each.kept == pytest.approx(1, abs=0.05)


def test_an_overflow_leaves_the_weights_as_they_were(cuda, tmp_path):
    model, (adapter, _) = Model(cuda), write_adapter(tmp_path / "adapter.safetensors")
    with pytest.raises(LorabakeError, match="too large for Q4_K"):
        lorabake.apply_in_place(model.weights, adapter, strength=1e15)
    assert model.read() == model.base
    with lorabake.Switcher(model.weights) as switcher:
        with pytest.raises(LorabakeError, match="too large for Q4_K"):
            switcher.set(adapter, strength=1e15)
        assert model.read() == model.base


@pytest.mark.parametrize("has_file", [False, True])
def test_switching_never_drifts(cuda, tmp_path, has_file):
    model = Model(cuda)
    first, change = write_adapter(tmp_path / "first.safetensors")
    second, _ = write_adapter(tmp_path / "second.safetensors", "a", seed=1)
    file = write_gguf(tmp_path / "model.gguf", {name: (normal(0, *SHAPE), TYPES[name]) for name in TYPES}, None)
    with lorabake.Switcher(model.weights, base=file if has_file else None) as switcher:
        assert switcher.set(first).backend == "fused"
        once = model.read()
        assert model.kept("a.weight", change) == pytest.approx(1, abs=0.05)
        switcher.set(second)
        assert model.read()["b.weight"] == model.base["b.weight"]
        switcher.set(first)
        assert model.read() == once
    assert model.read() == model.base


def test_the_report_names_both_routes(cuda, tmp_path):
    tensors = lora_pair("a", *SHAPE)[0] | make_case("loha", SHAPE).named("b")
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)
    assert lorabake.apply_in_place(Model(cuda).weights, adapter).backend == "fused+cpu"


def test_a_full_device_keeps_the_base_on_the_host(emulated, tmp_path):
    model, (adapter, change) = Model(emulated), write_adapter(tmp_path / "adapter.safetensors")
    emulated.is_full = True
    with lorabake.Switcher(model.weights) as switcher:
        assert switcher.set(adapter).backend == "fused"
        assert model.kept("a.weight", change) == pytest.approx(1, abs=0.05)
    assert model.read() == model.base


def test_each_switch_takes_the_stream_that_is_current_then(emulated, tmp_path):
    model, (adapter, _) = Model(emulated), write_adapter(tmp_path / "adapter.safetensors")
    with lorabake.Switcher(model.weights) as switcher:
        switcher.set(adapter)
        earlier, calls = emulated.stream, emulated.stream.calls
        emulated.stream = EmulatedStream()
        switcher.set(adapter, strength=0.5)
    assert earlier.calls == calls > 0
    assert emulated.stream.calls > 0


def test_the_stack_limit_is_raised_once_for_a_run_and_given_back(emulated, tmp_path):
    model, (adapter, _) = Model(emulated), write_adapter(tmp_path / "adapter.safetensors")
    emulated.stream.stack_limit = 1024
    lorabake.apply_in_place(model.weights, adapter, dry_run=True)
    assert (emulated.stream.stack_limit, emulated.stream.launches_that_raised_it) == (1024, 1)
    with pytest.raises(LorabakeError, match="too large"):
        lorabake.apply_in_place(model.weights, adapter, strength=1e15)
    assert (emulated.stream.stack_limit, emulated.stream.launches_that_raised_it) == (1024, 2)


def test_a_kernel_that_gives_wrong_numbers_leaves_the_weights_as_they_were(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("LORABAKE_EMULATE_CUDA_FAULT", "rows")
    model, (adapter, change) = Model(emulated), write_adapter(tmp_path / "adapter.safetensors")
    with pytest.raises(LorabakeError, match=r'fused CUDA kernel gives wrong numbers .*backend="cpu"'):
        lorabake.apply_in_place(model.weights, adapter)
    assert model.read() == model.base
    with lorabake.Switcher(model.weights) as switcher:
        with pytest.raises(LorabakeError, match="wrong numbers"):
            switcher.set(adapter)
        assert model.read() == model.base

    lorabake.apply_in_place(model.weights, adapter, backend="cpu")
    assert model.kept("a.weight", change) == pytest.approx(1, abs=0.05)


def test_pytorch_parameters_behind_work_on_a_side_stream(cuda, tmp_path):
    if not isinstance(cuda, RealCuda):
        pytest.skip("it needs PyTorch's own tensors")
    torch, (adapter, change) = cuda.torch, write_adapter(tmp_path / "adapter.safetensors", "a")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.nn.Parameter(torch.zeros(SHAPE, device="cuda"))
        torch.cuda._sleep(10**8)
        weight.data.fill_(1)
        lorabake.apply_in_place({"a.weight": weight}, adapter)
        np.testing.assert_allclose(weight.detach().cpu().numpy(), 1 + change, rtol=0, atol=2e-7)
