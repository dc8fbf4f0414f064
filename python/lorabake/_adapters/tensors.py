"""Other names and other views of an adapter's tensors. No byte is moved."""

import math
import struct
from collections.abc import Sequence

from lorabake._core import Source, Tensor, same_bytes


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor.strides or contiguous_strides(tensor.shape)


def renamed(tensor: Tensor, name: str) -> Tensor:
    if name == tensor.name:
        return tensor
    return Tensor(name, tensor.type, tensor.shape, tensor.source, tensor.offset, tensor.strides)


def strided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return Tensor(tensor.name, tensor.type, shape, tensor.source, tensor.offset, strides)


def transposed(tensor: Tensor) -> Tensor:
    """With the last two axes exchanged."""
    *outer, rows, columns = tensor.shape
    *outer_strides, row_stride, column_stride = strides_of(tensor)
    return strided(tensor, (*outer, columns, rows), (*outer_strides, column_stride, row_stride))


def are_equal(first: Tensor, second: Tensor) -> bool:
    return (first.type, first.shape) == (second.type, second.shape) and same_bytes(first, second)


def integers(name: str, values: Sequence[int]) -> Tensor:
    return Tensor(name, "I32", (len(values),), Source.memory(struct.pack(f"<{len(values)}i", *values), name))


def scalar(name: str, value: float) -> Tensor:
    return Tensor(name, "F64", (), Source.memory(struct.pack("<d", value), name))
