"""The limits of csrc/base/limits.h: a file at each one is read, and a file past it is refused by name."""

import json
import struct

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from lorabake._adapters import open_adapter
from support.core import bind, decode, tensor
from support.files import normal, quantize, write_gguf
from support.headers import gguf_bytes, gguf_entry, read, safetensors_bytes, string
from support.layouts import Component, Layout, Placement, Span, Target

MIB = 2**20
EMPTY = '{"dtype":"F16","shape":[0],"data_offsets":[0,0]}'
U8, STRING, ARRAY = 0, 8, 9


def with_entries(*values):
    entries = [gguf_entry(b"%d" % index, *value) for index, value in enumerate(values)]
    return gguf_bytes(keys=b"".join(entries), key_count=len(entries))


def byte_array(length):
    return ARRAY, struct.pack("<IQ", U8, length) + bytes(length)


def one_tensor(name="x", shape=(0,), more="0"):
    return safetensors_bytes(
        f'{{"{name}":{{"dtype":"U8","shape":{list(shape)},"data_offsets":[0,0],"more":{more}}}}}'.encode(), 0
    )


def many_values(count):
    """An array counts as a value too."""
    whole, rest = divmod(count, 4000)
    return with_entries(*[byte_array(3999)] * whole, *[(U8, b"\0")] * rest)


FILES = {
    "GGUF tensors": (200_000, lambda count: gguf_bytes(*((b"%d" % i, [0], 0, 0) for i in range(count)))),
    "GGUF name": (512, lambda size: gguf_bytes((b"n" * size, [4], 0, 0))),
    "GGUF key": (512, lambda size: gguf_bytes(keys=gguf_entry(b"k" * size, U8, b"\0"), key_count=1)),
    "GGUF dimensions": (16, lambda count: gguf_bytes((b"x", [1] * count, 0, 0))),
    "GGUF entries": (100_000, lambda count: with_entries(*[(U8, b"\0")] * count)),
    "GGUF header": (64 * MIB, lambda size: with_entries(byte_array(size - 24 - 25))),
    "GGUF values": (1_000_000, many_values),
    "GGUF text": (
        16 * MIB,
        lambda size: with_entries(
            *[(STRING, string(bytes(part))) for part in (8 * MIB, 4 * MIB, size - 12 * MIB - len("012"))]
        ),
    ),
    "GGUF nesting": (
        8,
        lambda depth: with_entries((ARRAY, struct.pack("<IQ", ARRAY, 1) * (depth - 1) + struct.pack("<IQ", U8, 0))),
    ),
    "safetensors tensors": (
        200_000,
        lambda count: safetensors_bytes(("{" + ",".join(f'"{i}":{EMPTY}' for i in range(count)) + "}").encode(), 0),
    ),
    "safetensors name": (512, lambda size: one_tensor("n" * size)),
    "safetensors dimensions": (16, lambda count: one_tensor(shape=[0] * count)),
    "safetensors entries": (
        100_000,
        lambda count: safetensors_bytes({"__metadata__": dict.fromkeys(range(count), "")}, 0),
    ),
    "safetensors header": (32 * MIB, lambda size: safetensors_bytes(b"{}".ljust(size), 0)),
    "JSON values": (500_000, lambda count: one_tensor(more=[0] * (count - 8))),
    "JSON fractions": (100_000, lambda count: one_tensor(more=[0.5] * count)),
    "JSON nesting": (64, lambda depth: one_tensor(more="[" * (depth - 2) + "]" * (depth - 2))),
}


@pytest.mark.parametrize("case", FILES)
def test_a_file_is_read_up_to_each_limit(case):
    most, make = FILES[case]
    read(make(most))
    with pytest.raises(LorabakeError, match=f"over the limit of {most} ") as raised:
        read(make(most + 1))
    assert raised.value.code == "invalid_file"


