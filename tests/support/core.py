"""The core on arrays in memory, for tests of layouts and kernels that no model family is needed for."""

from typing import NamedTuple

import gguf
import numpy as np

from lorabake import _core
from lorabake._base.dtypes import byte_count
from support.files import SAFETENSORS_TYPES, lora_pair, normal, quantize
from support.layouts import Component, Layout

TUNED_BLOCK_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
UNEVEN_BLOCK_TYPES = ["IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]
SMALL_FLOAT_TYPES = ["F16", "BF16", "F8_E4M3", "F8_E5M2"]
CODEC_TYPES = ["F32", *SMALL_FLOAT_TYPES, *TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES]


class Merged(NamedTuple):
    data: bytes
    values: np.ndarray
    result: _core.TensorResult


def tensor(name, values, type_name="F32"):
    values = np.asarray(values)
    is_float = type_name in SAFETENSORS_TYPES
    data = values.astype(SAFETENSORS_TYPES[type_name]) if is_float else quantize(values, type_name)
    return _core.Tensor(name, type_name, values.shape, _core.Source.memory(data.tobytes()))


def decode(data, type_name, shape):
    """By NumPy or the `gguf` package, in float64; by ggml for the types that are newer than that package."""
    if type_name in SAFETENSORS_TYPES:
        values = np.frombuffer(data, SAFETENSORS_TYPES[type_name])
    elif type_name in ("Q1_0", "Q2_0"):
        values = np.frombuffer(_core.Tensor("", type_name, shape, _core.Source.memory(data)).read_f32(), np.float32)
    else:
        values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[type_name])
    return values.astype(np.float64).reshape(shape)


def values_of(stored):
    return decode(stored.read(), stored.type, stored.shape)


def bind(stored, adapters, targets=None):
    """`adapters` are pairs of named arrays and a strength. Every key must land."""
    layout = targets and Layout("test", [Component("model", "model", [""], targets)]).to_json()
    model = _core.LoraModel({"model": stored}, layout)
    for arrays, strength in adapters:
        data = _core.AdapterData("adapter", [tensor(name, array) for name, array in arrays.items()])
        assert [(key.key, key.reason) for key in model.add(data, strength).unmatched] == []
    return model


def merge(stored, adapters, targets=None, *, type_name=None, in_place=False, backend="cpu", **options):
    """Every stored tensor's result, by name."""
    buffers = [bytearray(each.read()) for each in stored]
    if in_place:
        sources = map(_core.Source.memory, buffers)
        stored = [_core.Tensor(t.name, t.type, t.shape, source) for t, source in zip(stored, sources, strict=True)]
    model = bind(stored, adapters, targets)
    shapes = {each.name: each.shape for each in stored} | {each.name: each.shape for each in model.touched()}
    if not in_place:
        buffers = [bytearray(byte_count(type_name or each.type, shapes[each.name])) for each in stored]
    pairs = list(zip(stored, buffers, strict=True))
    tasks = [_core.Task("model", each.name, sink=_core.Sink.memory(out), type=type_name) for each, out in pairs]
    chosen = _core.choose_backend(backend)
    return {
        each.name: Merged(bytes(out), decode(bytes(out), type_name or each.type, shapes[each.name]), result)
        for (each, out), result in zip(pairs, model.run(tasks, backend=chosen, **options).tensors, strict=True)
    }


def merge_one(stored, arrays, strength=1.0, **options):
    return merge([stored], [(arrays, strength)], **options)[stored.name]


def awkward_case(type_name, rank):
    """Neither rows nor columns fill their last tile, panel or register."""
    columns = {1: 299, 32: 352, 64: 320, 256: 768}[_core.types()[type_name].block_weights]
    pair, change = lora_pair("x", 37, columns, rank, deviation=0.07 / rank**0.25)
    return tensor("x.weight", normal(0, 37, columns), type_name), pair | {"x.alpha": 1.5 * rank}, 1.5 * change


def exact_case(type_name, rank):
    """An awkward case whose sums, of multiples of 2^-18, are exact in any order."""
    stored, adapter, _ = awkward_case(type_name, rank)
    down, up = (np.round(adapter[f"x.lora_{half}.weight"] * 512) / 512 for half in "AB")
    adapter |= {"x.lora_A.weight": down, "x.lora_B.weight": up}
    return stored, adapter, 1.5 * up.astype(np.float64) @ down
