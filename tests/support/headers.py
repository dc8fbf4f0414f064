"""GGUF and safetensors files byte by byte, for those that no writer would make."""

import json
import struct

from lorabake import _core


def read(content):
    return _core.read_header(_core.Source.memory(content, "file"))


def safetensors_bytes(header, size=12):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def gguf_bytes(*records, version=3, keys=b"", key_count=0):
    """A record is a name, the sizes fastest first, a type and an offset."""
    content = b"GGUF" + struct.pack("<IQQ", version, len(records), key_count) + keys
    packed = (
        string(name) + struct.pack(f"<I{len(sizes)}qIQ", len(sizes), *sizes, *rest) for name, sizes, *rest in records
    )
    return b"".join([content, *packed, bytes(256)])


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_entry(key, type_id, value):
    return string(key) + struct.pack("<I", type_id) + value
