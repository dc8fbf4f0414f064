"""The names of numbered files, `PREFIX-00001-of-00003.gguf`, which split GGUFs and safetensors shards share."""

from lorabake._core import ShardNames

__all__ = ["MODEL_SUFFIXES", "ShardNames", "first_of_series"]

MODEL_SUFFIXES = (".gguf", ".safetensors", ".sft")


def first_of_series(name: str) -> str:
    """The name itself, unless it is numbered."""
    series = ShardNames.parse(name)
    return series.name(1) if series else name
