"""The fuzz targets on seeded bytes: any input gives a result or a refusal, and the inputs reach both."""

import importlib
import random
from collections import Counter

import pytest

from fuzz import TARGETS
from fuzz.choices import Choices
from fuzz.outcomes import MERGED


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_is_merged_or_refused(name, tmp_path):
    attempt, source = importlib.import_module(f"fuzz.{name}").attempt, random.Random(0)
    outcomes = Counter()
    for number in range(150):
        (folder := tmp_path / str(number)).mkdir()
        outcomes[attempt(Choices(source.randbytes(128) if number else b""), folder)] += 1
        assert number or outcomes[MERGED], "the files that all others are made from must be sound"
    assert 10 <= outcomes[MERGED] <= 135, outcomes
    assert len(outcomes) >= 3, outcomes
