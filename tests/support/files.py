"""Model and adapter files, written and read with other people's libraries."""

import json
import re
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
import safetensors

from lorabake import _core

SAFETENSORS_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class Stored(NamedTuple):
    """A tensor as a file holds it, with its values in float64."""

    type: str
    data: bytes
    values: np.ndarray


def normal(seed, *shape, deviation=0.02):
    return np.random.default_rng(seed).normal(0, deviation, shape).astype(np.float32)


def quantize(values, type_name):
    """ggml's encoding, since the `gguf` package cannot write K-quants."""
    values = np.ascontiguousarray(values, np.float32)
    flat_importance = np.ones(values.shape[-1], np.float32) if _core.types()[type_name].needs_importance else None
    data = _core.quantize(values, type_name, values.shape[-1], flat_importance)
    return np.frombuffer(data, np.uint8).reshape(*values.shape[:-1], -1)


def write_gguf(path, tensors, architecture="llama", metadata=None):
    """`tensors` maps a name to an array, or to `(array, type name)`. No architecture: no metadata, as sd.cpp writes."""
    writer = gguf.GGUFWriter(path, architecture or "")
    if architecture is None:
        writer.kv_data[0].clear()
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (metadata or {}).items():
        adders.get(type(value), writer.add_array)(key, value)
    for name, entry in tensors.items():
        if isinstance(entry, tuple):
            writer.add_tensor(name, quantize(*entry), raw_dtype=gguf.GGMLQuantizationType[entry[1]])
        else:
            writer.add_tensor(name, np.ascontiguousarray(entry))
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_safetensors(path, tensors, metadata=None):
    from safetensors.numpy import save_file

    save_file({name: np.array(array, order="C") for name, array in tensors.items()}, path, metadata)
    return path


def write_peft(folder, tensors, **config):
    """A PEFT folder. Keys get PEFT's prefix; `config` completes adapter_config.json.

    Unless `config` has `modules_to_save`, that names the inner layers that are saved whole, as it would in PEFT.
    """
    whole = (key.rpartition(".")[0] for key in tensors if not _core.parse_key(key)[1])
    if saved := [path for path in whole if "." in path and not re.search("emb|lm_head|wte|_layer$|modules_to", path)]:
        config = {"modules_to_save": saved, **config}
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "adapter_model.safetensors", {f"base_model.model.{k}": v for k, v in tensors.items()})
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **config}))
    return folder


def shares_of(parts, movement):
    """How much of each part is in the movement, by least squares."""
    return np.linalg.lstsq(np.stack([part.ravel() for part in parts], 1), movement.ravel(), rcond=None)[0]


def lora_pair(module, rows, columns, rank=4, seed=0, deviation=0.02, suffixes=("lora_A.weight", "lora_B.weight")):
    """The two tensors of a pair, and their unscaled product in float64."""
    down = normal((seed, 1), rank, columns, deviation=deviation)
    up = normal((seed, 2), rows, rank, deviation=deviation)
    tensors = {f"{module}.{suffixes[0]}": down, f"{module}.{suffixes[1]}": up}
    return tensors, up.astype(np.float64) @ down.astype(np.float64)


def read_tensors(path):
    """Every tensor of a GGUF or safetensors file, by name, as `Stored`."""
    content = path.read_bytes()
    if content[:4] == b"GGUF":
        return {tensor.name: _from_gguf(tensor) for tensor in gguf.GGUFReader(path).tensors}
    return {name: _from_safetensors(entry) for name, entry in safetensors.deserialize(content)}


def _from_gguf(tensor):
    is_integer = tensor.data.dtype.kind == "i"
    values = tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)
    shape = [int(size) for size in reversed(tensor.shape)]
    return Stored(tensor.tensor_type.name, tensor.data.tobytes(), np.array(values, np.float64).reshape(shape))


def _from_safetensors(entry):
    values = np.frombuffer(entry["data"], SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
    return Stored(entry["dtype"], bytes(entry["data"]), values.astype(np.float64))


def kept(base, merged, change):
    return float(np.vdot(merged - base, change) / np.vdot(change, change))


def in_rows(change, start, total):
    """A change to some rows, as one to a tensor of `total` rows."""
    whole = np.zeros((total, *change.shape[1:]))
    whole[start : start + len(change)] = change
    return whole
