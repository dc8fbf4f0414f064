"""Rounding with error feedback, on correlated inputs whose true second moments are known."""

from functools import cache

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from lorabake._base.dtypes import byte_count
from lorabake._calibrate.hessian import moments
from support.calibration_inputs import correlated_inputs, output_error
from support.core import TUNED_BLOCK_TYPES, UNEVEN_BLOCK_TYPES, Merged, bind, decode, merge_one, tensor, values_of
from support.files import kept, lora_pair, normal, shares_of

BLOCK_TYPES = [*TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES]
ROWS, COLUMNS = 77, 512  # the rows fill neither their last panel nor their last register


@cache
def calibration(seed=0):
    """The true H, and what is made of 1,024 tokens."""
    inputs, hessian = correlated_inputs(seed, 1024, COLUMNS)
    return hessian, moments(inputs, "x.weight")


def adapter_of(size, rows=ROWS, seed=0):
    """A change of about `size` times the weights."""
    pair, change = lora_pair("x", rows, COLUMNS, seed=seed, deviation=(size * 0.02 / 3) ** 0.5)
    return pair | {"x.alpha": 6.0}, 1.5 * change


def calibrated(stored, adapters, type_name=None, tables=None, **options):
    own, type_name = calibration()[1], type_name or stored.type
    hessians = [table if table is None else tensor(stored.name, table) for table in tables or [own.table]]
    out = bytearray(byte_count(type_name, stored.shape))
    more = {"type": type_name, "importance": own.importance.tobytes(), "hessians": hessians}
    task = _core.Task("model", stored.name, sink=_core.Sink.memory(out), **more)
    result = bind([stored], [(adapter, 1.0) for adapter in adapters]).run([task], **options).tensors[0]
    return Merged(bytes(out), decode(bytes(out), type_name, stored.shape), result)


@cache
def base(type_name, rows=ROWS):
    return tensor("x.weight", normal(9, rows, COLUMNS), type_name)


@pytest.mark.parametrize("size", [0.01, 0.1, 1], ids=["light", "heavy", "as large as the weights"])
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_the_output_error_is_far_below_that_of_auto(type_name, size):
    stored, (adapter, change) = base(type_name), adapter_of(size)
    weights, merged = values_of(stored), calibrated(stored, [adapter])
    plain = output_error(weights + change - merge_one(stored, adapter).values, calibration()[0])
    assert output_error(weights + change - merged.values, calibration()[0]) < 0.2 * plain
    assert (0.9 if size == 0.01 else 0.7) < kept(weights, merged.values, change) < 1.1  # a heavy one may lose a quarter
    assert merged.result.share.kept == pytest.approx(kept(weights, merged.values, change), abs=1e-3)
    noise = np.linalg.norm(weights + change - merged.values) / np.linalg.norm(weights)
    assert merged.result.noise == pytest.approx(noise, rel=1e-2)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_from_sixteen_bits_it_is_far_below_that_of_ggml(type_name):
    stored, (adapter, change) = base("F16"), adapter_of(0.01)
    targets, hessian = values_of(stored) + change, calibration()[0]
    plain = merge_one(stored, adapter, type_name=type_name, rounding="nearest").values
    merged = calibrated(stored, [adapter], type_name).values
    assert output_error(targets - merged, hessian) < 0.2 * output_error(targets - plain, hessian)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K"])
def test_both_parts_of_a_dora_are_kept(type_name):
    stored, (adapter, change) = base(type_name, 1024), adapter_of(0.005, 1024)
    weights, factors = values_of(stored), 1 + normal(3, 1024, 1, deviation=0.015)
    adapter["x.lora_magnitude_vector"] = factors[:, 0] * np.linalg.norm(weights + change, axis=1)
    movement = calibrated(stored, [adapter]).values - weights
    assert shares_of([(factors - 1) * weights, factors * change], movement) == pytest.approx([1, 1], abs=0.06)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K"])
def test_a_change_of_a_thousandth_of_a_step_is_kept_in_strong_and_weak_columns(type_name):
    """A column's whole change is then worth less than one flip."""
    stored, (adapter, change) = base(type_name, 1024), adapter_of(0.0004, 1024)
    weights, merged = values_of(stored), calibrated(stored, [adapter]).values
    for part in np.split(np.argsort(np.diag(calibration()[0])), 2):
        assert kept(weights[:, part], merged[:, part], change[:, part]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "IQ4_NL"])
