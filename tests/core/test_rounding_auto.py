"""`auto` on block types keeps the whole change at every size, with less noise than the plain rules."""

import numpy as np
import pytest

from lorabake import _core
from support.core import TUNED_BLOCK_TYPES, UNEVEN_BLOCK_TYPES, bind, decode, merge_one, tensor, values_of
from support.files import kept, lora_pair, normal, shares_of

TYPES = [*TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES]


def quantized(type_name, repeats=1):
    """Sixteen rows, and their typical quantization step. To spare ggml's slow quantizers they are repeated, each time
    shifted by 256 weights more, so that the rows are not alike."""
    weights = normal(0, 16, 1024)
    stored = tensor("x.weight", weights, type_name)
    step = np.sqrt(12) * np.std(values_of(stored) - weights)
    pieces = np.frombuffer(stored.read(), np.uint8).reshape(64, -1)
    source = _core.Source.memory(b"".join(np.roll(pieces, shift, axis=0).tobytes() for shift in range(repeats)))
    return _core.Tensor("x.weight", type_name, (16 * repeats, 1024), source), step


def low_rank(shape, rms):
    change = normal(1, shape[0], 4) @ normal(2, 4, shape[1])
    return change * np.float32(rms / change.std())


def moved(stored, change, **options):
    return merge_one(stored, {"x.diff": change}, **options).values - values_of(stored)


def moved_with_importance(stored, change, importance):
    data = bytearray(len(stored.read()))
    task = _core.Task("model", stored.name, sink=_core.Sink.memory(data), importance=importance.astype(np.float32))
    bind([stored], [({"x.diff": change}, 1)]).run([task])
    return decode(bytes(data), stored.type, stored.shape) - values_of(stored)


def noise(movement, change):
    return np.sum((movement - change) ** 2)


@pytest.mark.parametrize("type_name", TYPES)
def test_no_dead_zone_and_no_jump_from_strength_a_twentieth_to_four(type_name):
    few, many = (quantized(type_name, repeats) for repeats in (8, 64))
    # Any least-error fit to four quants shrinks its target by several per cent, ggml's too.
    tolerance = 0.09 if type_name == "Q2_K" else 0.04
    for strength in np.geomspace(0.05, 4, 12):
        stored, step = many if strength < 0.2 else few  # so that chance moves `kept` by under 0.01
        change = low_rank(stored.shape, strength * step / 2)
        assert kept(0, moved(stored, change), change) == pytest.approx(1, abs=tolerance), strength


@pytest.mark.parametrize("steps", [-0.001, 0.001, -0.05, 0.05, -0.3, 0.3])
@pytest.mark.parametrize("type_name", TYPES)
def test_a_constant_change_arrives_on_average(type_name, steps):
    stored, step = quantized(type_name, repeats=128 if abs(steps) < 0.01 else 8)
    shares = moved(stored, np.full(stored.shape, steps * step)).mean(1) / (steps * step)
    standard_error = shares.std() / np.sqrt(len(shares))
    assert standard_error < 0.05
    assert shares.mean() == pytest.approx(1, abs=4 * standard_error + 0.01)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_small_change_gets_less_noise_than_from_stochastic_rounding(type_name):
    stored, step = quantized(type_name, repeats=64)
    change = low_rank(stored.shape, 0.005 * step)
    stochastic = moved(stored, change, rounding="stochastic")
    assert noise(moved(stored, change), change) < 0.85 * noise(stochastic, change)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K"])
def test_rows_that_are_alike_do_not_bend_the_change(type_name):
    weights = normal(0, 2048, 256) + 25 * normal(1, 2048, 3) @ normal(2, 3, 256)
    stored, up, down = tensor("x.weight", weights, type_name), normal(3, 2048), normal(4, 256)
    change = np.outer(up, down)
    change *= 0.01 * weights.std() / change.std()
    along_up = up @ moved(stored, change)
    assert np.linalg.norm(along_up - up @ change) < 0.25 * np.linalg.norm(up @ change)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_large_change_gets_about_the_error_of_ggmls_quantizer_or_less(type_name):
    stored, step = quantized(type_name)
    change = normal(1, *stored.shape, deviation=3 * step)
    nearest = moved(stored, change, rounding="nearest")
    assert noise(moved(stored, change), change) < 1.03 * noise(nearest, change)


