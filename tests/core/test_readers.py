"""The core's readers of GGUF, safetensors and layouts, on good files and on broken ones."""

import struct

import gguf
import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.core import tensor
from support.files import normal, write_gguf, write_safetensors
from support.headers import gguf_bytes, read, safetensors_bytes, string
from support.layouts import Component, Layout, Placement, Span, Target

LONG_NAME = "model.diffusion_model." + "very_long_" * 12 + "name.weight"
ENTRY = {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}


def refusal(content):
    with pytest.raises(LorabakeError) as raised:
        read(content)
    return raised.value


@pytest.fixture
def good_gguf(tmp_path):
    tensors = {LONG_NAME: (normal(0, 3, 64), "Q4_0"), "video": normal(1, 2, 3, 1, 2, 2)}
    return write_gguf(tmp_path / "a.gguf", tensors, metadata={"list": ["é", "b"], "number": 0.5, "flag": True})


def test_gguf_is_read_as_the_gguf_package_reads_it(good_gguf):
    ours, theirs = read(good_gguf.read_bytes()), gguf.GGUFReader(good_gguf)
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in ours.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
    ]
    fields = {key: field for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: field.contents() for key, field in fields.items()}
    assert ours.records == [(key, f.offset, sum(part.nbytes for part in f.parts)) for key, f in fields.items()]


def test_a_long_array_is_read_only_on_request(tmp_path):
    tokens = [f"token {index}" for index in range(20_000)]
    header = read(write_gguf(tmp_path / "a", {"x": normal(0, 2)}, metadata={"tokens": tokens, "last": 1}).read_bytes())
    assert header.metadata == {"general.architecture": "llama", "last": 1}
    assert header.read_value("tokens") == tokens


def test_safetensors_with_scalars_empty_tensors_and_escapes(tmp_path):
    arrays = {'é"\n\U0001f600': normal(0, 2, 3), "scalar": np.float16(2), "empty": np.zeros((0, 4), np.float32)}
    header = read(write_safetensors(tmp_path / "a", arrays, {"format": "pt"}).read_bytes())
    assert {t.name: (t.shape, t.read()) for t in header.tensors} == {
        k: (a.shape, a.tobytes()) for k, a in arrays.items()
    }
    assert header.metadata == {"format": "pt"}
    assert read(safetensors_bytes({"é\U0001f600": ENTRY})).tensors[0].name == "é\U0001f600"


def test_every_cut_of_a_file_is_noticed(good_gguf):
    content = good_gguf.read_bytes()
    last = read(content).tensors[-1]
    for whole in (content[: last.offset + last.nbytes], safetensors_bytes({"x": ENTRY})):
        assert {refusal(whole[:size]).code for size in range(9, len(whole))} == {"truncated"}


def test_no_changed_byte_gets_a_tensor_outside_the_file(good_gguf):
    random = np.random.default_rng(0)
    for content in (good_gguf.read_bytes(), safetensors_bytes({"x": ENTRY, "__metadata__": {"a": "b"}})):
        refused = 0
        for _ in range(2000):
            changed = bytearray(content)
            changed[random.integers(read(content).data_offset)] = random.integers(256)
            try:
                assert all(len(each.read()) == each.nbytes <= len(content) for each in read(changed).tensors)
            except LorabakeError:
                refused += 1
        assert 0 < refused < 2000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\xef\xbb\xbf <html>", "web page"),
        (bytes(1000), "zeros"),
        (b'{"error": "Unauthorized"}\n', 'text that starts with \'{"error": "Unauthorized"}\''),
        (gguf_bytes(version=1), "version 1"),
        (gguf_bytes(version=3 << 24), "big-endian"),
        (gguf_bytes(key_count=2**60), "runs past"),
        (gguf_bytes(keys=string(b"k") + struct.pack("<I", 13), key_count=1), "value type 13"),
        (gguf_bytes(keys=string(b"general.alignment") + struct.pack("<II", 4, 24), key_count=1), "power of two"),
        (gguf_bytes(keys=string(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 20, key_count=1), "nested"),
        (gguf_bytes((b"\xff", [4], 0, 0)), "not text"),
        (gguf_bytes((b"x", [4], 0, 0), (b"x", [4], 0, 32)), "twice"),
        (gguf_bytes((b"x", [16], 0, 0), (b"y", [4], 0, 32)), "overlaps"),
        (gguf_bytes((b"x", [4], 0, 4)), "offset"),
        (gguf_bytes((b"x", [4], 4, 0)), "type 4"),
        (gguf_bytes((b"x", [16, 2], 2, 0)), "Q4_0 blocks"),
        (gguf_bytes((b"x", [2**40, 2**40], 0, 0)), "impossible"),
        (gguf_bytes((b"x", [-4], 0, 0)), "impossible"),
        (safetensors_bytes({"x": ENTRY}, 13), "follow its last tensor"),
        (safetensors_bytes({"x": ENTRY, "y": ENTRY}), "overlap"),
        (safetensors_bytes({"x": ENTRY | {"shape": [2, 2]}}), "takes 8"),
        (safetensors_bytes({"x": ENTRY | {"shape": [2.0, 3]}}), "shape"),
        (safetensors_bytes({"x": ENTRY | {"dtype": "Q4_0"}}), "unknown type"),
        (safetensors_bytes({"x": ENTRY, "__metadata__": {"a": 1}}), "other than strings"),
        (safetensors_bytes(b'{"__metadata__": {}, "__metadata__": {}}'), "repeated"),
        (safetensors_bytes(b'{"\\ud800": 1}'), "surrogate"),
        (safetensors_bytes(b'{"x": ' + b"[" * 1000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_with_its_cause(content, words):
    assert words in refusal(content).message


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        (Placement("x", Span(0, 4, 1)), "reaches past"),
        (Placement("x", Span(0, 4, (0, 1, 2, 4))), "reaches past"),
        (Placement("x", Span(0, 4, (0, 1, 2))), "no order of its length"),
        (Placement("x", Span(-1, 4)), "holds -1"),
    ],
)
def test_a_layout_cannot_reach_outside_its_module(placement, words):
    layout = Layout("test", [Component("model", "model", [""], [Target(["x"], (4, 6), [placement])])])
    with pytest.raises(LorabakeError, match=words):
        _core.LoraModel({"model": []}, layout.to_json())


@pytest.mark.parametrize(
    "placement", [Placement("x", Span(1, 4)), Placement("x", columns=Span(1, 6)), Placement("x", width=7)]
)
def test_a_layout_cannot_reach_outside_its_tensor(placement):
    layout = Layout("test", [Component("model", "model", [""], [Target(["x"], (4, 6), [placement])])])
    model = _core.LoraModel({"model": [tensor("x", np.zeros((4, 6)))]}, layout.to_json())
    [unmatched] = model.add(_core.AdapterData("adapter", [tensor("x.diff", np.ones((4, 6)))])).unmatched
    assert "does not fit" in unmatched.reason
