"""PyTorch's CUDA tensors. Whoever holds one has imported PyTorch, so it is looked up, never imported."""

import sys
from typing import Any

from lorabake import _core


class DeviceBytes:
    """The memory of a contiguous tensor, and the stream on which it is read and written."""

    def __init__(self, tensor: Any, stream: _core.CudaStream | None = None) -> None:
        self._tensor = tensor
        self._stream = stream or _core.CudaStream()
        self.memory = _core.CudaMemory(tensor.data_ptr(), tensor.nbytes, self._stream, tensor)
        self.follow_current_stream()

    def follow_current_stream(self) -> None:
        """Must be called on the caller's thread, since each thread has its own."""
        self._stream.handle = sys.modules["torch"].cuda.current_stream(self._tensor.device).cuda_stream

    def copy(self) -> "DeviceBytes | None":
        """On the same device and the same stream. None if there is no room."""
        try:
            return DeviceBytes(self._tensor.clone(), self._stream)
        except sys.modules["torch"].cuda.OutOfMemoryError:
            return None
