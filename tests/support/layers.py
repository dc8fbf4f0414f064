"""ComfyUI's quantized layers, by float64 formulas. The oracle tests hold `decode` against comfy-kitchen."""

import json
from functools import reduce

import ml_dtypes
import numpy as np

from support.files import read_tensors

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CODEBOOK = np.sinh(np.linspace(-1.2, 1.25, 16)).astype(np.float32) / 1.6
SETTINGS = {
    "int8": {"format": "int8_tensorwise"},
    "int8-one-scale": {"format": "int8_tensorwise"},
    "int8-rotated": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    "int8-rotated-64": {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}},
    "w4a4": {"format": "convrot_w4a4"},
    "w4a8": {"format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": 256},
    "nvfp4": {"format": "nvfp4"},
    "mxfp8": {"format": "mxfp8"},
}
# The mean distance between neighbouring values, for Gaussian weights of deviation 1.
STEPS = {"int8": 0.025, "w4a4": 0.45, "w4a8": 0.25, "nvfp4": 0.27, "mxfp8": 0.07}
_GROUPS = {"int8-rotated": 256, "int8-rotated-64": 64, "w4a4": 256, "w4a8": 256}


def step_of(kind):
    return STEPS[kind.partition("-")[0]]


def note(**settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def rotate(kind, values):
    if kind not in _GROUPS:
        return values
    factor = 0.5 - np.fliplr(np.eye(4))
    matrix = reduce(np.kron, [factor] * round(np.log2(_GROUPS[kind]) / 2))
    return (values.reshape(-1, len(matrix)) @ matrix).reshape(values.shape)


def _tile_order(rows, blocks):
    """Where each block's scale lies in the stored tensor, and that tensor's shape."""
    shape = (-(-rows // 128) * 128, -(-blocks // 4) * 4)
    places = np.arange(np.prod(shape)).reshape(shape[0] // 128, shape[1] // 4, 32, 4, 4)
    return places.transpose(0, 3, 2, 1, 4).reshape(shape)[:rows, :blocks], shape


def _tiled(scales):
    order, shape = _tile_order(*scales.shape)
    stored = np.zeros(np.prod(shape), scales.dtype)
    stored[order] = scales
    return stored.reshape(shape)


def _spread(stored, shape, block):
    return stored.ravel()[_tile_order(shape[0], shape[1] // block)[0]].repeat(block, 1)


def _peaks(values, block):
    return np.abs(values).reshape(len(values), -1, block).max(2)


def _packed(low, high):
    return (low.astype(np.uint8) & 15) | (high.astype(np.uint8) << 4)


def _nibbles(packed, order):
    codes = packed.astype(np.int64)
    return np.stack([codes & 15, codes >> 4 & 15][::order], -1).reshape(len(codes), -1)


def encode(kind, module, weights):
    """The layer's tensors by name, with the largest weight of each row or block at the end of its range."""
    values = rotate(kind, np.asarray(weights, np.float64))
    peaks = np.abs(values).max(1, keepdims=True)
    if kind.startswith("int8"):
        scale = np.float32(peaks.max() if kind == "int8-one-scale" else peaks) / np.float32(127)
        parts = {"": np.rint(values / scale).astype(np.int8), "_scale": np.asarray(scale)}
    elif kind == "w4a4":
        codes = np.rint(values / peaks * 7).astype(np.int8)
        parts = {"": _packed(codes[:, ::2], codes[:, 1::2]).view(np.int8), "_scale": np.float32(peaks[:, 0] / 7)}
    elif kind == "w4a8":
        values = values / peaks * 127
        scales = _peaks(values, 16).astype(E4M3)
        codes = np.abs((values / scales.astype(float).repeat(16, 1))[..., None] - CODEBOOK).argmin(-1)
        parts = {"": _packed(codes[:, ::2], codes[:, 1::2]).view(np.int8), "_s_rel": scales, "_codebook": CODEBOOK}
        parts["_s_channel"] = np.float32(peaks[:, 0] / 127)
    elif kind == "nvfp4":
        scale = np.float32(peaks.max() / (6 * 448))
        scales = np.minimum(_peaks(values, 16) / 6 / scale, 448).astype(E4M3)
        codes = np.abs((values / scale / scales.astype(float).repeat(16, 1))[..., None] - E2M1).argmin(-1)
        parts = {"": _packed(codes[:, 1::2], codes[:, ::2]), "_scale": _tiled(scales), "_scale_2": np.asarray(scale)}
    else:
        exponents = np.ceil(np.log2(_peaks(values, 32) / 448))
        parts = {"": (values / 2 ** exponents.repeat(32, 1)).astype(E4M3), "_scale": _tiled(np.uint8(exponents + 127))}
    tensors = {f"{module}.weight{suffix}": part for suffix, part in parts.items()}
    return {**tensors, f"{module}.comfy_quant": note(**SETTINGS[kind])}


def decode(kind, module, tensors):
    """The real weights, from arrays by name or from a file."""
    if not isinstance(tensors, dict):
        tensors = {name: stored.values for name, stored in read_tensors(tensors).items()}

    def part(suffix=""):
        return np.asarray(tensors[f"{module}.weight{suffix}"], np.float64)

    if kind.startswith("int8"):
        values = part() * part("_scale")
    elif kind == "w4a4":
        values = ((_nibbles(part(), 1) ^ 8) - 8) * part("_scale")[:, None]
    elif kind == "w4a8":
        products = np.float32(part("_codebook")[_nibbles(part(), 1)] * part("_s_rel").repeat(16, 1))
        values = np.rint(products).clip(-127, 127) * part("_s_channel")[:, None]
    elif kind == "nvfp4":
        values = E2M1[_nibbles(part(), -1)]
        values = values * _spread(part("_scale"), values.shape, 16) * part("_scale_2")
    else:
        values = part() * 2 ** (_spread(part("_scale"), part().shape, 32) - 127)
    return rotate(kind, values)
