"""Products into blocks, which are computed in integers where the processor gains by it, and fused with the encoder.

The changes are as large as the weights, so that an error of half a percent stands out from Q8_0's noise.
"""

import numpy as np
import pytest

from support.core import decode, merge, tensor, values_of
from support.files import lora_pair, normal, quantize
from support.layouts import Placement, Span, Target

ROWS, COLUMNS = 37, 352
BASE = tensor("x.weight", normal(0, ROWS, COLUMNS), "Q8_0")


def pair_of(rank, seed=0, shape=(ROWS, COLUMNS)):
    pair, change = lora_pair("x", *shape, rank, seed, deviation=(0.02 / rank**0.5) ** 0.5)
    return pair | {"x.alpha": 1.5 * rank}, 1.5 * change


def assert_as_good_as_quantizing(adapters, change, targets=None):
    """In every row, against the `gguf` package's quantization of the float64 sum."""
    target = values_of(BASE) + change
    quantized = decode(quantize(target, "Q8_0").tobytes(), "Q8_0", target.shape)
    merged = merge([BASE], adapters, targets)["x.weight"].values
    assert (np.linalg.norm(merged - target, axis=1) < 1.15 * np.linalg.norm(quantized - target, axis=1) + 1e-9).all()


@pytest.mark.parametrize("rank", [1, 15, 16, 17, 32, 33, 64, 255, 257, 1024])
def test_any_rank(rank):
    pair, change = pair_of(rank)
    assert_as_good_as_quantizing([(pair, -0.8)], -0.8 * change)


def test_a_stack_of_odd_ranks():
    cases = [(*pair_of(rank, seed), strength) for seed, (rank, strength) in enumerate([(7, 1), (21, -0.5), (9, 2)])]
    assert_as_good_as_quantizing(
        [(pair, strength) for pair, _, strength in cases], sum(strength * change for _, change, strength in cases)
    )


@pytest.mark.parametrize("rank", [8, 40])
def test_a_part_of_the_rows_and_columns(rank):
    pair, part = pair_of(rank, shape=(20, 256))
    change = np.zeros((ROWS, COLUMNS))
    change[9:29, 32:288] = part
    placement = Placement("x.weight", Span(9, 20), Span(32, 256), width=COLUMNS)
    assert_as_good_as_quantizing([(pair, 1)], change, [Target(["x.weight"], (20, 256), [placement])])


def test_large_adapters_that_all_but_cancel():
    pair, change = pair_of(48)
    assert_as_good_as_quantizing([(pair, 301), (pair, -300)], change)


def test_factors_whose_large_entries_meet_small_ones():
    pair, change = pair_of(48)
    sizes = np.where(np.arange(48) % 2, 256, 1 / 256).astype(np.float32)
    pair["x.lora_A.weight"] *= sizes[:, None]
    pair["x.lora_B.weight"] /= sizes
    assert_as_good_as_quantizing([(pair, 1)], change)


@pytest.mark.parametrize("size", [2.0**-80, 2.0**-40, 2.0**40, 2.0**80])
def test_factors_whose_squares_leave_the_range_of_f32(size):
    pair, change = pair_of(48)
    pair["x.lora_A.weight"] *= np.float32(size)
    pair["x.lora_B.weight"] /= np.float32(size)
    assert_as_good_as_quantizing([(pair, 1)], change)


def test_factors_of_one_sign_do_not_overflow_their_sums():
    pair = {"x.lora_A.weight": np.full((512, COLUMNS), 0.01), "x.lora_B.weight": np.full((ROWS, 512), -0.002)}
    assert_as_good_as_quantizing([(pair | {"x.alpha": 768}, 1)], -1.5 * 512 * 0.01 * 0.002)


@pytest.mark.parametrize("rank", [8, 40])
def test_rows_without_a_change_keep_their_bytes(rank):
    pair, _ = pair_of(rank)
    pair["x.lora_B.weight"][::3] = 0
    merged, base = (
        np.frombuffer(data, np.uint8).reshape(ROWS, -1)
        for data in (merge([BASE], [(pair, 1)])["x.weight"].data, BASE.read())
    )
    np.testing.assert_array_equal((merged == base).all(axis=1), np.arange(ROWS) % 3 == 0)


@pytest.mark.parametrize("strength", [1, -0.4])
@pytest.mark.parametrize("spread", [0.1, 1], ids=["within the scales' growth", "beyond it"])
@pytest.mark.parametrize("rank", [5, 300])
def test_a_dora_around_a_product(rank, spread, strength):
    pair, change = pair_of(rank)
    weights = values_of(BASE)
    factors = np.exp(normal(3, ROWS, 1, deviation=spread))
    magnitudes = factors * np.linalg.norm(weights + change, axis=1, keepdims=True)
    dora = factors * (weights + change) - weights
    assert_as_good_as_quantizing([(pair | {"x.dora_scale": magnitudes}, strength)], strength * dora)


@pytest.mark.parametrize("rank", [3, 40])
def test_a_loha(rank):
    first, second = (
        (normal(seed, ROWS, rank, deviation=0.3), normal(seed + 1, rank, COLUMNS, deviation=0.5 / rank**0.5))
        for seed in (1, 3)
    )
    names = (f"x.hada_w{product}_{side}" for product in "12" for side in "ab")
    adapter = dict(zip(names, (*first, *second), strict=True)) | {"x.alpha": 1.5 * rank}
    products = [up.astype(np.float64) @ down for up, down in (first, second)]
    assert_as_good_as_quantizing([(adapter, -0.8)], -1.2 * products[0] * products[1])
