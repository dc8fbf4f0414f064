"""Where the bytes of a NumPy array, a PyTorch tensor or packed blocks lie. PyTorch is recognised, never imported."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from lorabake import _core
from lorabake._base.dtypes import byte_count, type_table
from lorabake._base.errors import LorabakeError
from lorabake._models.cuda import DeviceBytes

# NumPy, ml_dtypes and PyTorch agree on these names.
_TYPES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAN = _core.Source.memory(b"\xff" * 8)  # in every float type
_STRIDED = "is not contiguous. Give the model a contiguous copy of it"


@dataclass(frozen=True, eq=False)
class Blocks:
    """A tensor in one of ggml's encodings.

    `data` holds exactly its bytes, as a NumPy array, a PyTorch tensor or any other buffer. `type` is a name such as
    "Q4_K", or a `gguf.GGMLQuantizationType`. `shape` counts weights in PyTorch's order, the reverse of ggml's.
    """

    data: Any
    type: str
    shape: Sequence[int]

    def __post_init__(self) -> None:
        name = str(getattr(self.type, "name", self.type)).upper()
        if name not in type_table():
            raise LorabakeError("invalid_argument", f"{self.type!r:.60} is not a tensor type, such as Q4_K or BF16.")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "shape", _checked_shape(self.shape, name))


class Array(NamedTuple):
    """One of the caller's tensors. A `problem` is raised only if a merge needs the tensor."""

    type: str
    shape: tuple[int, ...]
    address: int = 0  # of its lowest byte; 0 if it is not in this process's memory
    size: int = 0  # from there to its highest
    problem: str | None = None  # why it can be neither read nor written, and the remedy
    is_read_only: bool = False
    owner: object = None  # keeps the memory alive
    on_device: DeviceBytes | None = None  # if the address is a GPU's

    def is_same(self, other: "Array") -> bool:
        """Whether both are the same view of the same bytes."""
        return (self.address, self.size, self.type, self.shape) == (other.address, other.size, other.type, other.shape)

    def tensor(self, name: str, label: str) -> _core.Tensor:
        if self.problem is None and self.on_device:
            return _core.Tensor(name, self.type, self.shape, self.on_device.memory.source(label))
        if self.problem is None:
            source = _core.Source.address(self.address, self.size, self.owner, label)
            return _core.Tensor(name, self.type, self.shape, source)
        # The layout needs its shape still. Its values are NaN, so that no result can quietly rest on them.
        stand_in = self.type if type_table()[self.type].block_weights == 1 else "F16"
        return _core.Tensor(name, stand_in, self.shape, _NAN, 0, [0] * len(self.shape))

    def sink(self) -> _core.Sink:
        if self.on_device:
            return self.on_device.memory.sink()
        return _core.Sink.address(self.address, self.size, self.owner)


def describe(name: str, value: Any) -> Array:
    if isinstance(value, Blocks):
        return _blocks(name, value)
    if _is_torch(value):
        return _torch_tensor(value)
    if hasattr(value, "ctypes") and hasattr(value, "dtype"):
        return _numpy_array(value)
    problem = f"is of the class {type(value).__name__}. Give a NumPy array, a PyTorch tensor or lorabake.Blocks"
    if not isinstance(getattr(value, "shape", None), tuple):
        raise LorabakeError("invalid_argument", f"{name} {problem}.")
    return Array("F32", tuple(value.shape), problem=problem)


def contiguous(value: Any) -> Any:
    """The values as a contiguous array on the CPU, copied if need be. What cannot be is left for `describe` to name."""
    if _is_torch(value):
        return value.detach().cpu().contiguous() if _dense_address(value) else value
    return value.copy() if hasattr(value, "flags") and not value.flags.c_contiguous else value


def empty_like(value: Any) -> Any:
    """New memory on the CPU for a value that `describe` found no problem in, as a value of its kind."""
    if isinstance(value, Blocks):
        return replace(value, data=empty_like(value.data))
    if _is_torch(value):
        return value.new_empty(value.size(), device="cpu")
    import numpy as np

    return np.empty_like(value if hasattr(value, "dtype") else memoryview(value), subok=False)


