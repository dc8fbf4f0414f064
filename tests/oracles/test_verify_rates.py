"""`verify` passes hundreds of good merges, and fails every spoiled one that stands above the noise."""

import pytest

from support.spoiled_merges import SIZES, TYPES, Case, assert_good_merges_pass, assert_spoiled_merges_fail, merged_by


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("type_name", TYPES)
def test_good_merges_pass(tmp_path, type_name, size):
    """Thirty cases by seven to nine routes: 240 merges."""
    assert_good_merges_pass(tmp_path, type_name, size)


@pytest.mark.parametrize("route", ["lorabake", "exported to F16", "original, quantized"])
@pytest.mark.parametrize("type_name", ["BF16", "Q8_0", "Q4_0", "Q4_K"])
def test_spoiled_merges_fail_and_name_the_tensor(tmp_path, type_name, route):
    assert_spoiled_merges_fail(tmp_path, type_name, route)


@pytest.mark.parametrize("size", [2e-4, 1e-3, 4e-3])
@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_no_false_alarm_where_chance_moves_kept_most(tmp_path, type_name, size):
    """1,008 files whose small tensors have a faint change, so that `kept` may be anything."""
    for seed in range(21):
        case = Case(tmp_path, type_name, (11, TYPES.index(type_name), round(size * 1e4), seed), size)
        for route in ("lorabake", "stochastic", "original, quantized", "original to F16"):
            assert case.verify(merged_by(case, route)[0]).problems == [], (seed, route)