@pytest.mark.parametrize("type_name", ["Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_a_fresh_k_quant_serves_the_large_weights_as_well_as_ggml_does(type_name):
    weights, change = normal(0, 64, 1024), normal(1, 64, 1024, deviation=1e-3)
    stored, targets = tensor("x.weight", weights, "F32"), weights + change
    ours, theirs = (
        merge_one(stored, {"x.diff": change}, type_name=type_name, rounding=rounding).values - targets
        for rounding in ("auto", "nearest")
    )
    assert np.sum((ours * targets) ** 2) < 1.03 * np.sum((theirs * targets) ** 2)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_change_that_only_pushes_the_outermost_weights_further_out_is_kept(type_name):
    stored, step = quantized(type_name, repeats=32)
    groups = values_of(stored).reshape(-1, 32)
    is_outermost = np.abs(groups) == np.abs(groups).max(1, keepdims=True)
    change = (0.2 * step * np.sign(groups) * is_outermost).reshape(stored.shape)
    assert kept(0, moved(stored, change), change) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_change_parallel_to_the_weights_is_not_amplified(type_name):
    stored, step = quantized(type_name, repeats=32)
    change = values_of(stored) * np.resize([1, -1], (stored.shape[0], 1)) * step
    assert kept(0, moved(stored, change), change) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("magnitudes", [0.002, 0.015])
@pytest.mark.parametrize("axis", [1, 0], ids=["by rows", "by channels"])
@pytest.mark.parametrize("type_name", TYPES)
def test_both_parts_of_a_dora_are_kept(type_name, axis, magnitudes):
    """`kept` alone would be 1 even if the scales gave too much of the magnitudes, and none of the direction."""
    stored, _ = quantized(type_name, repeats=128)
    weights = values_of(stored)
    shares = []
    # MXFP4's scales double at random, which moves the share of the least magnitudes by 0.1 in one merge.
    for seed in range(12 if (type_name, magnitudes) == ("MXFP4", 0.002) else 1):
        pair, change = lora_pair("x", *stored.shape, rank=8, seed=seed, deviation=0.006)
        norms = np.linalg.norm(weights + 1.5 * change, axis=axis, keepdims=True)
        factors = 1 + normal(3, *norms.shape, deviation=magnitudes)
        movement = merge_one(stored, pair | {"x.alpha": 12, "x.dora_scale": factors * norms}).values - weights
        shares.append(shares_of([(factors - 1) * weights, factors * 1.5 * change], movement))
    # No scale serves a single column, and there a quant at the end of its range cannot grow. Coarse types have many.
    tolerance = 0.06 if axis == 1 else 0.3 if type_name in ("Q2_K", "Q3_K") else 0.15
    assert np.mean(shares, axis=0) == pytest.approx([1, 1], abs=0.12 if "FP4" in type_name else tolerance)


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize("type_name", TYPES)
def test_weight_decay_in_a_difference_does_not_crowd_out_the_rest(type_name, has_importance):
    stored, _ = quantized(type_name, repeats=64)
    parts = [-0.02 * values_of(stored), low_rank(stored.shape, 1e-4)]
    importance = np.exp(normal(3, 1024, deviation=1))
    movement = moved_with_importance(stored, sum(parts), importance) if has_importance else moved(stored, sum(parts))
    assert shares_of(parts, movement) == pytest.approx([1, 1], abs=0.12)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0"])
def test_a_block_without_a_change_stays_as_it_is_between_blocks_that_grow(type_name):
    stored, _ = quantized(type_name)
    change = 0.02 * values_of(stored) + low_rank(stored.shape, 1e-4)
    change[:, 96:128] = 0
    movement = moved(stored, change)
    assert not movement[:, 96:128].any()
    assert kept(0, movement, change) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("zero_columns", [32, 256])
@pytest.mark.parametrize("type_name", TYPES)
def test_weights_whose_scale_is_zero_take_their_change(type_name, zero_columns):
    weights = normal(0, 128, 256)
    weights[:, :zero_columns] = 0
    stored = tensor("x.weight", weights, type_name)
    change = np.zeros(stored.shape)
    change[:, :zero_columns] = normal(1, 128, zero_columns, deviation=0.005)
    assert kept(0, moved(stored, change), change) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("type_name", TYPES)
def test_importance_keeps_noise_out_of_heavy_columns(type_name):
    stored, step = quantized(type_name, repeats=64)
    change = normal(1, *stored.shape, deviation=0.01 * step)
    importance = np.ones(1024)
    importance[::128] = 1000
    guided = moved_with_importance(stored, change, importance)
    assert noise(guided[:, ::128], change[:, ::128]) < 0.5 * noise(moved(stored, change)[:, ::128], change[:, ::128])
    assert kept(0, guided, change) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "MXFP4"])
