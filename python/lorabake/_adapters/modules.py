"""An adapter's keys parsed, its tensors grouped by module, and other views of those tensors."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from lorabake._adapters.algorithms import ALGORITHMS, Algorithm
from lorabake._core import Source, Tensor, parse_key, same_bytes

# Keys and modules


class Key(NamedTuple):
    """A tensor's name, as the core parses it."""

    module: str  # the whole name, if it has no known suffix
    suffix: str  # in its canonical spelling, such as "lora_down.weight"; empty for a bare parameter

    @classmethod
    def parse(cls, name: str) -> "Key":
        return cls(*parse_key(name))

    @property
    def states_scale(self) -> bool:
        return self.suffix in ("alpha", "scale")

    def split(self) -> tuple[str, str]:
        """The module and the suffix, where a bare parameter's suffix is its last component, such as "weight"."""
        if self.suffix:
            return self.module, self.suffix
        module, _, last = self.module.rpartition(".")
        return module, last


@cache
def _canonical(suffix: str) -> str:
    return Key.parse(f"module.{suffix}").suffix or suffix


@dataclass
class Module:
    """The tensors that change one layer. Any spelling of a suffix finds a part, which keeps the file's own name."""

    name: str
    parts: dict[str, Tensor] = field(default_factory=dict)
    scale: float | None = None

    def get(self, suffix: str) -> Tensor | None:
        return self.parts.get(_canonical(suffix))

    def pop(self, suffix: str) -> Tensor | None:
        return self.parts.pop(_canonical(suffix), None)

    def put(self, suffix: str, tensor: Tensor) -> None:
        self.parts[_canonical(suffix)] = renamed(tensor, f"{self.name}.{suffix}")

    def rename(self, name: str) -> None:
        self.parts = {suffix: renamed(part, name + part.name[len(self.name) :]) for suffix, part in self.parts.items()}
        self.name = name

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def algorithm(self) -> Algorithm | None:
        """Its algorithm, if that is one with a scale."""
        found = (row for row in ALGORITHMS.values() if any(map(self.get, row.ranked_factors)) or self._is_whole(row))
        return next(found, None)

    @property
    def rank(self) -> int | None:
        factors = (self.get(suffix) for row in ALGORITHMS.values() for suffix in row.ranked_factors)
        axis = 1 if self.stack_pair() else 0
        return next((factor.shape[axis] for factor in factors if factor and factor.shape), None)

    def _is_whole(self, algorithm: Algorithm) -> bool:
        return bool(algorithm.whole_factors) and all(map(self.get, algorithm.whole_factors))

    def matrix_pair(self) -> tuple[Tensor, Tensor] | None:
        """The down and up factors of a linear layer's LoRA."""
        down, up = self.get("lora_A.weight"), self.get("lora_B.weight")
        return (down, up) if down and up and len(down.shape) == len(up.shape) == 2 else None

    def stack_pair(self) -> tuple[Tensor, Tensor] | None:
        """The factors `[experts, r, in]` and `[experts, out, r]`, unless they could be a 1-D convolution's."""
        down, up = self.get("lora_A.weight"), self.get("lora_B.weight")
        if not (down and up and len(down.shape) == len(up.shape) == 3):
            return None
        is_convolution = up.shape[1:] == (down.shape[0], 1)
        return (down, up) if up.shape[2] == down.shape[1] and not is_convolution else None

    def transpose_product(self) -> None:
        """Makes the pair give the transposed change: (B·A)ᵀ = Aᵀ·Bᵀ."""
        down, up = self.parts[_canonical("lora_A.weight")], self.parts[_canonical("lora_B.weight")]
        self.put("lora_A.weight", transposed(up))
        self.put("lora_B.weight", transposed(down))


def group_by_module(tensors: Iterable[Tensor], keys: Iterable[Key]) -> list[Module]:
    """The modules of these tensors, whose parsed names `keys` gives in the same order."""
    modules: dict[str, Module] = {}
    for tensor, key in zip(tensors, keys, strict=True):
        name, suffix = key.split()
        parts = modules.setdefault(name, Module(name)).parts
        # A suffix that is spelled twice keeps both tensors, for the core to report.
        parts[tensor.name if suffix in parts else suffix] = tensor
    return list(modules.values())


def tensors_of(modules: Iterable[Module]) -> list[Tensor]:
    return [part for module in modules for part in module.parts.values()]


def scales_of(modules: Iterable[Module]) -> dict[str, float]:
    return {module.name: module.scale for module in modules if module.scale is not None}


# Views of tensors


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


def copied(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A copy in memory, of the same shape, with the elements in the order of that view."""
    content = strided(tensor, shape, strides).read()
    return Tensor(tensor.name, tensor.type, tensor.shape, Source.memory(content, tensor.name))


def transposed(tensor: Tensor) -> Tensor:
    """A view with the last two axes exchanged."""
    *outer, rows, columns = tensor.shape
    *outer_strides, row_stride, column_stride = strides_of(tensor)
    return strided(tensor, (*outer, columns, rows), (*outer_strides, column_stride, row_stride))


def are_equal(first: Tensor, second: Tensor) -> bool:
    return (first.type, first.shape) == (second.type, second.shape) and same_bytes(first, second)


def integers(name: str, values: Sequence[int]) -> Tensor:
    return Tensor(name, "I32", (len(values),), Source.memory(struct.pack(f"<{len(values)}i", *values), name))


def scalar(name: str, value: float) -> Tensor:
    return Tensor(name, "F64", (), Source.memory(struct.pack("<d", value), name))
