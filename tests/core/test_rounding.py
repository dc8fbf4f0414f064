"""What every rounding promises, and that stochastic rounding has no bias."""

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.core import (
    SMALL_FLOAT_TYPES,
    TUNED_BLOCK_TYPES,
    UNEVEN_BLOCK_TYPES,
    bind,
    merge,
    merge_one,
    tensor,
    values_of,
)
from support.files import kept, lora_pair, normal

TYPES = [*SMALL_FLOAT_TYPES, *TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES]
ROUNDINGS = ["auto", "nearest", "stochastic"]


def repeated(type_name, rows, repeats):
    """Each block many times over, so that it is rounded with many random numbers."""
    data = tensor("", rows, type_name).read() * repeats
    return _core.Tensor("x.weight", type_name, (len(rows) * repeats, rows.shape[1]), _core.Source.memory(data))


def typical_step(type_name, weights):
    """A uniform quantizer's error has the deviation step / √12."""
    return np.sqrt(12) * np.std(values_of(tensor("", weights, type_name)) - weights)


@pytest.mark.parametrize("steps", [-0.001, 0.001, -0.05, 0.3, -3])
@pytest.mark.parametrize("type_name", TYPES)
def test_the_mean_error_is_zero(type_name, steps):
    weights = normal(0, 16, 1024)
    stored = repeated(type_name, weights, 256 if abs(steps) < 0.01 else 8)
    change = steps * typical_step(type_name, weights)
    adapter = {"x.lora_A.weight": np.ones((1, 1024)), "x.lora_B.weight": np.full((stored.shape[0], 1), change)}

    errors = merge_one(stored, adapter, rounding="stochastic").values - values_of(stored) - change

    # Rows are independent. The first bound makes sure that losing or doubling the change would fail the second.
    standard_error = errors.mean(1).std() / np.sqrt(len(errors))
    assert standard_error < 0.05 * abs(change)
    assert abs(errors.mean()) < 4 * standard_error


@pytest.mark.parametrize("type_name", [*TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES])
def test_each_weight_is_unbiased_even_at_the_end_codes_and_in_zero_blocks(type_name):
    repeats = 1024
    weights = normal(0, 2, 256)
    weights[0, :32] = weights[1] = 0
    stored = repeated(type_name, weights, repeats)
    step = typical_step(type_name, normal(0, 2, 256))
    outwards = np.where(weights < 0, -step, step) * np.random.default_rng(1).uniform(0.05, 0.3, weights.shape)
    change = np.tile(outwards, (repeats, 1))

    errors = merge_one(stored, {"x.diff": change}, rounding="stochastic").values - values_of(stored) - change

    errors = errors.reshape(repeats, -1)
    assert np.all(np.abs(errors.mean(0)) < 5 * errors.std(0) / np.sqrt(repeats) + 0.01 * step)


@pytest.mark.parametrize("type_name", TYPES)
def test_blocks_without_a_change_keep_their_bytes(type_name):
    stored = tensor("x.weight", normal(0, 20, 512), type_name)
    change = normal(1, 20, 512, deviation=0.005)
    change[::2] = change[:, 256:] = 0
    before = np.frombuffer(stored.read(), np.uint8).reshape(20, 2, -1)
    for rounding in ROUNDINGS:
        after = np.frombuffer(merge_one(stored, {"x.diff": change}, rounding=rounding).data, np.uint8)
        is_changed = (after.reshape(before.shape) != before).any(2)
        np.testing.assert_array_equal(is_changed, change.reshape(20, 2, -1).any(2))


@pytest.mark.parametrize("type_name", ["BF16", "Q4_0", "Q4_K", "IQ4_NL"])
def test_threads_change_no_byte_and_no_figure(type_name):
    stored = repeated(type_name, normal(0, 24, 2048), 45)
    pair, _ = lora_pair("x", *stored.shape, deviation=0.002)
    results = [merge_one(stored, pair, threads=threads) for threads in (1, 2, 7)]
    assert len({(merged.data, merged.result.share.kept, merged.result.noise) for merged in results}) == 1


