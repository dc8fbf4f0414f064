"""The row and column orders of llama.cpp's converter. In each, GGUF index `i` holds the checkpoint's `order[i]`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

from lorabake._base.errors import LorabakeError

# An order is listed index by index, and a small file can claim any number of rows.
MAX_ORDER = 2**17


class SizeError(Exception):
    """The model does not give a size that an order needs, or gives one that does not fit. Becomes a refusal."""


# A GGUF key below the architecture's name, and the fields of config.json that it is written from.
CONFIG_FIELDS = {
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "embedding_length": ("hidden_size",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    "ssm.state_size": ("linear_key_head_dim",),
}


@dataclass(frozen=True)
class Sizes:
    """Head counts and sizes, asked for by their GGUF key, from a GGUF's metadata or from a config."""

    values: Mapping[str, Any]
    scope: str | None = None  # what the GGUF's keys start with; None for a config

    def find(self, key: str) -> int | None:
        """The size, or None if the model gives none. Raises `SizeError` if it is not one positive whole number."""
        value = next((self.values[name] for name in self._spellings(key) if self.values.get(name) is not None), None)
        if value is None:
            return None
        # A hybrid model lists a count for each layer, with 0 for the layers that have no attention.
        counts = [count for count in value if count] if isinstance(value, list | tuple) else [value]
        if not counts or any(type(count) is not int or count < 1 or count != counts[0] for count in counts):
            raise SizeError(f"the model's {self._spellings(key)[0]} is not one positive whole number")
        return int(counts[0])

    def __getitem__(self, key: str) -> int:
        value = self.find(key)
        if value is None:
            raise SizeError(f"the model does not give {self._spellings(key)[0]}")
        return value

    def _spellings(self, key: str) -> tuple[str, ...]:
        return (f"{self.scope}.{key}",) if self.scope else CONFIG_FIELDS.get(key, (key,))


# From the sizes, the length of the axis to reorder, and the length of the other one.
Order = Callable[[Sizes, int, int], tuple[int, ...]]


def divide(length: int, count: int) -> int:
    """`length / count`, or a `SizeError` unless that is a positive whole number."""
    if length <= 0 or count <= 0 or length % count:
        raise SizeError(f"the model's head counts do not fit the tensor: {length} is not a multiple of {count}")
    return length // count


def rope(length: int, heads: int) -> tuple[int, ...]:
    """The two halves of each head are interleaved: GGUF row h·D + 2i + j holds row h·D + j·D/2 + i."""
    return _swapped(heads, 2, divide(length, 2 * heads), 1)


