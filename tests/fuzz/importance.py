"""Importance matrices in both of llama.cpp's formats, through to the quantizer."""

import struct

import numpy as np

from fuzz import outcomes
from fuzz.containers import filled, gguf_bytes, pair, safetensors_bytes

_SHAPES = {"blk.0.ffn_up.weight": (2, 256), "blk.0.ffn_down_exps.weight": (2, 2, 256), "token_embd.weight": (2, 256)}
_WEIGHTS = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in _SHAPES.items()}
_MODEL = gguf_bytes(_WEIGHTS, {"general.architecture": "llama"})
_ADAPTER = safetensors_bytes(pair("model.layers.0.mlp.up_proj", 2, 256))
_NAMES = (*_SHAPES, "model.diffusion_model.blk.0.ffn_up.weight", "", "\x1b[2J", "\udc80", "x" * 2000)
_VALUES = (1.0, 0.0, 50.0, 0.5, 1e-45, 1e-20, 1e20, 3e38, -1.0, np.nan, np.inf)
_OTHER_SHAPES = ((1, 256), (2, 256), (3, 256), (512,), (1, 255), (0,), (), (1, 1), (2, 1), (3, 1))
_TYPES = ("q4_k", "q4_0", "q8_0", "q2_k", "q3_k", "q5_1", "q6_k", "iq4_nl", "iq4_xs", "tq2_0", "mxfp4")


def attempt(choices, folder):
    is_gguf, type_name, dry_run = choices.one_in(2), choices.pick(_TYPES), choices.one_in(3)
    is_damaged = choices.one_in(4)
    entries = {
        choices.pick(_NAMES) if choices.one_in(8) else name: (_array(choices, rows, 256), _array(choices, rows, 1))
        for name, rows in zip(_SHAPES, (1, 2), strict=False)
    }
    content = _as_gguf(choices, entries) if is_gguf else _as_dat(choices, entries)
    if is_damaged:  # where the structure is
        content = choices.damaged(content[:256]) + content[256:]
    paths = [folder / name for name in ("model.gguf", "adapter.safetensors", "imatrix")]
    for path, data in zip(paths, (_MODEL, _ADAPTER, content), strict=True):
        path.write_bytes(data)
    return outcomes.merge(*paths[:2], folder / "out.gguf", imatrix=paths[2], type=type_name, dry_run=dry_run)


def _array(choices, *shape):
    array = filled(*(choices.pick(_OTHER_SHAPES) if choices.one_in(8) else shape))
    array[...] = choices.pick(_VALUES[:8])
    for _ in range(choices.below(3) if array.size else 0):
        array.flat[choices.below(array.size)] = choices.pick(_VALUES)
    return array


def _as_gguf(choices, entries):
    tensors = {}
    for name, arrays in entries.items():
        for ending, array in zip((".in_sum2", ".counts"), arrays, strict=True):
            if not choices.one_in(16):
                tensors[name + ending] = array.view(np.int32) if choices.one_in(16) else array
    return gguf_bytes(tensors, {"general.type": "imatrix"})


def _as_dat(choices, entries):
    def number(right):
        return struct.pack("<I", choices.integer() % 2**32 if choices.one_in(12) else right)

    content = number(len(entries))
    for name, (sums, _) in entries.items():
        spelled = name.encode(errors="surrogateescape")
        content += number(len(spelled)) + spelled + number(2) + number(sums.size) + sums.tobytes()
    return content