def test_a_second_merge_gets_other_random_numbers():
    first = tensor("x.weight", normal(0, 256, 512), "Q4_0")
    pair, _ = lora_pair("x", 256, 512, deviation=0.007)
    once = merge_one(first, pair, rounding="stochastic")
    second = _core.Tensor("x.weight", "Q4_0", first.shape, _core.Source.memory(once.data))
    twice = merge_one(second, pair, rounding="stochastic")
    flips = [
        np.abs(after - before) > 0.003
        for before, after in [(values_of(first), once.values), (once.values, twice.values)]
    ]
    assert 0 < (flips[0] & flips[1]).sum() < 0.1 * flips[0].sum()


@pytest.mark.parametrize(("deviation", "is_nearest"), [(0.02, True), (0.001, False)])
def test_floats_round_to_nearest_unless_that_loses_the_change(deviation, is_nearest):
    stored = tensor("x.weight", normal(0, 300, 520), "BF16")
    pair, change = lora_pair("x", 300, 520, deviation=deviation)
    merged = merge_one(stored, pair)
    assert (merged.data == merge_one(stored, pair, rounding="nearest").data) == is_nearest
    assert kept(values_of(stored), merged.values, change) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("narrow", "wide"), [("Q4_0", "Q8_0"), ("Q4_0", "Q5_0"), ("Q2_K", "Q4_K"), ("TQ2_0", "Q4_0")])
def test_a_widening_keeps_a_small_change(narrow, wide):
    stored = repeated(narrow, normal(0, 16, 1024), 128)
    pair, change = lora_pair("x", *stored.shape, deviation=0.005)
    merged = merge_one(stored, pair, type_name=wide)
    assert kept(values_of(stored), merged.values, change) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("type_name", "rounding"), [("Q4_K", "nearest"), ("Q4_0", "auto"), ("Q8_0", "auto")])
def test_narrowing_is_ggmls_quantization_of_the_sum(type_name, rounding):
    weights, change = normal(0, 24, 512), normal(1, 24, 512, deviation=0.002)
    merged = merge_one(tensor("x.weight", weights), {"x.diff": change}, type_name=type_name, rounding=rounding)
    assert merged.data == tensor("", weights + change, type_name).read()


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_our_own_narrowing_has_at_most_a_hundredth_more_error_than_ggmls(type_name):
    weights = normal(0, 256, 1024)
    ours = merge([tensor("x.weight", weights)], [], type_name=type_name)["x.weight"].values
    theirs = values_of(tensor("", weights, type_name))
    assert np.linalg.norm(ours - weights) < 1.01 * np.linalg.norm(theirs - weights)


def test_a_heavy_adapter_does_not_hide_a_lost_light_one():
    stored = tensor("x.weight", normal(0, 128, 256))
    (heavy, heavy_change), (light, _) = (
        lora_pair("x", 128, 256, seed=1, deviation=0.1),
        lora_pair("x", 128, 256, seed=2),
    )
    finished = tensor("x.weight", values_of(stored) + heavy_change)
    result = bind([stored], [(heavy, 1), (light, 1)]).run([_core.Task("model", "x.weight", compare=finished)])
    assert result.tensors[0].share.kept == pytest.approx(1, abs=0.01)
    assert [share.kept for share in result.adapters] == pytest.approx([1, 0], abs=0.001)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("type_name", ["F16", "F8_E4M3", "Q4_0", "Q4_K"])
def test_a_result_beyond_its_type_is_an_error(type_name, rounding):
    stored = tensor("x.weight", normal(0, 4, 256), type_name)
    with pytest.raises(LorabakeError, match=f"x.weight is too large for {type_name}") as refusal:
        merge([stored], [({"x.diff": normal(1, 4, 256, deviation=1e8)}, 1)], rounding=rounding)
    assert refusal.value.code == "overflow"
