"""From one memory to another the codecs work with no copy between. That gives the bytes of a merge in place."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from lorabake import _core
from support.core import CODEC_TYPES, bind, merge, tensor
from support.files import lora_pair, normal
from support.layouts import Placement, Span, Target

ROWS = 70


def case(type_name, algorithm):
    """Rows 9 to 48 are adapted, and every third of those has no change, unless it is a DoRA's."""
    columns = {1: 299, 32: 352, 64: 320, 256: 768}[_core.types()[type_name].block_weights]
    stored = tensor("x.weight", normal(0, ROWS, columns), type_name)
    pair, change = lora_pair("x", 40, columns, 7, deviation=0.015)
    for array in (pair["x.lora_B.weight"], change):
        array[::3] = 0
    magnitudes = {"x.dora_scale": np.full((40, 1), 0.02 * columns**0.5)}
    adapter = {"lora": pair, "dora": pair | magnitudes, "difference": {"x.diff": change}}[algorithm]
    return stored, [(adapter, 0.8)], [Target(["x.weight"], (40, columns), [Placement("x.weight", Span(9, 40))])]


def fenced(size):
    """Bytes that end where the memory does."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    return pages[room - size : room]


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
@pytest.mark.parametrize("algorithm", ["lora", "dora", "difference"])
@pytest.mark.parametrize("type_name", CODEC_TYPES)
def test_both_routes_give_the_same_bytes_and_figures(type_name, algorithm, rounding):
    stored, adapters, targets = case(type_name, algorithm)
    direct, in_place = (
        merge([stored], adapters, targets, in_place=choice, rounding=rounding)["x.weight"] for choice in (False, True)
    )
    assert direct.data == in_place.data != stored.read()
    assert direct.result.share.kept == in_place.result.share.kept


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("type_name", CODEC_TYPES)
def test_nothing_past_either_end_is_touched(type_name):
    stored, _, _ = case(type_name, "lora")
    adapters = [(lora_pair("x", *stored.shape, 7, deviation=0.015)[0], 1)]
    source, destination = fenced(stored.nbytes), fenced(stored.nbytes)
    source[:] = np.frombuffer(stored.read(), np.uint8)
    at_the_fence = _core.Tensor(stored.name, type_name, stored.shape, _core.Source.memory(source.data))
    bind([at_the_fence], adapters).run([_core.Task("model", stored.name, sink=_core.Sink.memory(destination.data))])
    assert destination.tobytes() == merge([stored], adapters, in_place=True)["x.weight"].data
