"""`verify` on seeded merges, good and spoiled. tests/oracles/test_verify_rates.py runs many more."""

import math

import numpy as np
import pytest

from lorabake._tools.verify.judge import FALSE_ALARMS, Limits
from support.spoiled_merges import TYPES, assert_good_merges_pass, assert_spoiled_merges_fail


@pytest.mark.parametrize("type_name", TYPES)
def test_good_merges_pass(tmp_path, type_name):
    assert_good_merges_pass(tmp_path, type_name, 0.02)


@pytest.mark.parametrize(
    ("type_name", "route"),
    [("BF16", "lorabake"), ("Q8_0", "exported to F16"), ("Q4_0", "lorabake"), ("Q4_K", "original, quantized")],
)
def test_spoiled_merges_fail_and_name_the_tensor(tmp_path, type_name, route):
    assert_spoiled_merges_fail(tmp_path, type_name, route)


@pytest.mark.parametrize("flips", [0.3, 3, 30, 300])
def test_the_bound_on_false_alarms_holds_however_few_quants_flip(flips):
    """Simulates unbiased rounding of a heavy-tailed change, in units of the step, at chances that can be observed."""
    random = np.random.default_rng(0)
    change = np.abs(random.standard_t(5, 1000))
    change = np.minimum(change * flips / change.sum(), 1)
    errors = (random.random((4000, len(change)), np.float32) < change) - change
    variance = np.maximum(errors**2 @ change**2, change**2 @ np.minimum(change, 1 / 4))
    deviations = errors @ change / np.sqrt(variance)
    for chance in (0.1, 0.01, 0.001):
        limit = math.sqrt(2 * math.log(1 / chance))
        assert max(np.mean(deviations < -limit), np.mean(deviations > limit)) <= chance
    assert 2 * math.exp(-(Limits.of([], 1).strength ** 2) / 2) == pytest.approx(FALSE_ALARMS / 3)