def test_names_count_as_text():
    with pytest.raises(LorabakeError, match=f"limit of {16 * MIB} bytes of text"):
        read(gguf_bytes(*((b"%512d" % index, [0], 0, 0) for index in range(16 * MIB // 512 + 1))))


def test_what_was_passed_over_has_the_same_limits():
    header = read(with_entries((STRING, string(b"t" * (8 * MIB + 1))), byte_array(1_000_000)))
    assert header.metadata == {}
    assert header.read_value("0") == "t" * (8 * MIB + 1)
    with pytest.raises(LorabakeError, match="limit of 1000000 values"):
        header.read_value("1")


@pytest.mark.parametrize(
    "value",
    [
        *("0", "-0", "10", "0.5", "-1.25e+3", "1E-2", "1" + "0" * 30, "1e-999", '"\\u00e9\\/"', " [ ] ", '{"a" : { }}'),
        *("01", "+1", ".5", "1.", "-", "1e", "1e+", "--1", "0x1", "[1,]", "[,]", "[1 2]", '{"a":1,}', "{1:1}", "nul"),
        *('"\\x"', '"\\u12"', '"\\u-123"', '"\t"', "\0", "tru e", "1]"),
    ],
)
def test_json_is_what_python_takes_for_json(value):
    def accepts(reader, refusal):
        try:
            reader()
        except refusal:
            return False
        return True

    expected = accepts(lambda: json.loads(value), ValueError)
    assert accepts(lambda: read(one_tensor(more=value)), LorabakeError) == expected


def test_a_nul_in_a_name_does_not_cut_the_message_short():
    with pytest.raises(LorabakeError, match="occurs twice"):
        read(gguf_bytes((b"a\0b", [4], 0, 0), (b"a\0b", [4], 0, 32)))


def layout_of(*targets, prefixes=("",), components=1):
    return Layout("test", [Component("model", "model", prefixes, targets)] * components).to_json()


LAYOUTS = {
    "components": (64, lambda count: layout_of(components=count)),
    "prefixes": (4096, lambda count: layout_of(prefixes=[""] * count)),
    "placements": (16_384, lambda count: layout_of(Target(["x"], (1,), [Placement("x")] * count))),
    "string": (2048, lambda size: layout_of(Target(["x"], (1,), [], refusal="r" * size))),
    "dimensions": (16, lambda count: layout_of(Target(["x"], [1] * count, []))),
    "orders": (4_000_000, lambda count: layout_of().replace('"orders":[]', f'"orders":[[0],[{"0," * (count - 2)}0]]')),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_layout_is_read_up_to_each_limit(case):
    most, make = LAYOUTS[case]
    _core.LoraModel({}, make(most))
    with pytest.raises(LorabakeError, match=f"over the limit of {most} ") as raised:
        _core.LoraModel({}, make(most + 1))
    assert raised.value.code == "invalid_config"


def test_a_layouts_members_may_come_in_any_order():
    layout = json.loads(layout_of(Target(["x"], (2, 1), [Placement("x", Span(0, 2, (1, 0)))])))
    model = _core.LoraModel({"model": [tensor("x", np.zeros((2, 1)))]}, json.dumps(layout, sort_keys=True, indent=1))
    model.add(adapter_of({"x.diff": np.array([[1], [2]])}))
    model.run([_core.Task("model", "x", sink=_core.Sink.memory(result := bytearray(8)))])
    assert struct.unpack("<2f", result) == (2, 1)


def adapter_of(tensors):
    """A shape stands for a tensor of ones."""
    arrays = {name: np.ones(each) if isinstance(each, tuple) else each for name, each in tensors.items()}
    return _core.AdapterData("adapter", [tensor(name, array) for name, array in arrays.items()])


def reasons(shape, tensors, *targets):
    model = _core.LoraModel({"model": [tensor("x", np.zeros(shape))]}, layout_of(*targets) if targets else None)
    return {key.reason for key in model.add(adapter_of(tensors)).unmatched}


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (Target(["x"], (4, 2**40), [Placement("x", columns=Span(0, 6), width=6)]), "limit of 16 times"),
        (Target(["x"], (4, 6), [Placement("x")] * 2), "overlap"),
        (Target(["x"], (4, 6), [Placement("x", Span(0, 1)), Placement("x", Span(1, 1), width=12)]), "different shape"),
    ],
)
def test_a_layout_is_in_proportion_to_the_model(target, words):
    [reason] = reasons((4, 6), {"x.ia3_l": (4, 1)}, target)
    assert words in reason


def pair(rows, rank, columns):
    return {"x.lora_up.weight": (rows, rank), "x.lora_down.weight": (rank, columns)}


def grown(rows, columns):
    return pair(rows, 1, columns) | {"x.reshape_weight": np.array([rows, columns])}


PREFIXES = [
    *("", "base_model.model.", "model.diffusion_model.", "diffusion_model.", "transformer.", "unet."),
    *("lora_unet_", "lora_unet__", "lora_transformer_", "lycoris_"),
]
MODULES = {
    "rank": (16_384, (1, 1), lambda rank: pair(1, rank, 1)),
    "experts' rank": (
        16_384,
        (2, 1, 1),
        lambda rank: {"x.lora_B.weight": (2, 1, rank), "x.lora_A.weight": (2, rank, 1)},
    ),
    "LoKr's rank": (
        16_384,
        (1, 1),
        lambda rank: {"x.lokr_w1_a": (1, rank), "x.lokr_w1_b": (rank, 1), "x.lokr_w2": (1, 1)},
    ),
    "core's rank": (
        16_384,
        (1, 1),
        lambda rank: pair(1, 1, 1) | {"x.lora_up.weight": (1, rank), "x.lora_mid.weight": (rank, 1)},
    ),
    "terms": (64, (1, 2), lambda terms: {"x.oft_R.weight": (1, 1), "x.oft_series_terms": terms}),
    "tokens": (100_000, (100_001, 1), lambda count: {"x.token_rows": (count, 1), "x.token_indices": np.arange(count)}),
    "replacements": (
        8,
        (1, 1),
        lambda count: {f"{prefix}x.set_weight": (1, 1) for prefix in PREFIXES[:count]},
    ),
    "growth": (16, (64, 128), lambda times: grown(64, 128 * times)),
}


@pytest.mark.parametrize("case", MODULES)
def test_a_module_is_bound_up_to_each_limit(case):
    most, shape, make = MODULES[case]
    assert reasons(shape, make(most)) == set()
    [reason] = reasons(shape, make(most + 1))
    assert f"over the limit of {most} " in reason


@pytest.mark.parametrize(("suffix", "shape"), [("oft_blocks", (1, 8193, 8193)), ("oft_R.weight", (1, 8193 * 4096))])
def test_a_rotations_block(suffix, shape):
    blocks = _core.Tensor(f"x.{suffix}", "F16", shape, _core.Source.memory(np.zeros(shape, np.float16)))
    [info] = _core.describe(_core.AdapterData("adapter", [blocks]))
    assert "over the limit of 8192 " in info.problem


def test_two_adapters_cannot_multiply_their_growth():
    model = _core.LoraModel({"model": [tensor("x", np.zeros((64, 128)))]}, None)
    assert model.add(adapter_of(grown(64, 128 * 16))).unmatched == []
    assert "limit of 16 times" in model.add(adapter_of(grown(64 * 16, 128))).unmatched[0].reason


def test_an_adapter_that_holds_every_value_may_grow_further():
    target = Target(["x"], (2, 128), [Placement("x")], grows="rows")
    assert reasons((2, 128), {"x.set_weight": (1000, 128)}, target) == set()


@pytest.mark.parametrize(
    ("shape", "tensors"),
    [
        ((1, 8192), pair(1, 1, 8192) | {"x.lora_up.weight": (1, 8192), "x.lora_mid.weight": (8192, 1)}),
        ((1, 1, 8192), {"x.a1.weight": (1, 1), "x.a2.weight": (1, 1), "x.b1.weight": (1, 1), "x.b2.weight": (1, 8192)}),
    ],
    ids=["Tucker", "GLoRA"],
)
def test_small_factors_cannot_multiply_out_to_much_more_than_their_weight(shape, tensors):
    [reason] = reasons(shape, tensors)
    assert "multiply out to is over the limit" in reason


@pytest.mark.parametrize(
    "tensors",
    [
        {"x.lokr_w1": (1, 1), "x.lokr_w2_a": (2**18, 1), "x.lokr_w2_b": (1, 2**18)},
        {"x.lokr_w1": (1, 2**18), "x.lokr_w2": (1, 2**18)},
        pair(1, 1, 2**18) | {"x.lora_mid.weight": (1, 1, 2**18)},
        {"x.lora_B.weight": (2, 2**18, 1), "x.lora_A.weight": (2, 1, 2**18)},
    ],
    ids=["factored LoKr", "LoKr", "Tucker", "experts"],
)
def test_a_change_of_hundreds_of_gigabytes_is_described_but_not_measured(tensors):
    [info] = _core.describe(adapter_of(tensors), measure=True)
    assert (info.problem, info.change_rms) == ("", None)


def test_a_lokr_of_real_size_is_measured():
    adapter = adapter_of({"x.lokr_w1": (4, 4), "x.lokr_w2_a": (3072, 2), "x.lokr_w2_b": (2, 768)})
    assert _core.describe(adapter, measure=True)[0].change_rms == 2


def test_a_reason_does_not_grow_with_the_keys_that_each_get_it():
    spellings = {f"x.lora_A.{index}.weight": (1, 1) for index in range(1000)}
    [reason] = reasons((1, 1), spellings | {"x.token_rows": (2, 1), "x.token_indices": (1,)})
    assert reason.count("lora_down.weight") == 1


@pytest.mark.parametrize(
    "tensors",
    [{"x.oft_R.weight": (1, 1), "x.oft_series_terms": 0.5}, {"x.token_rows": (1, 2), "x.token_indices": [0.5]}],
)
def test_a_fraction_is_not_taken_for_a_count_or_an_index(tensors):
    [reason] = reasons((2, 2), tensors)
    assert "0.5" in reason


def test_patches_of_one_module_cannot_see_a_tensor_in_two_shapes():
    experts = {"x.lora_B.weight": (2, 8, 1), "x.lora_A.weight": (2, 1, 32)}
    assert reasons((2, 8, 32), experts) == reasons((2, 8, 32), {"x.ia3_l": (2, 1)}) == set()
    [reason] = reasons((2, 8, 32), experts | {"x.ia3_l": (2, 1)})
    assert "different shape" in reason


def test_a_quantized_factor_of_an_embedding(tmp_path):
    """It is stored transposed, and decoded only as it is read."""
    table, down, up = normal(0, 5, 6), normal(1, 5, 32), normal(2, 6, 32)
    path = write_gguf(tmp_path / "a.gguf", {"token_embd.weight.lora_a": down, "token_embd.weight.lora_b": (up, "Q8_0")})
    model = bind([tensor("token_embd.weight", table)], [])
    assert model.add(open_adapter(path).resolve().data).unmatched == []
    model.run([_core.Task("model", "token_embd.weight", sink=_core.Sink.memory(result := bytearray(table.nbytes)))])
    expected = table + down @ decode(quantize(up, "Q8_0").tobytes(), "Q8_0", up.shape).T
    np.testing.assert_allclose(decode(bytes(result), "F32", table.shape), expected, rtol=0, atol=1e-7)