def test_a_change_to_heavy_columns_alone_is_not_dropped(type_name):
    stored, step = quantized(type_name, repeats=256)
    importance = np.ones(1024)
    importance[::128] = 1000
    change = normal(1, *stored.shape, deviation=0.03 * step) * (importance > 1)
    assert kept(0, moved_with_importance(stored, change, importance), change) == pytest.approx(1, abs=0.15)


def test_only_the_proportions_of_the_importance_count():
    stored, step = quantized("Q4_0")
    change = low_rank(stored.shape, 0.02 * step)
    importance = np.exp(normal(3, 1024, deviation=2))
    for first, second in [(importance, 1024 * importance), (np.ones(1024), np.zeros(1024))]:
        results = [moved_with_importance(stored, change, each) for each in (first, second)]
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("strength", [0.25, 0.5, 1, 1.5, 2.5])
def test_a_change_of_a_hundredth_of_the_weights_survives_in_the_outputs(strength):
    stored = tensor("x.weight", normal(0, 2048, 256), "Q4_0")  # the rows set the spread of the figures, not their size
    change = low_rank(stored.shape, 2e-4)
    merged = merge_one(stored, {"x.diff": change}, strength)
    movement, intended = merged.values - values_of(stored), strength * change
    assert kept(0, movement, intended) == pytest.approx(1, abs=0.1)
    assert merged.result.share.kept == pytest.approx(1, abs=0.15)

    # The inputs that the adapter responds to.
    inputs = np.linalg.svd(change, full_matrices=False)[2][:4].T
    assert noise(movement @ inputs, intended @ inputs) < np.sum((intended @ inputs) ** 2)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q4_K", "Q5_K", "Q6_K"])
def test_requantizing_does_not_depend_on_the_last_bit(type_name):
    """Or processors that sum in different orders would give visibly different files."""
    stored, change = tensor("x.weight", normal(0, 256, 1024), type_name), normal(1, 256, 1024)
    first, second = (merge_one(stored, {"x.diff": one}).values for one in (change, np.nextafter(change, np.inf)))
    assert np.mean(first == second) > 0.995


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "Q8_0"])
def test_a_change_under_one_unit_of_the_fixed_point_is_kept(type_name):
    """A unit is 2^-16 of the range of a block's quants."""
    stored, _ = quantized(type_name, repeats=1024)
    weights = values_of(stored).astype(np.float32)
    shares = []
    for seed in range(3):
        pair, change = lora_pair("x", *stored.shape, rank=4, seed=seed, deviation=(3e-7 / 2) ** 0.5)
        shares.append(kept(weights, merge_one(stored, pair).values, change))
    assert np.mean(shares) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("steps", [0.02, 0.1, 0.25, 0.45])
@pytest.mark.parametrize("type_name", TUNED_BLOCK_TYPES)
def test_no_code_wraps_around_under_a_change_with_outliers(type_name, steps):
    stored, step = quantized(type_name, repeats=16)
    change = np.random.default_rng(0).standard_t(3, stored.shape) * steps * step
    weights = values_of(stored).reshape(-1, 16)
    movement = moved(stored, change)
    # A sub-scale that moves takes its weights along, by a quarter at most. A code that wraps crosses the whole range.
    against = (-np.sign(change) * movement).reshape(-1, 16).max(1)
    is_small = np.abs(change).reshape(-1, 256).max(1).repeat(16) < 2 * step
    assert (against < 0.75 * np.ptp(weights.reshape(-1, 32), axis=1).repeat(2))[is_small].all()
    assert kept(0, movement, change) == pytest.approx(1, abs=0.09 if type_name == "Q2_K" else 0.04)
