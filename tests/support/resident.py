"""Weights in memory, loaded from files with other people's libraries."""

import gguf
import numpy as np
import pytest
import safetensors

from lorabake import Blocks, LorabakeError, apply_in_place
from support.files import SAFETENSORS_TYPES, lora_pair, read_tensors, write_safetensors


def load(path):
    """Writable copies of a file's tensors."""
    if path.suffix != ".gguf":
        entries = safetensors.deserialize(path.read_bytes())
        return {
            name: np.frombuffer(one["data"], SAFETENSORS_TYPES[one["dtype"]]).reshape(one["shape"]).copy()
            for name, one in entries
        }
    tensors = gguf.GGUFReader(path).tensors
    return {one.name: Blocks(np.array(one.data), one.tensor_type, one.shape[::-1]) for one in tensors}


def bytes_of(weights):
    return {name: bytes(one.data) if isinstance(one, Blocks) else one.tobytes() for name, one in weights.items()}


def file_bytes(path):
    return {name: tensor.data for name, tensor in read_tensors(path).items()}


def pairs(path, shapes, seed=0, deviation=0.05):
    """An adapter of rank 4 and alpha 6 on these modules, and the change of each."""
    tensors, changes = {}, {}
    for index, (module, shape) in enumerate(shapes.items()):
        factors, product = lora_pair(module, *shape, seed=100 * seed + index, deviation=deviation)
        tensors |= factors | {f"{module}.alpha": np.float32(6)}
        changes[module] = 1.5 * product
    return write_safetensors(path, tensors), changes


def assert_refused(weights, adapter, code, words, **options):
    """`apply_in_place` fails so, and changes no byte."""
    before = bytes_of(weights)
    with pytest.raises(LorabakeError, match=words) as raised:
        apply_in_place(weights, adapter, **options)
    assert raised.value.code == code
    assert bytes_of(weights) == before
