"""A merge into a denoiser says where ComfyUI shows something else."""

import pytest

from lorabake import apply_to_copy
from support.algorithms import make_case
from support.comfyui_cases import CASES, SHAPE, WEIGHT, merged


@pytest.mark.parametrize("name", CASES)
def test_each_difference_is_named_and_no_other_case_gets_a_warning(name):
    for strength, words in zip((1, 0.5), CASES[name][2:], strict=True):
        warning = merged(name, strength)[1]
        assert words in warning
        assert bool(warning) == bool(words)


def test_other_models_get_none():
    adapter = make_case("dora-rows", SHAPE).named("layer")
    assert apply_to_copy({"layer.weight": WEIGHT}, adapter)[1].warnings == []
