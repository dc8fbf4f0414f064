"""The tuned kernels against float64, at awkward shapes and ranks."""

import gguf
import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.core import CODEC_TYPES, SMALL_FLOAT_TYPES, awkward_case, exact_case, merge_one, tensor, values_of
from support.files import SAFETENSORS_TYPES, kept


@pytest.mark.parametrize("rank", [1, 3, 130])
@pytest.mark.parametrize("type_name", CODEC_TYPES)
def test_nearest_is_the_cast_or_ggmls_quantization_of_the_sum(type_name, rank):
    stored, adapter, change = awkward_case(type_name, rank)
    summed = merge_one(stored, adapter, type_name="F32").values
    np.testing.assert_allclose(summed, values_of(stored) + change, rtol=0, atol=5e-8)
    merged = merge_one(stored, adapter, rounding="nearest").values
    np.testing.assert_array_equal(merged, values_of(tensor("", summed, type_name)))


@pytest.mark.parametrize(("type_name", "end"), [("Q4_0", 8), ("Q4_1", 15), ("Q5_0", 16), ("Q5_1", 31), ("Q8_0", 127)])
def test_types_without_a_search_get_ggmls_bytes(type_name, end):
    rng = np.random.default_rng(0)
    lowest = 0 if type_name.endswith("_1") else -end
    ties = rng.integers(2 * lowest, 2 * end, (37, 32)).astype(np.float32) / 2
    ties[:, 5], ties[:, 9] = end, lowest
    of_any_size = rng.normal(size=(101, 32)) * 10 ** rng.uniform(-9, 4, (101, 1))
    flat = np.repeat([[0], [0.3], [-0.3]], 32, axis=1)
    values = np.concatenate([ties, ties[:, ::-1], np.nextafter(ties, 0), of_any_size, flat], dtype=np.float32)
    expected = gguf.quants.quantize(values, gguf.GGMLQuantizationType[type_name])
    assert _core.quantize(values, type_name, 32) == expected.tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e7, -1e7])
@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_types_without_a_search_refuse_what_no_scale_holds(type_name, value):
    values = np.ones((19, 32), np.float32)
    values[18, 7] = value
    with pytest.raises(LorabakeError, match=f"do not fit {type_name}"):
        _core.quantize(values, type_name, 32)


@pytest.mark.parametrize("rounding", ["stochastic", "auto"])
@pytest.mark.parametrize("rank", [1, 3, 130])
@pytest.mark.parametrize("type_name", CODEC_TYPES)
def test_the_change_is_kept_and_measured(type_name, rank, rounding):
    stored, adapter, change = exact_case(type_name, rank)
    base = values_of(stored)
    merged = merge_one(stored, adapter, rounding=rounding)

    assert kept(base, merged.values, change) == pytest.approx(1, abs=0.06)
    assert merged.result.share.kept == pytest.approx(kept(base, merged.values, change), abs=1e-4)
    noise = np.linalg.norm(merged.values - base - change) / np.linalg.norm(base)
    assert merged.result.noise == pytest.approx(noise, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("type_name", SMALL_FLOAT_TYPES)
def test_every_float_code_is_read_and_every_tie_rounds_to_even(type_name):
    dtype = np.dtype(SAFETENSORS_TYPES[type_name])
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.float32)
    stored = _core.Tensor("x", type_name, codes.shape, _core.Source.memory(codes.tobytes()))
    np.testing.assert_array_equal(
        np.frombuffer(stored.read_f32(), np.float32)[np.isfinite(values)], values[np.isfinite(values)]
    )

    finite = np.unique(values[np.isfinite(values)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    wanted = np.concatenate([finite, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    merged = merge_one(tensor("x", np.zeros_like(wanted), type_name), {"x.diff": wanted}, rounding="nearest")
    np.testing.assert_array_equal(merged.values, wanted.astype(dtype).astype(np.float64))
