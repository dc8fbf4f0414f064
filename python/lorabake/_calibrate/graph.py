"""Reads the input of each product with a weight out of llama.cpp's graph, as llama-imatrix does.

llama-cpp-python has no binding for `ggml_tensor`, and its ggml is not ours, so the layout is checked at run time.
"""

import ctypes
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorabake._base.errors import LorabakeError
from lorabake._calibrate.activations import Recorder
from lorabake._calibrate.llama import Step

# Most of a sequence's attention goes to its first token, so an error in that token's key or value reaches all the
# others. In the inputs of attention it therefore counts as this share of the whole sequence.
SINK_SHARE = 0.25

_FEEDS_ATTENTION = re.compile(r"\.attn_(q|k|v|qkv|q_a|kv_a_mqa|kv_b)\.weight$")
_F32, _I32 = 0, 26  # GGUF fixes these numbers
_POINTER, _SIZE, _COUNT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64


class _Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", _POINTER),
        ("ne", _COUNT * 4),
        ("nb", _SIZE * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", _POINTER * 3),
    )


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", _SIZE), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_init": (_POINTER, _InitParams),
    "ggml_free": (None, _POINTER),
    "ggml_new_tensor_3d": (_POINTER, _POINTER, ctypes.c_int, _COUNT, _COUNT, _COUNT),
    "ggml_mul_mat": (_POINTER, _POINTER, _POINTER, _POINTER),
    "ggml_mul_mat_id": (_POINTER, _POINTER, _POINTER, _POINTER, _POINTER),
    "ggml_get_name": (ctypes.c_char_p, _POINTER),
    "ggml_nbytes": (_SIZE, _POINTER),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
}


class InputObserver:
    """An `Observer` that records the inputs of the weights in `names`, each times the root of what it counts."""

    def __init__(self, names: Collection[str], recorder: Recorder) -> None:
        self._ggml, self._names, self._recorder = _load_ggml(), set(names), recorder
        self._product, self._expert_product = _product_ops(self._ggml)
        self._owners: dict[tuple[int, int | None], str] = {}  # by the addresses of an input and its experts
        self._weights = self._gains = self._gains_for_attention = np.ones(1, np.float32)

    def count_as(self, weights: Sequence[float]) -> None:
        """Sets how many times the token at each position counts, in the sequences that come next."""
        self._weights = np.array(weights, np.float32)

    def expect(self, steps: Sequence[Step]) -> None:
        positions = np.array([[step.position] for step in steps])
        own = self._weights[positions]
        with_sinks = np.where(positions, own, np.maximum(own, SINK_SHARE * self._weights.sum()))
        self._gains, self._gains_for_attention = np.sqrt(own), np.sqrt(with_sinks)

    def __call__(self, address: int, is_asking: bool) -> bool:
        node = _Tensor.from_address(address)
        if node.op != self._product and node.op != self._expert_product:
            return False
        weight, source, experts = node.src
        name = self._ggml.ggml_get_name(weight).decode(errors="replace")
        name = name.split("#")[1] if "#" in name else name  # a copy on a device is BACKEND#NAME#N
        if name not in self._names or _Tensor.from_address(source).type != _F32:
            return False
        if is_asking:
            return self._is_owner(name, source, experts)
        rows = self._read(source, np.float32)
        columns, matrices = rows.shape[-1], _Tensor.from_address(weight).ne[2]
        routes = None
        if experts:  # a token has one row for all its experts, or one for each
            routes = self._read(experts, np.int32).reshape(rows.size // columns, -1)
        elif matrices > 1:  # one for each attention head
            heads = np.arange(rows.shape[1], dtype=np.int32) // (rows.shape[1] // matrices)
            routes = np.broadcast_to(heads[:, None], rows.shape[:3]).reshape(-1, 1)
        gains = self._gains_for_attention if _FEEDS_ATTENTION.search(name) else self._gains
        tokens = rows.shape[1] if experts else rows.size // columns
        # Rows that go by heads, or are a part of the batch, cannot be matched with its tokens.
        weighted = rows.reshape(tokens, -1) * (gains if tokens == len(gains) else self._gains.mean())
        self._recorder.add(name, weighted.reshape(-1, columns), matrices, routes)
        return True

    def _is_owner(self, name: str, source: int, experts: int | None) -> bool:
        """Whether this weight is the first of those that have its input."""
        if name in self._recorder.inputs:
            self._owners.clear()  # another graph has begun, whose addresses mean other things
            return True
        owner = self._owners.setdefault((source, experts), name)
        if owner != name:
            self._recorder.share(name, owner)
            self._names.remove(name)
        return owner == name

    def _read(self, address: int, dtype: type[np.generic]) -> NDArray[Any]:
        """A tensor's values, from whichever device, on four axes."""
        tensor, content = _Tensor.from_address(address), np.empty(self._ggml.ggml_nbytes(address), np.uint8)
        self._ggml.ggml_backend_tensor_get(address, content.ctypes.data, 0, content.size)
        return np.ndarray(tensor.ne[::-1], dtype, content, strides=tensor.nb[::-1])


def _load_ggml() -> Any:
    import llama_cpp

    bindings: Any = llama_cpp.llama_cpp
    library = bindings.load_shared_library("ggml-base", bindings._base_path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _product_ops(ggml: Any) -> tuple[int, int]:
    """The numbers of MUL_MAT and MUL_MAT_ID, from a small graph in which each field that we read has a known value."""
    context = ggml.ggml_init(_InitParams(2**16, None, True))
    shapes = ((_F32, 3, 5, 7), (_F32, 3, 2, 14), (_I32, 2, 14, 1))
    sources = [ggml.ggml_new_tensor_3d(context, *shape) for shape in shapes]
    plain = _Tensor.from_address(ggml.ggml_mul_mat(context, *sources[:2]))
    routed = _Tensor.from_address(ggml.ggml_mul_mat_id(context, *sources))
    experts = _Tensor.from_address(sources[2])
    found = (plain.src[:], routed.src[:], routed.ne[:], routed.nb[:], experts.type, experts.op)
    ops = plain.op, routed.op
    ggml.ggml_free(context)
    if found != ([*sources[:2], None], sources, [5, 2, 14, 1], [4, 20, 40, 560], _I32, 0) or len({0, *ops}) < 3:
        problem = "This version of llama-cpp-python lays out its tensors in a way that lorabake does not know"
        raise LorabakeError("unsupported", f"{problem}. Upgrade lorabake, or install llama-cpp-python 0.3.38.")
    return ops
