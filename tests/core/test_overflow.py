"""A result that does not fit its type is an error: never infinity, NaN, or a value cut down to the type's range."""

import ml_dtypes
import numpy as np
import pytest

from lorabake import LorabakeError, _core, apply_lora
from support.algorithms import ALGORITHMS, make_case
from support.command import run
from support.core import bind, decode, merge_one, tensor, values_of
from support.files import lora_pair, normal, read_tensors, write_peft, write_safetensors
from support.merging import HF_UP, INNER, WIDTH, llama_gguf, refusal

SHAPE = (2, 256)
MODULE, FP8 = "double_blocks.0.img_mlp.0", ml_dtypes.float8_e4m3fn
# The codebook types share one path, and all but this one take seconds to set up.
SLOW = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S")
TYPES = [name for name, facts in _core.types().items() if facts.encodable and name not in SLOW]
# Around the largest values of fp8, NVFP4 and F16, then of the f16 scales of each block type, then of f32's squares.
SIZES = [300, 500, 2e3, 3e3, 5e4, 7e4, *(10 ** (power / 2) for power in range(11, 21)), 1e18, 1e20, 1e30, 3e38]


def merged(stored, change, type_name, rounding):
    facts = _core.types()[type_name]
    data = bytearray(np.prod(SHAPE) // facts.block_weights * facts.block_bytes)
    task = _core.Task("model", stored.name, sink=_core.Sink.memory(data), type=type_name)
    adapters = [] if change is None else [({"x.diff": change}, 1)]
    bind([stored], adapters).run([task], rounding=rounding, threads=1)
    return decode(bytes(data), type_name, SHAPE)


def roundings(type_name):
    return ["auto", "nearest"] + ["stochastic"] * _core.types()[type_name].has_unbiased_rounding


def error_of(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("route", ["kept", "retyped", "retyped only"])
@pytest.mark.parametrize("type_name", TYPES)
def test_result_is_as_good_as_a_small_one_or_refused(type_name, route):
    """Rounding error goes with the size of the values, so whatever is worse at a larger size has been clipped."""
    pattern = normal(1, *SHAPE).astype(np.float64)
    pattern /= np.abs(pattern).max()

    def error_at(size, rounding):
        if route == "retyped only":
            return error_of(merged(tensor("x.weight", size * pattern), None, type_name, rounding), size * pattern)
        stored = tensor("x.weight", normal(0, *SHAPE), type_name if route == "kept" else "F32")
        return error_of(merged(stored, size * pattern, type_name, rounding), values_of(stored) + size * pattern)

    for rounding in roundings(type_name):
        usual = max(error_at(size, rounding) for size in (10, 13, 17, 23))
        for size in SIZES:
            try:
                error = error_at(size, rounding)
            except LorabakeError as caught:
                error = 0 if caught.code == "overflow" else caught
            assert error <= 1.5 * usual + 1e-7, (rounding, size)


@pytest.mark.parametrize("type_name", TYPES)
def test_sum_beyond_f32_is_refused(type_name):
    huge = np.full(SHAPE, 3e38, np.float32)
    for rounding in roundings(type_name):
        with pytest.raises(LorabakeError, match="too large") as caught:
            merged(tensor("x.weight", huge), huge, type_name, rounding)
        assert caught.value.code == "overflow"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("type_name", TYPES)
def test_weight_that_is_not_finite_is_refused(type_name, value):
    weights = normal(0, *SHAPE)
    weights[1, 77] = value
    for rounding in roundings(type_name):
        with pytest.raises(LorabakeError, match="damaged") as caught:
            merged(tensor("x.weight", weights), normal(1, *SHAPE), type_name, rounding)
        assert caught.value.code == "not_finite"


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q8_0"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_with_huge_tensors_is_right_or_refused(name, type_name):
    shape = (16, 32)
    case = make_case(name, shape)
    for weight_size, strength in ((1, 3e38), (1e20, 1), (1e37, 1), (1e37, 100)):
        stored = tensor("x.weight", normal(0, *shape) * (1 if type_name == "Q8_0" else weight_size), type_name)
        try:
            result = merge_one(stored, case.named("x"), strength).values
        except LorabakeError as caught:
            result = caught.code
        if isinstance(result, str):
            assert result == "overflow"
        else:
            weights = values_of(stored)
            expected = case.merged(weights, strength)  # weight + change, which cancels where a huge weight is replaced
            allowed = 0.02 * np.linalg.norm(expected) + 1e-6 * np.linalg.norm(weights)
            assert np.linalg.norm(result - expected) <= allowed, (weight_size, strength)


@pytest.mark.parametrize("name", ["dora-rows", "dora-channels", "dora-peft"])
def test_dora_whose_norms_overflow_is_refused(name):
    """Dividing by an infinite norm would give weights of zero."""
    arrays = make_case(name, (16, 32)).named("x")
    arrays = {key: array * np.float32(1e12 if array.size > 32 else 1) for key, array in arrays.items()}
    with pytest.raises(LorabakeError) as caught:
        merge_one(tensor("x.weight", normal(0, 16, 32)), arrays)
    assert caught.value.code == "overflow"


@pytest.mark.parametrize("scale_type", [np.float16, np.float32])
@pytest.mark.parametrize("size", [1e6, 1e30])
def test_scaled_fp8_gets_a_scale_that_holds_it_or_is_refused(tmp_path, scale_type, size):
    weights = {f"{MODULE}.weight": np.ones((8, 8), FP8), f"{MODULE}.scale_weight": np.array(1, scale_type)}
    base = write_safetensors(tmp_path / "base.safetensors", weights)
    adapter = write_safetensors(tmp_path / "ink.safetensors", lora_pair(MODULE, 8, 8, deviation=size)[0])
    if size == 1e6 and scale_type == np.float32:
        stored = read_tensors(apply_lora(base, adapter, tmp_path / "out.safetensors").output)
        result = stored[f"{MODULE}.weight"].values * stored[f"{MODULE}.scale_weight"].values
        assert error_of(result, 1 + lora_pair(MODULE, 8, 8, deviation=size)[1]) < 2**-4
    else:
        refusal(tmp_path, "overflow", base, adapter, "out.safetensors")


@pytest.mark.parametrize("output", ["out.gguf", "out.safetensors"])
def test_conversion_refuses_a_scale_beyond_f32(tmp_path, output):
    adapter = write_peft(tmp_path / "style", lora_pair(HF_UP, INNER, WIDTH)[0], r=4, lora_alpha=1e39)
    model = ["-m", llama_gguf(tmp_path / "base.gguf")] if output.endswith(".gguf") else []
    outcome = run("convert", *model, "--lora", adapter, "-o", tmp_path / output, "--json")
    assert outcome.json["error"]["code"] in ("overflow", "not_finite", "invalid_config")
    assert not (tmp_path / output).exists()
