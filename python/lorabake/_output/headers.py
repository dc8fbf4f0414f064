"""The headers of output files, and where each tensor's bytes go behind them."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from lorabake._base.dtypes import byte_count, type_table
from lorabake._merge.tensors import ArrayEdit, MetadataEdit
from lorabake._models.files import Shard

MetadataEdits: TypeAlias = Mapping[str, MetadataEdit]  # a number is written as a u32

_GGUF_VERSION = 3
_DEFAULT_ALIGNMENT = 32
_U32, _I32, _STRING, _ARRAY = 4, 5, 8, 9
_NUMBER_FORMATS = "BbHhIif?xxQqd"  # by the number of the type
_SPLIT_TENSORS = "split.tensors.count"


class Entry(Protocol):
    name: str
    type: str
    shape: tuple[int, ...]


class OutputHeader(NamedTuple):
    """A file's header, each tensor's offset in the file, and the file's size. What lies between tensors is zero."""

    content: bytes
    offsets: dict[str, int]
    size: int


def safetensors_header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> OutputHeader:
    """Lays out a safetensors file: a u64 length, JSON padded to 8 bytes, then the data with no gaps.

    Wider types come first, so that every tensor is aligned.
    """
    document: dict[str, object] = {"__metadata__": dict(metadata)}
    starts, end = {}, 0
    for entry in sorted(entries, key=lambda entry: -type_table()[entry.type].block_bytes):
        starts[entry.name], end = end, end + byte_count(entry.type, entry.shape)
        document[entry.name] = {"dtype": entry.type, "shape": entry.shape, "data_offsets": (starts[entry.name], end)}
    text = json.dumps(document, separators=(",", ":")).encode()
    header = _sized(text.ljust(_padded(len(text), 8)))
    return OutputHeader(header, {name: len(header) + start for name, start in starts.items()}, len(header) + end)


def gguf_header(
    entries: Sequence[Entry], original: Shard | None, edits: MetadataEdits, split_tensors: int | None = None
) -> OutputHeader:
    """Lays out a GGUF file: the original's key-value records byte for byte, but for `edits`; then the tensors'."""
    alignment = original.header.alignment if original else _DEFAULT_ALIGNMENT
    records = {key: original.source.read(at, size) for key, at, size in original.header.records} if original else {}
    records |= {key: _record(key, value, records.get(key, b"")) for key, value in edits.items()}
    if split_tensors is not None:
        records[_SPLIT_TENSORS] = _string(_SPLIT_TENSORS) + struct.pack("<Ii", _I32, split_tensors)
    kept = [record for record in records.values() if record]
    pieces = [struct.pack("<4sIQQ", b"GGUF", _GGUF_VERSION, len(entries), len(kept)), *kept]
    starts, end = {}, 0
    for entry in entries:
        starts[entry.name], end = end, end + _padded(byte_count(entry.type, entry.shape), alignment)
        sizes = entry.shape[::-1] or (1,)  # fastest axis first; GGUF has no scalars
        ggml_id = type_table()[entry.type].ggml_id
        pieces += (
            _string(entry.name),
            struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, ggml_id, starts[entry.name]),
        )
    header = b"".join(pieces)
    data = _padded(len(header), alignment)
    return OutputHeader(header, {name: data + start for name, start in starts.items()}, data + end)


def _record(key: str, value: MetadataEdit, original: bytes) -> bytes:
    if value is None:
        return b""
    if isinstance(value, ArrayEdit):
        return _edited_array(original, value)
    if isinstance(value, int):
        return _string(key) + struct.pack("<II", _U32, value)
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", _STRING) + _string(value)
    return _string(key) + struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))


def _edited_array(record: bytes, edit: ArrayEdit) -> bytes:
    """The elements that stay keep their bytes, since a token need not be valid UTF-8."""
    start = 8 + int.from_bytes(record[:8], "little") + 16  # past the key, two types and the count
    kind, count = struct.unpack_from("<IQ", record, start - 12)
    number = None if kind == _STRING else struct.Struct(f"<{_NUMBER_FORMATS[kind]}")
    elements, at = [], start
    for index in range(edit.length):
        end = at + (number.size if number else 8 + int.from_bytes(record[at : at + 8], "little")) * (index < count)
        if index in edit.values:
            elements.append(number.pack(edit.values[index]) if number else _string(edit.values[index]))
        else:
            elements.append(record[at:end])
        at = end
    return record[: start - 8] + struct.pack("<Q", edit.length) + b"".join(elements)


def _string(text: str) -> bytes:
    return _sized(text.encode(errors="replace"))


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def _padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