def _is_torch(value: Any) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "detach")


def _numpy_array(array: Any) -> Array:
    address, dtype = array.ctypes.data, _dtype_name(array.dtype)
    if array.flags.c_contiguous:
        return _typed(dtype, array.shape, address, array.nbytes, None, array, not array.flags.writeable)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    lowest = address + sum(reach for reach in reaches if reach < 0)
    return _typed(dtype, array.shape, lowest, sum(map(abs, reaches)) + array.itemsize, _STRIDED, array)


@cache  # NumPy is slow to make a name, and every switch looks at every array
def _dtype_name(dtype: Any) -> str:
    return str(dtype.name if dtype.isnative else dtype.str)


def _torch_tensor(tensor: Any) -> Array:
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if not tensor.is_cpu and not tensor.is_cuda:
        return _typed(dtype, shape, 0, 0, f"is on the device {tensor.device}. Move the model to the CPU first", None)
    address = _dense_address(tensor)
    if not address and 0 not in shape:
        problem = "is sparse, sharded or a quantizer's wrapper, with no plain values in memory. Load the model dense"
        return _typed(dtype, shape, 0, 0, problem, None)
    # A parameter can be given other memory at any time, which would free this.
    owner = tensor.detach()
    if tensor.is_contiguous():
        array = _typed(dtype, shape, address, tensor.nbytes, None, owner)
        return _on_device(array, owner) if tensor.is_cuda and array.size else array
    reach = sum((length - 1) * stride for length, stride in zip(shape, tensor.stride(), strict=True))
    return _typed(dtype, shape, address, (reach + 1) * tensor.element_size(), _STRIDED, owner)


def _on_device(array: Array, tensor: Any) -> Array:
    try:
        return array._replace(on_device=DeviceBytes(tensor))
    except LorabakeError as error:
        return array._replace(problem=f"is on the device {tensor.device}, but {error.message}")


def _dense_address(tensor: Any) -> int:
    try:
        return int(tensor.data_ptr()) if tensor.untyped_storage().data_ptr() and not tensor.is_neg() else 0
    except (RuntimeError, NotImplementedError):  # it has no storage
        return 0


def _typed(
    dtype: str,
    shape: tuple[int, ...],
    address: int,
    size: int,
    problem: str | None,
    owner: object,
    is_read_only: bool = False,
) -> Array:
    if dtype not in _TYPES:
        problem = f"has the type {dtype}, which lorabake cannot read. Load the model in an ordinary float type"
    return Array(_TYPES.get(dtype, "F32"), shape, address, size, problem, is_read_only, owner)


def _blocks(name: str, blocks: Blocks) -> Array:
    is_array = hasattr(blocks.data, "dtype")
    data = describe(name, blocks.data if is_array else _viewed(name, blocks.data))
    expected = byte_count(blocks.type, tuple(blocks.shape))
    if data.problem is None and data.size != expected:
        problem = f"{name} has {data.size:,} bytes, but {list(blocks.shape)} weights of {blocks.type} take {expected:,}"
        raise LorabakeError("invalid_argument", f"{problem}. The shape counts weights, not bytes.")
    return data._replace(type=blocks.type, shape=tuple(blocks.shape))


def _viewed(name: str, buffer: Any) -> Any:
    import numpy as np  # Python itself does not tell a buffer's address

    try:
        return np.asarray(memoryview(buffer))
    except (TypeError, ValueError):
        message = f"The data of {name} is of the class {type(buffer).__name__}, which is not a buffer."
        raise LorabakeError("invalid_argument", message) from None


def _checked_shape(given: Sequence[int], type_name: str) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = (-1,)
    if any(length < 0 for length in shape):
        raise LorabakeError("invalid_argument", f"A shape is a sequence of sizes, not {given!r:.60}.")
    block = type_table()[type_name].block_weights
    if math.prod(shape[-1:]) % block:
        problem = f"The rows of {list(shape)} are no whole number of {type_name} blocks, which hold {block} weights"
        raise LorabakeError("invalid_argument", f"{problem}. The length of a row comes last, as in PyTorch.")
    return shape