def test_a_light_change_is_whole_in_the_layers_output(type_name):
    stored, (adapter, change) = base(type_name, 256), adapter_of(0.005, 256)
    moved, seen = calibrated(stored, [adapter]).values - values_of(stored), change @ calibration()[0]
    assert np.vdot(moved, seen) / np.vdot(change, seen) == pytest.approx(1, abs=0.02)


def test_each_of_two_adapters_is_kept():
    stored, (first, light), (second, heavy) = base("Q4_0", 512), adapter_of(0.01, 512), adapter_of(0.03, 512, seed=5)
    merged = calibrated(stored, [first, second])
    changes = np.stack([light.ravel(), heavy.ravel()], 1)
    shares = np.linalg.lstsq(changes, (merged.values - values_of(stored)).ravel(), rcond=None)[0]
    np.testing.assert_allclose(shares, 1, atol=0.1)
    np.testing.assert_allclose([share.kept for share in merged.result.adapters], shares, atol=2e-3)


def test_threads_change_no_byte():
    stored, (adapter, _) = base("Q4_K", 700), adapter_of(0.01, 700)
    one, many = (calibrated(stored, [adapter], threads=threads) for threads in (1, 5))
    assert (one.data, one.result.noise) == (many.data, many.result.noise)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_rows_without_a_change_keep_their_bytes(type_name):
    stored, (adapter, _) = base(type_name), adapter_of(0.1)
    adapter["x.lora_B.weight"][::3] = 0
    before, after = (
        np.frombuffer(data, np.uint8).reshape(ROWS, -1) for data in (stored.read(), calibrated(stored, [adapter]).data)
    )
    assert (before != after).any(axis=1).tolist() == [row % 3 != 0 for row in range(ROWS)]


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_blocks_of_zeros_take_their_change(type_name):
    stored, (adapter, change) = tensor("x.weight", np.zeros((ROWS, COLUMNS)), type_name), adapter_of(1)
    hessian = calibration()[0]
    assert output_error(change - calibrated(stored, [adapter]).values, hessian) < 0.02 * output_error(change, hessian)


def test_each_expert_has_its_own_hessian_and_one_without_is_rounded_plainly():
    stored = tensor("x.weight", normal(9, 3, 40, COLUMNS), "F16")
    (first, own), (third, other) = calibration(), calibration(1)
    merged = calibrated(stored, [], "Q4_0", [own.table, None, other.table]).values
    plain = calibrated(stored, [], "Q4_0", rounding="nearest").values
    np.testing.assert_array_equal(merged[1], plain[1])
    errors, plain_errors = values_of(stored) - merged, values_of(stored) - plain
    assert output_error(errors[0], first) < 0.2 * output_error(plain_errors[0], first)
    assert output_error(errors[2], third) < 0.2 * output_error(plain_errors[2], third)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_overflow_and_nan_are_refused(type_name):
    with pytest.raises(LorabakeError, match="too large") as caught:
        calibrated(base(type_name), [adapter_of(1e13)[0]])
    assert caught.value.code == "overflow"
    weights = normal(9, ROWS, COLUMNS)
    weights[70, 300] = np.nan
    with pytest.raises(LorabakeError, match="damaged") as caught:
        calibrated(tensor("x.weight", weights), [], type_name)
    assert caught.value.code == "not_finite"


@pytest.mark.parametrize(
    ("field", "value", "code"),
    [
        (0, COLUMNS, "invalid_argument"),
        (0, 7, "invalid_argument"),
        (1, 0, "invalid_argument"),
        (5, np.inf, "not_finite"),
    ],
)
def test_a_damaged_table_is_refused(field, value, code):
    table = calibration()[1].table.copy()
    table[40:42, field] = value
    with pytest.raises(LorabakeError, match="Hessian") as caught:
        calibrated(base("Q4_0"), [adapter_of(0.01)[0]], tables=[table])
    assert caught.value.code == code


def test_a_table_of_another_width_is_refused():
    with pytest.raises(LorabakeError, match="does not suit") as caught:
        calibrated(base("Q4_0"), [adapter_of(0.01)[0]], tables=[calibration()[1].table[:256]])
    assert caught.value.code == "shape_mismatch"
