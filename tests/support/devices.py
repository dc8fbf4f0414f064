"""For tests/backends: its programs, and CUDA tensors that are PyTorch's own or lie in the emulated device."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from lorabake import _core

AMPLE = 1 << 32
DEVICE_BIT = 1 << 54
GUARD = 256  # bytes on either side of a tensor, which must never change
GUARD_BYTE = 0xFF


class Fault(NamedTuple):
    """What tests/backends/server.cpp is to compute wrongly."""

    operation: str
    factor: object = 1.05
    first: int = 0
    least_columns: int = 0


NO_FAULT = Fault("")


def require_test_hooks():
    assert _core.has_test_hooks, 'build lorabake with CMAKE_ARGS="-DLORABAKE_TEST_HOOKS=ON"'


def built(pattern):
    """A file in the CMake build folder."""
    paths = sorted(Path(os.environ["LORABAKE_BUILD"]).glob(pattern))
    assert paths, f"{pattern} is not built: docs/testing.md has the commands"
    return paths[0]


class RealCuda:
    def __init__(self):
        import torch

        self.torch = torch

    def upload(self, data, misalignment=0):
        whole = self.torch.empty(len(data) + misalignment, dtype=self.torch.uint8, device="cuda")
        return whole[misalignment:].copy_(self.torch.frombuffer(bytearray(data), dtype=self.torch.uint8))

    def download(self, tensor):
        return tensor.cpu().numpy().tobytes()


class EmulatedCuda:
    """`torch` is as much of PyTorch as lorabake looks up."""

    def __init__(self):
        self.stream = EmulatedStream()
        self.is_full = False
        cuda = SimpleNamespace(current_stream=lambda device: self.stream, OutOfMemoryError=MemoryError)
        self.torch = SimpleNamespace(cuda=cuda)

    def upload(self, data, misalignment=0):
        return EmulatedTensor(self, data, misalignment)

    def download(self, tensor):
        return tensor.read()


class EmulatedStream(ctypes.Structure):
    """`Stream` of tests/hooks/emulator.cpp."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("calls", "stack_limit", "launches_that_raised_it"))

    @property
    def cuda_stream(self):
        return ctypes.addressof(self)


class EmulatedTensor:
    is_cpu, is_cuda, device = False, True, "cuda:0"

    def __init__(self, cuda, data, misalignment=0):
        self._cuda, self._whole = cuda, np.full(len(data) + 3 * GUARD, GUARD_BYTE, np.uint8)
        start = GUARD + -self._whole.ctypes.data % 64 + misalignment
        self._own = slice(start, start + len(data))
        self._whole[self._own] = np.frombuffer(data, np.uint8)
        self.dtype, self.shape, self.nbytes = "torch.uint8", (len(data),), len(data)

    def read(self):
        assert (self._whole[: self._own.start] == GUARD_BYTE).all()
        assert (self._whole[self._own.stop :] == GUARD_BYTE).all()
        return self._whole[self._own].tobytes()

    def data_ptr(self):
        return self._whole[self._own].ctypes.data | DEVICE_BIT

    def clone(self):
        if self._cuda.is_full:
            raise MemoryError
        return EmulatedTensor(self._cuda, self.read())

    def detach(self):
        return self

    def untyped_storage(self):
        return self

    def is_neg(self):
        return False

    def is_contiguous(self):
        return True
