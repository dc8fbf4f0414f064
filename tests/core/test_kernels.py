"""The tuned kernels against float64, at awkward shapes and ranks."""

import numpy as np
import pytest

from lorabake import _core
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
