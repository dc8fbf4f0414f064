"""Writers of safetensors and GGUF that take any metadata, where the libraries would refuse it."""

import json
import struct

import numpy as np

_SAFETENSORS_TYPES = {"float32": "F32", "float8_e4m3fn": "F8_E4M3"}
_GGML_TYPES = {"float32": 0, "float16": 1, "int32": 26}


def filled(*shape):
    return np.full(shape, 0.25, np.float32)


def pair(module, rows, columns, down="lora_A.weight", up="lora_B.weight", rank=2):
    return {f"{module}.{down}": filled(rank, columns), f"{module}.{up}": filled(rows, rank)}


def safetensors_bytes(tensors, metadata=None):
    """Metadata that is not text is stored as JSON, as trainers do."""
    notes = {key: note if isinstance(note, str) else json.dumps(note) for key, note in (metadata or {}).items()}
    header, end = {"__metadata__": notes}, 0
    for name, array in tensors.items():
        kind = _SAFETENSORS_TYPES[array.dtype.name]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(array.tobytes() for array in tensors.values())


def gguf_bytes(tensors, metadata):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, entry in metadata.items():
        kind, content = _gguf_value(entry)
        header += _string(key) + struct.pack("<I", kind) + content
    data = b""
    for name, array in tensors.items():
        sizes = struct.pack(f"<I{array.ndim}Q", array.ndim, *array.shape[::-1])
        header += _string(name) + sizes + struct.pack("<IQ", _GGML_TYPES[array.dtype.name], len(data))
        data += _padded(array.tobytes())
    return _padded(header) + data


def _gguf_value(entry, depth=0):
    if isinstance(entry, bool):
        return 7, bytes([entry])
    if isinstance(entry, int):
        return 11, (entry % 2**64).to_bytes(8, "little")
    if isinstance(entry, float):
        return 12, struct.pack("<d", entry)
    if isinstance(entry, list) and depth < 12:
        items = [_gguf_value(item, depth + 1) for item in entry]
        kind = items[0][0] if items else 11
        alike = [content for its_kind, content in items if its_kind == kind]
        return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    return 8, _string(entry if isinstance(entry, str) else json.dumps(entry))


def _string(text):
    content = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(content)) + content


def _padded(content):
    return content + bytes(-len(content) % 32)
