"""What the core knows of each tensor type, by its name in upper case."""

import math
from collections.abc import Sequence
from functools import cache

from lorabake import _core

type_table = cache(_core.types)

_FLOAT_NOISE = {"F16": 2**-10, "BF16": 2**-8, "F8_E4M3": 2**-3, "F8_E5M2": 2**-2}


def byte_count(type_name: str, shape: Sequence[int]) -> int:
    info = type_table()[type_name]
    return math.prod(shape) // info.block_weights * info.block_bytes


def bits(type_name: str) -> float:
    info = type_table()[type_name]
    return 8 * info.block_bytes / info.block_weights


def is_quantized(type_name: str) -> bool:
    return type_table()[type_name].block_weights > 1


def is_decodable(type_name: str) -> bool:
    return type_table()[type_name].decodable


def fits_rows(type_name: str, shape: Sequence[int]) -> bool:
    """Whether a row of this shape is a whole number of the type's blocks."""
    return (shape[-1] if shape else 1) % type_table()[type_name].block_weights == 0


def most_noise(type_name: str) -> float:
    """The largest relative error that storing values in this type explains.

    A quantizer's is about 2^(1 - bits), and this allows for nearly three times that.
    """
    return 2 ** (2.5 - bits(type_name)) if is_quantized(type_name) else _FLOAT_NOISE.get(type_name, 2**-20)
