"""The headers of output files. The core lays them out; this encodes the GGUF values that only Python's plans edit."""

import struct
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from lorabake import _core
from lorabake._merge.tensors import ArrayEdit, MetadataEdit

MetadataEdits: TypeAlias = Mapping[str, MetadataEdit]  # a number is written as a u32

_U32, _STRING, _ARRAY = 4, 8, 9
_NUMBER_FORMATS = "BbHhIif?xxQqd"  # by the number of the type


class Entry(Protocol):
    name: str
    type: str
    shape: tuple[int, ...]


class OutputHeader(NamedTuple):
    """A file's header, each tensor's offset in the file, and the file's size. What lies between tensors is zero."""

    content: bytes
    offsets: dict[str, int]
    size: int


class Part(NamedTuple):
    """One of the files that a model's output consists of."""

    original: _core.Header | None = None  # the shard whose metadata it inherits
    has_the_metadata: bool = True  # only the first part of a split GGUF has the model's
    split_tensors: int = 0  # of all parts together, if it stays one of several
    is_joined: bool = False  # it holds what were several


def output_header(
    format: Literal["gguf", "safetensors"], entries: Sequence[Entry], edits: MetadataEdits, part: Part | None = None
) -> OutputHeader:
    part = part or Part()
    encoded = {key: _encoded(key, value, part.original) for key, value in edits.items() if part.has_the_metadata}
    content, offsets, size = _core.lay_out(format, entries, encoded, *part)
    return OutputHeader(content, {entry.name: at for entry, at in zip(entries, offsets, strict=True)}, size)


def _encoded(key: str, value: MetadataEdit, original: _core.Header | None) -> str | bytes | None:
    """Text stays text. Any other value becomes its u32 type and its bytes."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return struct.pack("<II", _U32, value)
    if isinstance(value, ArrayEdit):
        assert original is not None
        record = next(original.source.read(at, size) for own, at, size in original.records if own == key)
        return _edited_array(record[8 + int.from_bytes(record[:8], "little") :], value)
    return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))


def _edited_array(stored: bytes, edit: ArrayEdit) -> bytes:
    """The elements that stay keep their bytes, since a token need not be valid UTF-8."""
    _, kind, count = struct.unpack_from("<IIQ", stored)
    number = None if kind == _STRING else struct.Struct(f"<{_NUMBER_FORMATS[kind]}")
    elements, at = [], 16
    for index in range(edit.length):
        end = at + (number.size if number else 8 + int.from_bytes(stored[at : at + 8], "little")) * (index < count)
        if index in edit.values:
            elements.append(number.pack(edit.values[index]) if number else _string(edit.values[index]))
        else:
            elements.append(stored[at:end])
        at = end
    return stored[:8] + struct.pack("<Q", edit.length) + b"".join(elements)


def _string(text: str) -> bytes:
    content = text.encode(errors="replace")
    return struct.pack("<Q", len(content)) + content
