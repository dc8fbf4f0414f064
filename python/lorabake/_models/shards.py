"""The names of numbered files, `PREFIX-00001-of-00003.gguf`, which split GGUFs and safetensors shards share."""

import re
from typing import NamedTuple

MODEL_SUFFIXES = (".gguf", ".safetensors", ".sft")

_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.[^/]+|)")


class ShardNames(NamedTuple):
    prefix: str
    length: int
    suffix: str

    @classmethod
    def parse(cls, name: str) -> "ShardNames | None":
        match = _NUMBERED.fullmatch(name)
        return cls(match[1], int(match[3]), match[4]) if match and 0 < int(match[2]) <= int(match[3]) else None

    def names(self) -> list[str]:
        return [self.name(number) for number in range(1, self.length + 1)]

    def name(self, number: int) -> str:
        return f"{self.prefix}-{number:05}-of-{self.length:05}{self.suffix}"


def first_of_series(name: str) -> str:
    """The name itself, unless it is numbered."""
    series = ShardNames.parse(name)
    return series.name(1) if series else name
