"""Backends and CUDA tensors through the C library."""

import ctypes as c

import numpy as np
import pytest

from support.core import decode, merge_one, tensor, values_of
from support.devices import Fault, built
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_safetensors

SHAPE = (40, 512)
INVALID_ARGUMENT, IO_ERROR, UNSUPPORTED = 1, 3, 7


class Tensor(c.Structure):
    _fields_ = (
        *(("name", c.c_char_p), ("type", c.c_char_p), ("n_dims", c.c_size_t), ("shape", c.c_int64 * 8)),
        *(("data", c.c_void_p), ("size", c.c_size_t)),
    )


class Use(c.Structure):
    _fields_ = (("adapter", c.c_void_p), ("strength", c.c_float))


class RunOptions(c.Structure):
    _fields_ = (
        *(("struct_size", c.c_size_t), ("threads", c.c_int32), ("progress", c.c_void_p), ("user_data", c.c_void_p)),
        ("backend", c.c_char_p),
    )


class Merge:
    """Of one adapter into a file of one tensor."""

    def __init__(self, folder, type_name):
        self.stored = tensor("x.weight", normal(0, *SHAPE), type_name)
        self.pair, self.change = lora_pair("x", *SHAPE)
        model_path = write_gguf(folder / "model.gguf", {"x.weight": (normal(0, *SHAPE), type_name)}, None)
        adapter_path = write_safetensors(folder / "adapter.safetensors", self.pair)
        self.library = library = c.CDLL(str(built("csrc/c_api/liblorabake.*")))
        model, adapter, self.handle = c.c_void_p(), c.c_void_p(), c.c_void_p()
        assert library.lorabake_model_open(bytes(model_path), None, c.byref(model)) == 0
        assert library.lorabake_adapter_open(bytes(adapter_path), c.byref(adapter)) == 0
        use = c.byref(Use(adapter, 1))
        assert library.lorabake_merge_create(model, use, c.c_size_t(1), None, c.byref(self.handle)) == 0
        library.lorabake_model_free(model)
        library.lorabake_adapter_free(adapter)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.lorabake_merge_free(self.handle)

    def apply(self, destination, backend):
        options = RunOptions(c.sizeof(RunOptions), backend=backend.encode())
        return self.library.lorabake_merge_apply(*self._arguments(None, destination), c.byref(options))

    def apply_cuda(self, source, destination, stream=None):
        return self.library.lorabake_merge_apply_cuda(*self._arguments(source, destination), c.c_void_p(stream), None)

    def write(self, path, backend):
        options = RunOptions(c.sizeof(RunOptions), backend=backend.encode())
        return self.library.lorabake_merge_write(self.handle, bytes(path), c.c_bool(False), c.byref(options))

    @property
    def error(self):
        self.library.lorabake_last_error.restype = c.c_char_p
        return self.library.lorabake_last_error().decode()

    def _arguments(self, source, destination):
        size = self.stored.nbytes
        described = Tensor(b"x.weight", self.stored.type.encode(), 2, SHAPE, source, size)
        return self.handle, c.byref(described), c.c_void_p(destination), c.c_size_t(size)


@pytest.mark.parametrize("source", ["in place", "device", "host", "file"])
def test_a_tensor_in_cuda_memory(cuda, tmp_path, source):
    with Merge(tmp_path, "Q4_K") as merge:
        data = merge.stored.read()
        host, pristine = np.frombuffer(data, np.uint8), cuda.upload(data)
        destination = cuda.upload(data if source == "in place" else bytes(len(data)))
        addresses = {"in place": destination.data_ptr(), "device": pristine.data_ptr(), "host": host.ctypes.data}
        stream = cuda.torch.cuda.current_stream(None).cuda_stream
        assert merge.apply_cuda(addresses.get(source), destination.data_ptr(), stream) == 0
    values = decode(cuda.download(destination), "Q4_K", SHAPE)
    assert np.mean(values == merge_one(merge.stored, merge.pair).values) > 0.97
    assert kept(values_of(merge.stored), values, merge.change) == pytest.approx(1, abs=0.05)


def test_a_destination_on_the_host_is_refused(cuda, tmp_path):
    with Merge(tmp_path, "Q4_K") as merge:
        destination = np.zeros(merge.stored.nbytes, np.uint8)
        assert merge.apply_cuda(None, destination.ctypes.data) == INVALID_ARGUMENT
    assert not destination.any()


def test_the_backend_option(backend, tmp_path):
    with Merge(tmp_path, "F32") as merge:
        result = np.zeros(SHAPE, np.float32)
        assert merge.apply(result.ctypes.data, "gpu") == INVALID_ARGUMENT
        assert merge.apply(result.ctypes.data, f"{backend}99") == UNSUPPORTED
        assert not result.any()
        assert merge.apply(result.ctypes.data, backend) == 0
    error = np.linalg.norm(result - values_of(merge.stored) - merge.change) / np.linalg.norm(merge.change)
    assert error < 2**-10
    assert backend != "rpc" or error > 1e-4  # which shows that the device computed it


def test_a_file_is_written_through_the_device(backend, tmp_path):
    with Merge(tmp_path, "F32") as merge:
        assert merge.write(tmp_path / "merged.gguf", backend) == 0
    achieved = read_tensors(tmp_path / "merged.gguf")["x.weight"].values - values_of(merge.stored)
    assert np.linalg.norm(achieved - merge.change) < 2**-10 * np.linalg.norm(merge.change)


def test_a_device_that_gives_wrong_numbers_is_caught(serve, tmp_path):
    serve(fault=Fault("MUL_MAT"))
    with Merge(tmp_path, "F32") as merge:
        result = np.zeros(SHAPE, np.float32)
        assert merge.apply(result.ctypes.data, "rpc") == IO_ERROR
        assert "rpc0 gives wrong numbers for LoRA" in merge.error
        assert 'the option `backend` to "cpu"' in merge.error
        assert merge.write(tmp_path / "merged.gguf", "rpc") == IO_ERROR
        assert not result.any()
        assert not (tmp_path / "merged.gguf").exists()
        assert merge.apply(result.ctypes.data, "cpu") == 0
    np.testing.assert_allclose(result, values_of(merge.stored) + merge.change, rtol=0, atol=1e-7)


def test_a_fused_kernel_that_gives_wrong_numbers_is_caught(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("LORABAKE_EMULATE_CUDA_FAULT", "rows")
    with Merge(tmp_path, "Q4_K") as merge:
        weights = emulated.upload(merge.stored.read())
        assert merge.apply_cuda(weights.data_ptr(), weights.data_ptr()) == IO_ERROR
        assert "the fused CUDA kernel gives wrong numbers for x.weight" in merge.error