def rope_queries(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    return rope(length, sizes["attention.head_count"])


def rope_keys(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    return rope(length, _key_heads(sizes))


def rope_by_head_size(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """For a model whose layers differ in their number of key heads."""
    return rope(length, divide(length, _head_size(sizes)))


def rope_by_group_size(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """XVERSE's keys. Where they are fewer than the queries, the converter takes the ratio for their number."""
    heads, key_heads = sizes["attention.head_count"], _key_heads(sizes)
    return rope(length, heads if heads == key_heads else divide(heads, key_heads))


def rotated_pairs_apart(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """`pairs_apart` for the rows of each head that are rotated, which come first."""
    size, rotated = _head_size(sizes), sizes["rope.dimension_count"]
    if rotated > size:
        raise SizeError("the model rotates more rows than a head has")
    _check_length(length)
    heads = divide(length, size)
    return _in_turn(*(evens_then_odds(rotated), range(size - rotated)) * heads)


def pairs_apart(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """The reverse of `rope_queries`: each head's even rows, and then its odd ones."""
    heads = sizes["attention.head_count"]
    return _swapped(heads, divide(length, 2 * heads), 2, 1)


def pairs_apart_in_qkv(sizes: Sizes, length: int, width: int) -> tuple[int, ...]:
    """`pairs_apart` for the first two thirds."""
    third = divide(length, 3)
    order = pairs_apart(sizes, third, width)
    return _in_turn(order, order, range(third))


def alternate_rows_apart(_: Sizes, length: int, __: int) -> tuple[int, ...]:
    return evens_then_odds(length)


def neox_qkv(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """Each head's q, k, v become all q, all k, all v."""
    heads = sizes["attention.head_count"]
    return _swapped(1, heads, 3, divide(length, 3 * heads))


def falcon_qkv(sizes: Sizes, length: int, width: int) -> tuple[int, ...]:
    """Groups of some query heads, one k and one v become all q, all k, all v."""
    heads = sizes["attention.head_count"]
    head_size = divide(width, heads)
    groups = divide(divide(length, head_size) - heads, 2)
    return _ungrouped(groups, (divide(heads, groups) * head_size, head_size, head_size))


def rope_qkv(sizes: Sizes, length: int, width: int) -> tuple[int, ...]:
    """`rope` for the queries and keys of a tensor that holds all q, all k, all v."""
    queries, keys, values = qkv_rows(sizes, length)
    return _in_turn(rope_queries(sizes, queries, width), rope_keys(sizes, keys, width), range(values))


def grouped_rope_qkv(sizes: Sizes, length: int, width: int) -> tuple[int, ...]:
    """`falcon_qkv`, and then `rope_qkv`."""
    ungrouped = falcon_qkv(sizes, length, width)
    return tuple(ungrouped[index] for index in rope_qkv(sizes, length, width))


def qkv_rows(sizes: Sizes, length: int) -> tuple[int, int, int]:
    heads, key_heads = sizes["attention.head_count"], _key_heads(sizes)
    size = divide(length, heads + 2 * key_heads)
    return heads * size, key_heads * size, key_heads * size


def tiled_values(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """With K key heads of n value heads each, GGUF head j·K + k holds head k·n + j."""
    key_heads, value_heads = sizes["ssm.group_count"], sizes["ssm.time_step_rank"]
    return _swapped(1, key_heads, divide(value_heads, key_heads), divide(length, value_heads))


def tiled_qkv(sizes: Sizes, length: int, width: int) -> tuple[int, ...]:
    """Queries and keys stay, and the values after them are tiled."""
    start = _query_and_key_rows(sizes)
    return _in_turn(range(start), tiled_values(sizes, length - start, width))


def grouped_qkvz(sizes: Sizes, length: int, _: int) -> tuple[int, ...]:
    """Each key head's q, k, v, z become all q, all k, all v, all z."""
    groups, key_size = sizes["ssm.group_count"], sizes["ssm.state_size"]
    value_size = divide(length - _query_and_key_rows(sizes), 2 * groups)
    return _ungrouped(groups, (key_size, key_size, value_size, value_size))


def qkvz_rows(sizes: Sizes, length: int) -> tuple[int, int]:
    """The rows of q, k and v together, and those of z."""
    gate = divide(length - _query_and_key_rows(sizes), 2)
    return length - gate, gate


def qkvzba_rows(sizes: Sizes, length: int) -> tuple[int, ...]:
    """`qkvz_rows`, and then twice a row for each value head."""
    heads = sizes["ssm.time_step_rank"]
    return (*qkvz_rows(sizes, length - 2 * heads), heads, heads)


def halves(_: Sizes, length: int) -> tuple[int, int]:
    return divide(length, 2), length // 2


def evens_then_odds(length: int) -> tuple[int, ...]:
    return _swapped(1, divide(length, 2), 2, 1)


def time_steps_apart(channels: int, pixels: int) -> tuple[int, ...]:
    """The columns of a patch convolution over two frames, `[channels, 2, pixels]`, one frame after the other."""
    return _swapped(1, channels, 2, pixels)


def channels_first(channels: int, pixels: int) -> tuple[int, ...]:
    """The columns of a linear layer over patches, `[pixels, channels]`, one channel after the other."""
    return _swapped(1, pixels, channels, 1)


def _head_size(sizes: Sizes) -> int:
    return sizes.find("attention.key_length") or divide(sizes["embedding_length"], sizes["attention.head_count"])


def _key_heads(sizes: Sizes) -> int:
    return sizes.find("attention.head_count_kv") or sizes["attention.head_count"]


def _query_and_key_rows(sizes: Sizes) -> int:
    return 2 * sizes["ssm.group_count"] * sizes["ssm.state_size"]


def _check_length(length: int) -> None:
    if length > MAX_ORDER:
        message = f"A tensor whose {length:,} rows are reordered is over the limit of {MAX_ORDER:,}."
        raise LorabakeError("unsupported", message)


@lru_cache(maxsize=32)
def _swapped(outer: int, first: int, second: int, inner: int) -> tuple[int, ...]:
    """`arange(...).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()`"""
    _check_length(outer * first * second * inner)
    return tuple(
        ((a * first + b) * second + c) * inner + d
        for a in range(outer)
        for c in range(second)
        for b in range(first)
        for d in range(inner)
    )


@lru_cache(maxsize=8)
def _ungrouped(groups: int, parts: tuple[int, ...]) -> tuple[int, ...]:
    """Every group holds a piece of each part. The result has each part's pieces together."""
    size = sum(parts)
    _check_length(groups * size)
    return tuple(
        group * size + sum(parts[:part]) + row
        for part, rows in enumerate(parts)
        for group in range(groups)
        for row in range(rows)
    )


@lru_cache(maxsize=8)
def _in_turn(*orders: range | tuple[int, ...]) -> tuple[int, ...]:
    """Each order for its own run of rows, one run after the other."""
    _check_length(sum(map(len, orders)))
    starts = accumulate(map(len, orders), initial=0)
    return tuple(start + index for start, order in zip(starts, orders, strict=False) for index in order)
